"""This module reads another tool's episode in place, through a mapping."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.aloha import vector_names
from robotstack.core.config import from_plain
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.data.episode import JPEG_NOTE, SCALARS, UNKNOWN_ROBOT, Episode, EpisodeInfo, inferred_spec
from robotstack.data.formats import units
from robotstack.data.formats.mapping import COLUMN_FIELDS, mapping_path
from robotstack.data.formats.presets import NOTE_KEYS
from robotstack.data.formats.raw import (
    RawEpisode,
    Table,
    UnreadableEpisode,
    is_encoded,
    require_equal_lengths,
    require_finite,
    require_limits,
    row_bytes,
)
from robotstack.data.formats.resolving import Resolved
from robotstack.data.mapped_frames import MappedFrames

_REQUIRED, _OPTIONAL = COLUMN_FIELDS[:2], COLUMN_FIELDS[2:]
WITH_THE_ACTION = ("action", "applied_action", "intervention")
_BOILERPLATE = {"obs", "observation", "observations", "images", "image", "rgb", "rgb_images", "sensor_data"}
_FLAGS = {
    "colours": "--colours rgb or bgr",
    "units": "--units radians, degrees, normalised (LeRobot's use_degrees=false) or other",
    "gripper_range": "--gripper-range with the readings that become the gripper's 0 and 1, such as 0 100",
    "rate": "--rate in Hz, or --robot",
}


class MappedEpisode(Episode):
    def __init__(self, raw: RawEpisode, resolved: Resolved) -> None:
        self.path, self.part, self.resolved = raw.path, raw.part, resolved
        self.contradictions: dict[str, str] = {}
        """By setting, a sentence on how its data speaks against the mapping. Its `Source` fills this."""
        mapping = resolved.mapping
        self.self_contained = not (self.part or raw.sidecar or resolved.given.settings())
        """Whether a copy of its file, wherever it lay, would be this same episode."""
        self.rate_hz = float(mapping.rate or 0)
        self._absolute = mapping.actions == "absolute"
        self._scales: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        """The zero and the scale that give each column our units."""
        self._seconds = 1.0  # in a unit of its times
        self._fingerprint: str | None = None
        exported = from_plain(EpisodeInfo, raw.exported_info, raw.label) if raw.exported_info else None
        try:
            self._tables = {name: Table(raw, getattr(mapping, name)) for name in _REQUIRED}
            self._frames, self.camera_keys = self._find_cameras(raw)
            self._length = self._count_rows()
            require_limits(len(self), len(self._frames))
            for name in _REQUIRED:
                require_finite(self._tables[name], self.column(name))
            self.unusable = self._add_optional_tables(raw)
            """A sentence on each array that the mapping names in vain."""
            self.joint_names = self._names("qpos", "joint", mapping.joint_names)
            self.action_names = self._names("action", "action", mapping.action_names)
            stored = self._tables["action"].names()
            self.from_driver = not exported and any(name.endswith(units.POSITION) for name in stored)
            """Whether one of LeRobot's drivers named its columns, and so chose their units."""
            self.readings = self._convert_units(exported.spec if exported else None)
            """The device's readings for each column that is converted."""
        except ValueError as error:
            raise UnreadableEpisode(f"{raw.label} cannot be read: {error}.") from error
        self.image_sizes = {name: frames.size for name, frames in self._frames.items()}
        self.info = self._describe(raw, exported)
        if jpeg := {name: dataclasses.asdict(own.jpeg) for name, own in self._frames.items() if own.jpeg}:
            notes = self.info.notes  # an export's own are of a coarser compression, before that of the export
            self.info = dataclasses.replace(
                self.info, notes=notes | {JPEG_NOTE: jpeg | notes.get(JPEG_NOTE, {})}
            )

    def __len__(self) -> int:
        return self._length

    @property
    def name(self) -> str:
        return f"{self.path.name} ({self.part})" if self.part else self.path.name

    @property
    def source(self) -> Path:
        return self.resolved.source

    @property
    def unsettled(self) -> set[str]:
        """Return the settings that nothing vouches for, so that a user must give them before converting."""
        names = set(self.resolved.unsettled)
        # Rows of unequal length come from a fork with an encoder of its own, which may have either order.
        if self.resolved.opencv and any(frames.array.dtype.kind == "O" for frames in self._frames.values()):
            names.add("colours")
        if self.from_driver and self._device_units() and self._gripper_is_unscaled():
            names.add("gripper_range")
        return names if self.cameras else names - {"colours"}

    def require_settled(self, *names: str) -> None:
        unsettled = self.unsettled
        if missing := [name for name in names if name in unsettled]:
            raise RobotstackError(
                f"{self.source} ({self.resolved.preset.title}) does not state its {' or '.join(missing)}. "
                f"Give {'; '.join(_FLAGS[name] for name in missing)} to `robotstack data convert`, whose "
                f"--preview FILE.png helps to choose. Or set that in {mapping_path(self.source)}."
            )

    @property
    def table_keys(self) -> set[str]:
        return {key for table in self._tables.values() for key in table.lengths}

    def column(self, name: str) -> np.ndarray | None:
        if name not in self._tables:
            return None
        offset = (self.resolved.mapping.action_offset or 0) if name in WITH_THE_ACTION else 0
        values = self._tables[name].read(offset, len(self) + offset)
        if name in SCALARS:
            return values[:, 0] * (self._seconds if name == "time" else 1)
        zero, scale = self._scales.get(name, (0.0, 1.0))
        return (values - zero) * scale

    def stored_frame(self, camera: str, number: int) -> bytes:
        frames = self._frames[camera]
        # Fingerprints are made of this. They key cached features, so they must change with the reading.
        usual = frames.orientation == "upright" and frames.swapped == is_encoded(frames.array)
        reading = b"" if usual else f"{frames.orientation} {frames.swapped}".encode()
        return row_bytes(frames.array[range(len(self))[number]]) + reading

    def frame(self, camera: str, number: int) -> np.ndarray:
        return self._frames[camera].read(range(len(self))[number])

    def fingerprint(self) -> str:
        if not self._fingerprint:
            readings = sorted((name, own.channels, own.levels) for name, own in self._frames.items())
            self._fingerprint = hashlib.sha256(f"{super().fingerprint()}{readings}".encode()).hexdigest()
        return self._fingerprint

    def _find_cameras(self, raw: RawEpisode) -> tuple[dict[str, MappedFrames], dict[str, str]]:
        mapping, group, frames = self.resolved.mapping, self.resolved.preset.group, {}
        keys: dict[str, str] = {}
        for entry in mapping.cameras or ():
            given, _, pattern = ("", "", entry) if raw.find(entry) else entry.rpartition("=")
            found, channels = raw.select(pattern)
            if given in keys:
                raise RobotstackError(f"--cameras gives the name {given} twice. Give each camera its own.")
            for key, wildcard in found.items():
                if key in keys.values() or (wildcard and not raw.is_colour_camera(key)):
                    continue
                own = wildcard if key == f"observations/images/{wildcard}" else _camera_name(key, group)
                name = given or own
                name = (key if name in keys else name).replace("/", "_")
                array = raw.detach(raw.arrays[key])
                swapped = mapping.colours == "bgr" or (self.resolved.opencv and is_encoded(array))
                frames[name] = MappedFrames(
                    raw.label,
                    raw.path,
                    name,
                    array,
                    channels,
                    swapped,
                    mapping.orientation or "upright",
                    mapping.pixel_range,
                )
                keys[name] = key
        return frames, keys

    def _count_rows(self) -> int:
        lengths = self._tables["action"].lengths | self._tables["qpos"].lengths
        lengths |= {self.camera_keys[name]: len(frames.array) for name, frames in self._frames.items()}
        mapping = self.resolved.mapping
        require_equal_lengths({} if mapping.trim else lengths)
        rows, offset = min(lengths.values()), mapping.action_offset or 0
        if 0 < rows <= offset:
            raise ValueError(f"it has {rows} rows, of which --action-offset {offset} leaves none")
        return rows - offset

    def _add_optional_tables(self, raw: RawEpisode) -> list[str]:
        """Recorders often create these arrays and never fill them, which does not spoil the episode."""
        mapping, problems = self.resolved.mapping, []
        keys = {name: getattr(mapping, name) for name in _OPTIONAL}
        if (clock := self.resolved.clock) and (clock.is_measured or self.resolved.given.time):
            keys["time"], self._seconds = [clock.key], clock.unit
        if raw.selected(keys["base_action"]) <= raw.selected(mapping.action):
            del keys["base_action"]  # it is part of the action
        for name in keys:
            try:
                if not (table := Table(raw, keys[name])).width:
                    continue
                spare = table.rows - self._tables["action"].rows
                if spare < 0 or (spare and not mapping.trim) or (name in SCALARS and table.width > 1):
                    raise ValueError(f"{table} has another shape than the actions call for")
                self._tables[name] = table
                require_finite(table, values := np.asarray(self.column(name)))
                if name == "intervention" and not np.isin(values, (0, 1)).all():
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
        numbered = tuple(f"{kind}_{number}" for number in range(table.width))
        return given or table.names() or (vector_names(table.width, kind) if self._absolute else numbered)

    def _convert_units(self, spec: RobotSpec | None) -> dict[str, units.Readings]:
        """A driver's `.pos` is dropped only with its units, so that no robot takes them for ours."""
        mapping, given = self.resolved.mapping, self.resolved.given
        exported = spec if spec and spec.device_units and mapping.units != "other" else None
        if exported or (self.from_driver and mapping.units != "other"):
            self.joint_names = given.joint_names or units.bare(self.joint_names)
            self.action_names = given.action_names or units.bare(self.action_names)
        stored = {name: units.bare(self._tables[name].names()) for name in _REQUIRED}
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

    def _describe(self, raw: RawEpisode, exported: EpisodeInfo | None) -> EpisodeInfo:
        mapping = self.resolved.mapping
        task = mapping.task or raw.value(mapping.task_key or "")
        task = task if isinstance(task, str) else None
        if exported and exported.spec:
            return dataclasses.replace(exported, spec=self._exported_spec(exported.spec), task=task)
        notes: dict[str, Any] = {name: raw.value(key) for name, key in NOTE_KEYS.items()}
        flags = self.column("success")
        success = raw.attributes.get("success") if flags is None else flags.any()
        info = EpisodeInfo(
            success=bool(success) if isinstance(success, bool | np.bool_) else None,
            notes={name: value for name, value in notes.items() if value is not None},
            task=task,
        )
        environment = raw.value("env_args.env_name|env_info.env_id") or "unnamed"
        robot = (self.resolved.preset.robot or UNKNOWN_ROBOT).format(environment)
        gripper_action = mapping.gripper_action or raw.value("gripper_action")
        gripper_action = gripper_action if isinstance(gripper_action, str) else None
        device_units = self._device_units() if self.from_driver else None
        if self._absolute and robot == UNKNOWN_ROBOT and not gripper_action and not device_units:
            return info  # a spec would add nothing to what the rows say
        spec = inferred_spec(self, robot, self._absolute)
        spec = dataclasses.replace(spec, gripper_action=gripper_action, device_units=device_units)
        return dataclasses.replace(info, spec=spec)

    def _exported_spec(self, spec: RobotSpec) -> RobotSpec:
        """Return the spec that was stored, but for what the user's mapping changes."""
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


def _camera_name(key: str, group: str) -> str:
    """Return `top` for each of `observation.images.top`, `obs/top_image` and `observation/top/rgb`."""
    words = re.split("/" if "/" in key else r"\.", key.removeprefix(group))
    name = "_".join(word for word in words if word not in _BOILERPLATE) or words[-1]
    return re.sub(r"(?<=.)_(image|rgb)$", "", name) if "/" in key else name
