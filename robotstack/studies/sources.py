"""This module says what a grid learns from: episodes that the study records, a lab's own, or a task."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import ImageSize, RobotSpec
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode
from robotstack.runtime.environments import EnvConfig
from robotstack.studies.config import Grid
from robotstack.studies.jobs import digest
from robotstack.training.demonstrations import data_identity


@dataclass(frozen=True)
class DataSource:
    label: str
    scene: EnvConfig | None
    """It is None for a real robot's episodes, whose policies are not evaluated."""
    cameras: tuple[str, ...] | None
    frame_every: int = 1
    folder: Path | None = None
    """The folder of a lab's own episodes."""
    episodes: tuple[Episode, ...] = ()
    _identities: dict[int, str] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def suite(self) -> str:
        return self.scene.task.partition("/")[0] if self.scene else "own data"

    @cached_property
    def key(self) -> str:
        if self.folder:
            return digest(data_identity(self.episodes), self.cameras)
        return digest(to_plain(self.scene), self.cameras, self.frame_every)

    @property
    def data(self) -> dict[str, Any]:
        """Return the settings by which a job finds the episodes."""
        return {"folder": str(self.folder)} if self.folder else {"recording": self.key}

    def identity(self, demos: int | None) -> str:
        """Return a hash of the first so many episodes, which adding more to the folder does not change."""
        if not (self.folder and demos):
            return digest(self.key, demos)
        if demos not in self._identities:  # it reads the episodes, and every policy asks
            self._identities[demos] = digest(data_identity(self.episodes[:demos]), self.cameras)
        return self._identities[demos]

    def frame_sizes(self, specs: Mapping[EnvConfig, RobotSpec]) -> tuple[int, list[ImageSize]]:
        """Return how many timesteps of an episode have frames, and the size of each camera's."""
        if self.folder or not self.scene:
            first = self.episodes[0]
            return len(first.frame_rows), [first.image_size(name) for name in self.cameras or first.cameras]
        spec = specs[self.scene]
        sizes = [spec.cameras[name] for name in self.cameras or spec.default_cameras]
        return math.ceil(spec.episode_steps / self.frame_every), sizes


def grid_sources(grid: Grid) -> list[DataSource]:
    views = [(name,) if isinstance(name, str) else name for name in grid.cameras] if grid.cameras else [None]
    if grid.data:
        return [_own(grid, folder, cameras) for folder, cameras in itertools.product(grid.data, views)]
    sources = []
    for task, cameras in itertools.product(grid.tasks or (), views):
        scene = EnvConfig.of(task, protocol=grid.protocol, image_size=grid.image_size, quality=grid.quality)
        if grid.demos and not scene.has_expert:
            raise RobotstackError(
                f"{task} has no scripted expert. Give the grid your own data, or a method that needs none."
            )
        sources.append(DataSource(_label(task, cameras), scene, cameras, grid.frame_every))
    return sources


def _own(grid: Grid, folder: Path, cameras: tuple[str, ...] | None) -> DataSource:
    dataset = open_dataset(folder)
    if (most := max(grid.demos or [0])) > len(dataset):
        raise RobotstackError(f"{folder} holds {len(dataset)} episodes, and demos asks for {most}.")
    for camera in cameras or ():
        dataset[0].image_size(camera)
    spec = dataset.spec if dataset.spec and dataset.spec.simulated else None
    task = grid.tasks[0] if grid.tasks else spec and spec.name
    scene = EnvConfig.of(task, protocol=grid.protocol or (spec and spec.protocol)) if task else None
    if scene is None and (grid.protocol or grid.shifts != Grid.shifts or grid.episodes != Grid.episodes):
        raise RobotstackError(
            f"{folder} names no simulated task, so its policies are not evaluated. "
            "Leave out the grid's protocol, shifts and episodes, or give its task."
        )
    return DataSource(_label(str(folder), cameras), scene, cameras, 1, dataset.path.resolve(), tuple(dataset))


def _label(name: str, cameras: tuple[str, ...] | None) -> str:
    return f"{name} ({', '.join(cameras)})" if cameras else name
