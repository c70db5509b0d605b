"""This module says what a grid learns from: episodes that the study records, a lab's own, or a task."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from robotstack.core.config import to_plain
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import ImageSize, RobotSpec
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode
from robotstack.evaluation.evaluate import conditions, shift_fingerprints, shift_kinds
from robotstack.runtime.environments import EnvConfig
from robotstack.studies.config import Grid
from robotstack.studies.jobs import digest
from robotstack.training.demonstrations import data_identity


class DataSource:
    """This is one of a grid's tasks or folders, as one policy's cameras see it."""

    def __init__(self, grid: Grid, place: str | Path, view: str | tuple[str, ...] | None) -> None:
        self.grid, self.cameras = grid, (view,) if isinstance(view, str) else view
        self.label = f"{place} ({', '.join(self.cameras)})" if self.cameras else str(place)
        self.folder: Path | None = None
        self.episodes: tuple[Episode, ...] = ()
        self._identities: dict[int, str] = {}
        self.scene = env_config = self._open_folder(Path(place)) if grid.data else self._open_task(str(place))
        """It is None for a real robot's episodes, whose policies are not evaluated."""
        self.suite = env_config.task.partition("/")[0] if env_config else "own data"
        self.data: dict[str, Any] = {"folder": str(self.folder)} if self.folder else {"recording": self.key}
        """The settings by which a job finds the episodes."""
        names = conditions(env_config.task, grid.shifts) if env_config else []
        self.kinds = shift_kinds(env_config.task, names) if env_config else {}
        self.fingerprints = shift_fingerprints(env_config.task, self.kinds) if env_config else {}

    @cached_property
    def key(self) -> str:
        if self.folder:
            return digest(data_identity(self.episodes), self.cameras)
        return digest(to_plain(self.scene), self.cameras, self.grid.frame_every)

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
        return math.ceil(spec.episode_steps / self.grid.frame_every), sizes

    def _open_task(self, task: str) -> EnvConfig:
        grid, size = self.grid, self.grid.image_size
        env_config = EnvConfig.of(task, protocol=grid.protocol, image_size=size, quality=grid.quality)
        if grid.demos and not env_config.has_expert:
            raise RobotstackError(
                f"{task} has no scripted expert. Give the grid your own data, or a method that needs none."
            )
        return env_config

    def _open_folder(self, folder: Path) -> EnvConfig | None:
        """Read a lab's own episodes, and return the scene in which their policies are evaluated."""
        grid, dataset = self.grid, open_dataset(folder)
        self.folder, self.episodes = dataset.path.resolve(), tuple(dataset)
        if (most := max(grid.demos or [0])) > len(dataset):
            raise RobotstackError(f"{folder} holds {len(dataset)} episodes, and demos asks for {most}.")
        for camera in self.cameras or ():
            dataset[0].image_size(camera)
        spec = dataset.spec if dataset.spec and dataset.spec.simulated else None
        if task := grid.tasks[0] if grid.tasks else spec and spec.name:
            return EnvConfig.of(task, protocol=grid.protocol or (spec and spec.protocol))
        if grid.protocol or grid.shifts != Grid.shifts or grid.episodes != Grid.episodes:
            raise RobotstackError(
                f"{folder} names no simulated task, so its policies are not evaluated. "
                "Leave out the grid's protocol, shifts and episodes, or give its task."
            )
        return None
