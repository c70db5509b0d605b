"""This module holds an episode in memory: one that was edited or rendered anew, on its way into a file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.robot import ImageSize, Observation
from robotstack.data.episode import NO_FRAME, Episode, EpisodeInfo
from robotstack.data.formats.raw import require_limits


@dataclass(frozen=True)
class FrameReader:
    size: ImageSize
    read: Callable[[int], np.ndarray]
    """A function that gives a row's frame. Rows in order are the quickest."""


@dataclass(eq=False, repr=False)
class ArrayEpisode(Episode):
    path: Path
    info: EpisodeInfo
    """The episode's info, which must have a spec."""
    columns: Mapping[str, Any]
    views: Mapping[str, FrameReader] = field(default_factory=dict)
    rows: np.ndarray | None = None
    """The rows that have frames. By default, all do."""
    last: Callable[[], Observation | None] = lambda: None

    def __post_init__(self) -> None:
        spec = self.info.spec
        assert spec
        self.columns = {name: np.asarray(values, np.float64) for name, values in self.columns.items()}
        require_limits(len(self), len(self.views))
        self.columns.setdefault("qpos", np.empty((len(self), 0)))
        self.joint_names, self.action_names, self.rate_hz = spec.joint_names, spec.action_names, spec.rate_hz
        self.image_sizes = {name: view.size for name, view in self.views.items()}
        self.info = replace(self.info, spec=replace(spec, cameras=spec.cameras | self.image_sizes))

    def __len__(self) -> int:
        return len(self.columns["action"])

    def column(self, name: str) -> np.ndarray | None:
        return self.columns.get(name)

    def frame_index(self, camera: str) -> np.ndarray:
        every = super().frame_index(camera)
        return every if self.rows is None else np.where(np.isin(every, self.rows), every, NO_FRAME)

    def frame(self, camera: str, number: int) -> np.ndarray:
        return self.views[camera].read(number)

    @property
    def final(self) -> Observation | None:
        return self.last()
