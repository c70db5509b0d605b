"""An episode made of arrays in memory: one that was changed or rendered anew, on its way into a file."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.aloha import vector_names
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import ImageSize, Observation, RobotSpec
from robotstack.data.episode import NO_FRAME, UNKNOWN_ROBOT, Episode, EpisodeInfo
from robotstack.data.hdf5_episode import MAX_ROWS, MAX_WIDTH, SCALARS, require_few_cameras
from robotstack.data.images import check_size


@dataclass(frozen=True)
class FrameReader:
    size: ImageSize
    read: Callable[[int], np.ndarray]
    """A row's frame. Rows in order are the quickest."""


@dataclass(eq=False, repr=False)
class ArrayEpisode(Episode):
    """Making one raises ValueError if the arrays do not fit together."""

    path: Path
    info: EpisodeInfo
    """It must have a spec."""
    columns: Mapping[str, Any]
    views: Mapping[str, FrameReader] = field(default_factory=dict)
    rows: np.ndarray | None = None
    """Those that have frames. By default, all."""
    last: Callable[[], Observation | None] = lambda: None

    def __post_init__(self) -> None:
        spec = self.info.spec
        assert spec
        self.columns = {name: np.asarray(values, np.float64) for name, values in self.columns.items()}
        if not 1 <= len(self) <= MAX_ROWS:
            raise ValueError(f"an episode has {len(self):,} rows, and must have 1 to {MAX_ROWS:,}")
        self.columns.setdefault("qpos", np.empty((len(self), 0)))
        for name, values in self.columns.items():
            if values.ndim != (1 if name in SCALARS else 2) or sum(values.shape[1:]) > MAX_WIDTH:
                raise ValueError(f"its {name} has the shape {values.shape}")
            if len(values) != len(self):
                raise ValueError(f"an episode has {len(values)} rows of {name}, and {len(self)} of actions")
            if name != "snapshot" and not np.isfinite(values).all():
                raise ValueError(f"its {name} holds NaN or infinity")
        require_few_cameras(len(self.views))
        self.joint_names, self.action_names, self.rate_hz = spec.joint_names, spec.action_names, spec.rate_hz
        if (self.qpos.shape[1], self.action.shape[1]) != (len(self.joint_names), len(self.action_names)):
            raise ValueError("its joints or actions do not match their names")
        self.image_sizes = {name: check_size(view.size) for name, view in self.views.items()}
        framed = dataclasses.replace(spec, cameras=spec.cameras | self.image_sizes)
        self.info = dataclasses.replace(self.info, spec=framed)

    def __len__(self) -> int:
        return len(self.columns["action"])

    def column(self, name: str) -> np.ndarray | None:
        return self.columns.get(name)

    def frame_index(self, camera: str) -> np.ndarray:
        self.image_size(camera)
        every = np.arange(len(self))
        return every if self.rows is None else np.where(np.isin(every, self.rows), every, NO_FRAME)

    def frame(self, camera: str, number: int) -> np.ndarray:
        image, size = self.views[camera].read(number), self.image_sizes[camera]
        if image.dtype != np.uint8 or image.shape != (*size, 3):
            raise RobotstackError(
                f"{self.path}: frame {number} of {camera} is {image.dtype} {image.shape}, not uint8 "
                f"{(*size, 3)}. Restore the dataset from a copy."
            )
        return image

    @property
    def final(self) -> Observation | None:
        return self.last()


def default_names(width: int, kind: str, absolute: bool) -> tuple[str, ...]:
    """For columns that a file leaves unnamed. `kind` is `joint` or `action`."""
    return vector_names(width, kind) if absolute else tuple(f"{kind}_{number}" for number in range(width))


def inferred_spec(episode: Episode, name: str, absolute: bool) -> RobotSpec:
    """For a robot that only its data describes. The bounds are those of the actions that were seen."""
    actions = episode.action
    return RobotSpec(
        name=name,
        rate_hz=episode.rate_hz,
        joint_names=episode.joint_names,
        action_names=episode.action_names,
        action_low=tuple(actions.min(0).tolist()),
        action_high=tuple(actions.max(0).tolist()),
        absolute_actions=absolute,
        cameras=dict(episode.image_sizes),
        default_cameras=episode.cameras,
        episode_steps=len(actions),
        has_reward=episode.reward is not None,
    )


def spec_of(episode: Episode) -> RobotSpec:
    """Its spec, or one from its rows if it is another tool's file that names no robot."""
    return episode.info.spec or inferred_spec(episode, UNKNOWN_ROBOT, True)


def described(episode: Episode) -> EpisodeInfo:
    """Its info, with a spec in any case."""
    return dataclasses.replace(episode.info, spec=spec_of(episode))


def task_text(episode: Episode) -> str:
    return episode.info.task or (episode.info.spec.name if episode.info.spec else UNKNOWN_ROBOT)
