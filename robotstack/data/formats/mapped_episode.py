"""Another tool's episode, read in place through a mapping."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.robot import RobotSpec
from robotstack.data.array_episode import default_names, inferred_spec
from robotstack.data.episode import UNKNOWN_ROBOT, Episode, EpisodeInfo, UnreadableEpisode
from robotstack.data.formats import units
from robotstack.data.formats.columns import Table, select
from robotstack.data.formats.frames import Frames, camera_name, is_colour_camera, is_encoded
from robotstack.data.formats.mapping import COLUMN_FIELDS
from robotstack.data.formats.presets import NOTE_KEYS
from robotstack.data.formats.raw import RawEpisode
from robotstack.data.formats.resolving import Resolved
from robotstack.data.hdf5_episode import MAX_ROWS, SCALARS, require_few_cameras

_REQUIRED = ("action", "qpos")
_WITH_THE_ACTION = ("action", "applied_action", "intervention")


class MappedEpisode(Episode):
    def __init__(self, raw: RawEpisode, resolved: Resolved, rows: range | None = None) -> None:
        """`rows` picks one episode from arrays that hold many, end to end."""
        self.path, self.resolved = raw.path, resolved
        self.part = raw.part if rows is None else f"rows {rows.start} to {rows.stop - 1}"
        mapping = resolved.mapping
        self.self_contained = not (self.part or raw.sidecar or resolved.given.settings())
        """Whether a copy of its file, wherever it lay, would be this same episode."""
        self.rate_hz = float(mapping.rate or 0)
        self._absolute = mapping.actions == "absolute"
        self._scales: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        """By column, the zero and the scale that give our units."""
        self._fingerprint: str | None = None
        try:
            self._tables = {name: Table(raw, getattr(mapping, name) or ()) for name in _REQUIRED}
            self._frames, self.camera_keys = self._find_cameras(raw)
            self._rows = rows or range(self._count_rows() - (mapping.action_offset or 0))
            if not 1 <= len(self) <= MAX_ROWS:
                raise ValueError(f"it has {len(self):,} rows, and an episode has 1 to {MAX_ROWS:,}")
            self._require_finite(_REQUIRED)
            self.unusable = self._add_optional_tables(raw)
            """Why each array that the mapping names in vain is left out."""
            self.joint_names = self._names("qpos", "joint", mapping.joint_names)
            self.action_names = self._names("action", "action", mapping.action_names)
            self.from_driver = not raw.info and any(
                name.endswith(units.POSITION) for name in self._tables["action"].names() or ()
            )
            """Whether one of LeRobot's drivers named its columns, and so chose their units."""
            self.readings = self._convert_units(raw)
            """Those of each column that is converted."""
        except ValueError as error:
            raise UnreadableEpisode(f"{raw.label} cannot be read: {error}.") from error
        self.image_sizes = {name: frames.size for name, frames in self._frames.items()}
        self.info = self._describe(raw)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def name(self) -> str:
        return f"{self.path.name} ({self.part})" if self.part else self.path.name

    @property
    def source(self) -> Path:
        return self.resolved.source

    @property
    def unsettled(self) -> tuple[str, ...]:
        """The settings that nothing vouches for, so that a user must give them before converting."""
        names = set(self.resolved.unsettled)
        # Rows of unequal length come from a fork with an encoder of its own, which may have either order.
        if self.resolved.opencv and any(frames.array.dtype.kind == "O" for frames in self._frames.values()):
            names.add("colours")
        if self.from_driver and self._device_units() and self._gripper_is_unscaled():
            names.add("gripper_range")
        return tuple(sorted(names if self.cameras else names - {"colours"}))

    @property
    def read_keys(self) -> set[str]:
        return {
            *self.camera_keys.values(),
            *(key for table in self._tables.values() for key in table.lengths),
        }

    def column(self, name: str) -> np.ndarray | None:
        if name not in self._tables:
            return None
        offset = (self.resolved.mapping.action_offset or 0) if name in _WITH_THE_ACTION else 0
        values = self._tables[name].read(self._rows.start + offset, self._rows.stop + offset)
        zero, scale = self._scales.get(name, (0.0, 1.0))
        return values[:, 0] if name in SCALARS else (values - zero) * scale

    def frame_index(self, camera: str) -> np.ndarray:
        self.image_size(camera)
        return np.arange(len(self))

    def stored_frame(self, camera: str, number: int) -> bytes:
        frames = self._frames[camera]
        # Fingerprints are made of this. They key cached features, so they must change with the reading.
        usual = frames.orientation == "upright" and frames.swapped == is_encoded(frames.array)
        reading = b"" if usual else f"{frames.orientation} {frames.swapped}".encode()
        return frames.stored(self._rows[number]) + reading

    def frame(self, camera: str, number: int) -> np.ndarray:
        return self._frames[camera].read(self._rows[number])

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or super().fingerprint()
        return self._fingerprint

    def _find_cameras(self, raw: RawEpisode) -> tuple[dict[str, Frames], dict[str, str]]:
        mapping, frames = self.resolved.mapping, {}
        keys: dict[str, str] = {}
        for entry in mapping.cameras or ():
            given, _, pattern = ("", "", entry) if raw.find(entry) else entry.rpartition("=")
            found, channels = select(raw, pattern)
            for key, wildcard in found.items():
                if key in keys.values() or (wildcard and not is_colour_camera(raw, key)):
                    continue
                name = given or (wildcard if key == f"observations/images/{wildcard}" else camera_name(key))
                name = (key if name in keys else name).replace("/", "_")
                array = raw.detach(raw.arrays[key])
                swapped = mapping.colours == "bgr" or (self.resolved.opencv and is_encoded(array))
                frames[name] = Frames(
                    raw.path, name, array, channels, swapped, mapping.orientation or "upright"
                )
                keys[name] = key
        require_few_cameras(len(frames))
        return frames, keys

    def _count_rows(self) -> int:
        lengths = self._tables["action"].lengths | self._tables["qpos"].lengths
        lengths |= {self.camera_keys[name]: len(frames.array) for name, frames in self._frames.items()}
        if len(set(lengths.values())) > 1 and not self.resolved.mapping.trim:
            counts = ", ".join(f"/{key} has {count} rows" for key, count in lengths.items())
            raise ValueError(
                f"its arrays differ in length: {counts}. If they start together, "
                "--trim cuts them to the shortest"
            )
        return min(lengths.values())

    def _require_finite(self, names: tuple[str, ...]) -> None:
        for name in names:
            finite = np.isfinite(np.asarray(self.column(name))).reshape(len(self), -1).all(axis=1)
            if not finite.all():
                raise ValueError(
                    f"it has NaN or infinity in {self._tables[name]}, first at row {finite.argmin()}"
                )

    def _add_optional_tables(self, raw: RawEpisode) -> list[str]:
        """Recorders often create these and never fill them, which does not spoil the episode."""
        problems = []
        rows = min(self._tables["action"].lengths.values())
        for name in COLUMN_FIELDS[len(_REQUIRED) :]:
            try:
                if not (table := Table(raw, getattr(self.resolved.mapping, name) or ())).width:
                    continue
                spare = min(table.lengths.values()) - rows
                if (
                    spare < 0
                    or (spare and not self.resolved.mapping.trim)
                    or (name in SCALARS and table.width > 1)
                ):
                    raise ValueError(f"{table} has another shape than the actions call for")
                self._tables[name] = table
                self._require_finite((name,))
                if name == "intervention" and not np.isin(np.asarray(self.column(name)), (0, 1)).all():
                    raise ValueError(f"{table} holds other values than 0 and 1")
            except ValueError as error:
                self._tables.pop(name, None)
                problems.append(f"Its {name} is left out: {error}.")
        return problems

    def _names(self, column: str, kind: str, given: tuple[str, ...] | None) -> tuple[str, ...]:
        table = self._tables[column]
        if given and not len(set(given)) == len(given) == table.width:
            raise ValueError(
                f"{kind}_names must be {table.width} different names, and are {', '.join(given)}"
            )
        return given or table.names() or default_names(table.width, kind, self._absolute)

    def _convert_units(self, raw: RawEpisode) -> dict[str, units.Readings]:
        """A driver's `.pos` is dropped only with its units, so that no robot takes them for ours."""
        mapping, given = self.resolved.mapping, self.resolved.given
        spec = raw.info.spec if raw.info else None
        exported = spec if spec and spec.device_units and mapping.units != "other" else None
        if exported or (self.from_driver and mapping.units != "other"):
            self.joint_names = given.joint_names or units.bare(self.joint_names)
            self.action_names = given.action_names or units.bare(self.action_names)
        stored = {name: units.bare(self._tables[name].names() or ()) for name in _REQUIRED}
        if (given.units or self.resolved.inferred.units) and not exported:
            names = stored["qpos"] or self.joint_names
            if problem := units.contradiction(names, self.qpos, mapping.units, mapping.keep_units or ()):
                raise ValueError(problem)
            if mapping.units in ("degrees", "normalised"):
                units.require_known_angles(self.joint_names, self.action_names, mapping.keep_units)
        readings: dict[str, units.Readings] = {}
        for names, own, columns in (
            (self.joint_names, stored["qpos"], ("qpos", "qvel")),
            (self.action_names, stored["action"], ("action", "applied_action")),
        ):
            if exported:
                known = units.by_name(exported.action_names, exported.device_units, exported.joint_names)
                found = {name: known[old] for name, old in zip(names, own, strict=False) if old in known}
            else:
                others = mapping.keep_units or ()
                found = units.device_readings(names, mapping.units, others, mapping.gripper_range, own)
            readings |= found
            zero, scale = units.zero_and_scale(names, found)
            for column in columns if found else ():
                if column in self._tables and self._tables[column].width == len(names):
                    self._scales[column] = (0 * zero if column == "qvel" else zero), scale
        return readings

    def _device_units(self) -> tuple[units.Readings, ...] | None:
        converted = self.resolved.mapping.units != "other"
        return units.in_order(self.action_names, self.readings) if converted else None

    def _gripper_is_unscaled(self) -> bool:
        kept = units.named(self.action_names, self.resolved.mapping.keep_units or ())
        free = [at for at, name in enumerate(self.action_names) if not kept[at] and name not in self.readings]
        return bool(units.unscaled_gripper([self.action_names[at] for at in free], self.action[:, free]))

    def _describe(self, raw: RawEpisode) -> EpisodeInfo:
        mapping = self.resolved.mapping
        task = mapping.task or raw.value(mapping.task_key or "")
        task = task if isinstance(task, str) else None
        if raw.info and raw.info.spec:
            spec = self._exported_spec(raw.info.spec)
            return dataclasses.replace(raw.info, spec=spec, task=task)
        notes: dict[str, Any] = {name: raw.value(key) for name, key in NOTE_KEYS.items()}
        flags = self.column("success")
        success = raw.attributes.get("success") if flags is None else flags.any()
        info = EpisodeInfo(
            success=bool(success) if isinstance(success, bool | np.bool_) else None,
            notes={name: value for name, value in notes.items() if value is not None},
            task=task,
        )
        robot = self.resolved.preset.robot.format(raw.value("env_args.env_name|env_info.env_id") or "unnamed")
        gripper_action = mapping.gripper_action or raw.value("gripper_action")
        if not isinstance(gripper_action, str):
            gripper_action = None
        device_units = self._device_units() if self.from_driver else None
        if self._absolute and robot == UNKNOWN_ROBOT and not gripper_action and not device_units:
            return info  # a spec would add nothing to what the rows say
        spec = inferred_spec(self, robot, self._absolute)
        spec = dataclasses.replace(spec, gripper_action=gripper_action, device_units=device_units)
        return dataclasses.replace(info, spec=spec)

    def _exported_spec(self, spec: RobotSpec) -> RobotSpec:
        """The spec that was stored, but for what the user's mapping changes."""
        given = self.resolved.given
        self.rate_hz = given.rate or spec.rate_hz  # LeRobot's own is rounded
        absolute = self._absolute if given.actions else spec.absolute_actions
        gripper_action = given.gripper_action or spec.gripper_action
        device_units = self._device_units() if spec.device_units else None
        renamed = (self.joint_names, self.action_names) != (spec.joint_names, spec.action_names)
        if renamed or (self.readings and not device_units):
            spec = inferred_spec(self, spec.name, absolute)
        return dataclasses.replace(
            spec,
            rate_hz=self.rate_hz,
            absolute_actions=absolute,
            gripper_action=gripper_action,
            device_units=device_units,
            cameras=spec.cameras | self.image_sizes,
        )
