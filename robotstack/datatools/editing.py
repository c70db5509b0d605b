"""This module edits an episode for `data convert`: its cameras, columns, size, rate and robot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from PIL import Image

from robotstack.core.config import Between, Bounded
from robotstack.core.features import ActionSpace, Signature, mismatches, observed_features
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.robot import ImageSize, Observation, RobotSpec
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.data.episode import (
    JPEG_NOTE,
    OBSERVED,
    SCENE_CAMERAS_NOTE,
    UNKNOWN_ROBOT,
    Episode,
    seen_rows,
    spec_of,
)
from robotstack.data.formats.mapping import Rate
from robotstack.data.formats.raw import MAX_ROWS, UnreadableEpisode
from robotstack.data.images import MAX_SIDE
from robotstack.data.mapped_episode import WITH_THE_ACTION, MappedEpisode

_CONTINUOUS = ("action", "applied_action", "base_action", "qpos", "qvel", "effort", "time")


@dataclass(frozen=True)
class Edit(Bounded):
    """An edit lists the changes to make. None keeps what the episode has."""

    robot: RobotSpec | None = None
    """The simulated task that the episodes are of."""
    forget_robot: bool = False
    camera: str | None = None
    """A name for the only camera."""
    keep_cameras: tuple[str, ...] | None = None
    """The cameras to keep, each as its name or as `NEW=OLD`."""
    image_size: Annotated[ImageSize, Between(1, MAX_SIDE)] | None = None
    resample: Rate | None = None
    joint_names: tuple[str, ...] | None = None
    action_names: tuple[str, ...] | None = None
    keep_joints: tuple[str, ...] | None = None
    keep_actions: tuple[str, ...] | None = None
    """These two choose columns as `keep_cameras` does cameras, in this order, once they have been named."""
    action_offset: int | None = None
    """As in a mapping, which does this itself for another tool's files."""

    def apply(self, episode: Episode, rate_is_known: bool) -> Episode:
        if self == Edit():
            return episode
        spec, places = self._chosen_columns(self._renamed(spec_of(episode)), episode)
        offset = 0 if isinstance(episode, MappedEpisode) else self.action_offset or 0
        columns = _offset(episode, offset)
        rows = np.arange(len(columns["action"]))
        if self.resample:
            rows, columns = _resampled(episode, columns, self.resample)
            steps = max(1, round(spec.episode_steps * self.resample / spec.rate_hz))
            spec = replace(spec, rate_hz=self.resample, episode_steps=steps)
        cameras = self._cameras(episode)
        sizes = {new: self.image_size or episode.image_size(old) for new, old in cameras.items()}

        def frame(camera: str, row: int) -> np.ndarray:
            return _resized(episode.image(cameras[camera], int(rows[row])), sizes[camera])

        views = {camera: FrameReader(size, partial(frame, camera)) for camera, size in sizes.items()}
        spec = replace(spec, default_cameras=tuple(views))
        info = replace(episode.info, notes=_camera_notes(episode, cameras, sizes))
        if self.robot:
            _require_fit(spec, self.robot, rate_is_known)
            self.robot.check_cameras(views)
            places["state"] = None  # it is laid out otherwise than ours
            places["qpos"] = (places["qpos"] or [])[: len(self.robot.joint_names)]
            spec = replace(self.robot, quality="full")  # as other tools render
        if self.forget_robot:
            spec = replace(spec, name=UNKNOWN_ROBOT, protocol=None)
            info = replace(info, scene=None)

        def chosen(name: str, values: Any) -> Any:
            if values is None or name not in places:
                return values
            return None if places[name] is None else values[..., places[name]]

        def last() -> Observation | None:
            if self.resample or offset or (final := episode.final) is None:
                return None
            seen = {new: final.images[old] for new, old in cameras.items() if old in final.images}
            images = {name: _resized(image, sizes[name]) for name, image in seen.items()}
            return Observation(
                **{name: chosen(name, getattr(final, name)) for name in OBSERVED}, images=images
            )

        columns = {name: own for name in columns if (own := chosen(name, columns[name])) is not None}
        framed = np.flatnonzero(np.isin(rows, seen_rows(episode, list(cameras.values()))))
        return ArrayEpisode(episode.path, replace(info, spec=spec), columns, views, framed, last)

    def _chosen_columns(
        self, spec: RobotSpec, episode: Episode
    ) -> tuple[RobotSpec, dict[str, list[int] | None]]:
        """Return the new spec, and the places of the values that each column keeps. None drops a column."""
        joints = _chosen("joint", self.keep_joints, spec.joint_names)
        actions = _chosen("action", self.keep_actions, spec.action_names)
        at_joints = [spec.joint_names.index(old) for old in joints.values()]
        at_actions = [spec.action_names.index(old) for old in actions.values()]
        places: dict[str, list[int] | None] = {
            "qpos": at_joints,
            "action": at_actions,
            "applied_action": at_actions,
        }
        for name in ("qvel", "effort") if self.keep_joints is not None else ():
            values = episode.column(name)
            places[name] = (
                at_joints if values is not None and values.shape[1] == len(spec.joint_names) else None
            )
        if not actions:
            raise RobotstackError("--keep-actions keeps none. Name at least one.")
        by_action: dict[str, Any] = {
            name: tuple(values[at] for at in at_actions)
            for name in ("action_low", "action_high", "max_speed", "device_units")
            if (values := getattr(spec, name))
        }
        return replace(spec, joint_names=tuple(joints), action_names=tuple(actions), **by_action), places

    def _renamed(self, spec: RobotSpec) -> RobotSpec:
        names = {}
        for kind in "joint_names", "action_names":
            given, width = getattr(self, kind), len(getattr(spec, kind))
            if given and not len(set(given)) == len(given) == width:
                raise RobotstackError(f"--{kind.replace('_', '-')} must give {width} different names.")
            names[kind] = given or getattr(spec, kind)
        return replace(spec, **names)

    def _cameras(self, episode: Episode) -> dict[str, str]:
        """Return the old name of each camera that is kept, by its new one."""
        cameras = _chosen("camera", self.keep_cameras, episode.cameras)
        if len(cameras) != 1:
            if self.camera:
                raise RobotstackError(f"--camera names a source's only camera, and this has {len(cameras)}.")
            return cameras
        ((name, old),) = cameras.items()
        if self.robot and not self.camera and name not in self.robot.cameras:
            if self.robot.protocol == "burns":  # which uses two
                raise RobotstackError("Say which camera took the frames: --camera left_cap2 or right_cap2.")
            name = self.robot.default_cameras[0]
        return {self.camera or name: old}


