"""This module edits an episode on its way through `data convert`: its cameras, size, rate and robot."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
from PIL import Image

from robotstack.core.config import Between, Bounded
from robotstack.core.features import ActionSpace, Signature, mismatches, observed_features
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import ImageSize, Observation, RobotSpec
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.data.episode import UNKNOWN_ROBOT, Episode, spec_of
from robotstack.data.formats.mapping import Rate
from robotstack.data.images import MAX_SIDE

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

    def apply(self, episode: Episode, rate_is_known: bool) -> Episode:
        if self == Edit():
            return episode
        spec, columns = self._renamed(spec_of(episode)), episode.all_columns()
        rows = np.arange(len(episode))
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
        info = episode.info
        if self.robot:
            _require_fit(spec, self.robot, rate_is_known)
            self.robot.check_cameras(views)
            columns.pop("state", None)  # it is laid out otherwise than ours
            columns["qpos"] = columns["qpos"][:, : len(self.robot.joint_names)]
            spec = replace(self.robot, quality="full")  # as other tools render
        if self.forget_robot:
            spec = replace(spec, name=UNKNOWN_ROBOT, protocol=None)
            info = replace(info, scene=None)

        def last() -> Observation | None:
            if self.resample or (final := episode.final) is None:
                return None
            seen = {new: final.images[old] for new, old in cameras.items() if old in final.images}
            images = {name: _resized(image, sizes[name]) for name, image in seen.items()}
            return replace(final, images=images, image_times={})

        framed = np.flatnonzero(np.isin(rows, episode.frame_rows))
        return ArrayEpisode(episode.path, replace(info, spec=spec), columns, views, framed, last)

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
        cameras = {name: name for name in episode.cameras}
        if self.keep_cameras is not None:
            pairs = (entry.partition("=") for entry in self.keep_cameras)
            cameras = {new: old or new for new, _, old in pairs}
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
    step = episode.rate_hz / rate_hz
    positions = np.arange(int((len(episode) - 1) / step + 1e-9) + 1) * step
    nearest, old = np.rint(positions).astype(int), np.arange(len(episode))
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
    if found.name.startswith("d4rl/"):
        reasons = ["D4RL's actions have a scale of their own"]
    if reasons:
        raise RobotstackError(
            f"The data does not fit {robot.name}: {reasons[0]}. Check --protocol, or leave out --robot."
        )