def _chosen(kind: str, entries: Sequence[str] | None, names: Sequence[str]) -> dict[str, str]:
    """Return the old name of each that is kept, by its new one. An entry is a name, or `NEW=OLD`."""
    chosen = {}
    for entry in names if entries is None else entries:
        new, _, old = (entry, "", entry) if entry in names or "=" not in entry else entry.partition("=")
        if old not in names:
            raise unknown_name(kind, old, names)
        if new in chosen:
            raise RobotstackError(f"--keep-{kind}s gives the name {new} twice. Give each {kind} its own.")
        if new != old and (new in ("", ".") or "/" in new):
            raise RobotstackError(f"{new!r} cannot name a {kind}. Give a plain word, as in NEW={old}.")
        chosen[new] = old
    return chosen


def _camera_notes(episode: Episode, cameras: dict[str, str], sizes: dict[str, ImageSize]) -> dict[str, Any]:
    """Return its notes, with those on cameras under their new names. Resizing blurs JPEG's artefacts away."""
    notes = dict(episode.info.notes)
    jpeg, scene = notes.pop(JPEG_NOTE, {}), notes.pop(SCENE_CAMERAS_NOTE, {})
    whole = {new: old for new, old in cameras.items() if tuple(sizes[new]) == episode.image_size(old)}
    own = {
        JPEG_NOTE: {new: jpeg[old] for new, old in whole.items() if old in jpeg},
        SCENE_CAMERAS_NOTE: {
            new: scene.get(old, old) for new, old in cameras.items() if scene.get(old, old) != new
        },
    }
    return notes | {name: note for name, note in own.items() if note}


def _offset(episode: Episode, rows: int) -> dict[str, np.ndarray]:
    """Return its columns, with each row's action taken from so many rows later."""
    if (length := len(episode) - rows) < 1:
        raise UnreadableEpisode(
            f"{episode.path} has {len(episode)} rows, of which --action-offset leaves none."
        )
    return {
        name: values[rows:] if name in WITH_THE_ACTION else values[:length]
        for name, values in episode.all_columns().items()
    }


def _resized(image: np.ndarray, size: ImageSize) -> np.ndarray:
    if image.shape[:2] == tuple(size):
        return image
    return np.array(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def _resampled(
    episode: Episode, columns: dict[str, np.ndarray], rate_hz: float
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the nearest old row to each new one, and the columns at the new rows' times."""
    if not episode.absolute_actions:
        raise RobotstackError(
            f"The actions of {episode.path} are displacements, which mean something else at another rate. "
            "Leave out --resample."
        )
    step, old = episode.rate_hz / rate_hz, np.arange(len(columns["action"]))
    if (count := int(old[-1] / step + 1e-6) + 1) > MAX_ROWS:
        raise RobotstackError(
            f"At {rate_hz:g} Hz, {episode.path} would have {count:,} rows, and an episode holds at most "
            f"{MAX_ROWS:,}. Give a lower --resample."
        )
    positions = np.arange(count) * step
    nearest = np.rint(positions).astype(int)
    resampled = {name: values[nearest] for name, values in columns.items()}
    for name, values in columns.items():
        if name in _CONTINUOUS and values.size:
            resampled[name] = np.apply_along_axis(partial(np.interp, positions, old), 0, values)
    return nearest, resampled


def _require_fit(found: RobotSpec, robot: RobotSpec, compare_rates: bool) -> None:
    """The user has named the robot, so its names, task and kind of action replace those of the source."""
    joints = found.joint_names[: len(robot.joint_names)]  # the spare ones are dropped
    data = Signature(
        "the data",
        observed_features(joints, {}),
        ActionSpace(found.action_names, rate_hz=found.rate_hz if compare_rates else None),
    )
    needed = replace(robot.signature, features=observed_features(robot.joint_names, {}))
    reasons = [each.reason for each in mismatches(needed, data) if not each.aspect.endswith("_names")]
    for ours, theirs in (robot.joint_names, joints), (robot.action_names, found.action_names):
        if moved := [name for name, own in zip(theirs, ours, strict=False) if name != own and name in ours]:
            raise RobotstackError(
                f"The data has {moved[0]} in another column than {robot.name} does. If its names are right, "
                "order the columns with --keep-joints and --keep-actions. If not, give --joint-names and "
                "--action-names."
            )
    if found.name.startswith("d4rl/"):
        reasons = ["D4RL's actions have a scale of their own"]
    if reasons:
        raise RobotstackError(
            f"The data does not fit {robot.name}: {reasons[0]}. Check --protocol, or leave out --robot."
        )
