"""This module says what a grid learns from: episodes that the study records, a lab's own, or a task."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from robotstack.core.config import to_plain
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import ImageSize, RobotSpec
from robotstack.core.stamps import Stamps, digest, scene_stamps
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode
from robotstack.evaluation.evaluate import conditions, shift_fingerprints, shift_kinds
from robotstack.runtime.environments import EnvConfig
from robotstack.sim.shifts import UNSHIFTED, with_strength
from robotstack.studies.config import Grid
from robotstack.studies.jobs import Changes
from robotstack.training.config import EpisodeChoice
from robotstack.training.demonstrations import (
    Demonstrations,
    data_identity,
    data_stamps,
    first_demonstrations,
    require_learnable,
    without_flaws,
)


def reading_stamps(episodes: Sequence[Episode], identity: Mapping[str, object]) -> Stamps:
    """A study may read several datasets, so each stamp's name has their `data_identity`."""
    return {f"{name} ({identity['content']})": stamp for name, stamp in data_stamps(episodes).items()}


def _asking(flaws: Sequence[str]) -> str:
    return f"put include = {json.dumps(flaws)} in the grid's train"


class DataSource:
    """This is one of a grid's tasks or folders, as one policy's cameras see it."""

    def __init__(
        self, grid: Grid, place: str | Path, view: str | tuple[str, ...] | None, changes: Changes
    ) -> None:
        self.grid, self.cameras = grid, (view,) if isinstance(view, str) else view
        self.label = f"{place} ({', '.join(self.cameras)})" if self.cameras else str(place)
        self.folder: Path | None = None
        self.episodes: tuple[Episode, ...] = ()
        self._every_episode: Sequence[Episode] = ()
        self._changes, self._identities = changes, dict[tuple[int | None, bool], str]()
        self.scene = env_config = self._open_folder(Path(place)) if grid.data else self._open_task(str(place))
        """It is None for a real robot's episodes, whose policies are not evaluated."""
        self.suite = env_config.task.partition("/")[0] if env_config else "own data"
        names = conditions(env_config.task, grid.shifts) if env_config else []
        weaker = [strength for strength in sorted(grid.strengths) if strength < 1]
        names += [with_strength(name, each) for name in names if name != UNSHIFTED for each in weaker]
        self.kinds = shift_kinds(env_config.task, names) if env_config else {}
        self.fingerprints = shift_fingerprints(env_config.task, self.kinds) if env_config else {}
        task = env_config.task if env_config else None
        self.stamps = {name: scene_stamps(task, [name]) for name in (UNSHIFTED, *self.kinds)}
        """Those of each condition's scene."""
        self.data: dict[str, Any] = {"folder": str(self.folder)} if self.folder else {"recording": self.key}
        """The settings by which a job finds the episodes."""

    @cached_property
    def key(self) -> str:
        """Return the name of the recording that the study makes."""
        scene = self._changes.added_to(to_plain(self.scene), self.stamps[UNSHIFTED])
        return digest(scene, self.cameras, self.grid.frame_every)

    def identity(self, demos: int | None, probed: bool = False) -> str:
        """Return a hash of the first so many episodes, which adding more to the folder does not change.

        A policy learns only from demonstrations, and a probe takes failures too.
        """
        if not self.folder:
            return digest(self.key, demos)
        if (demos, probed) not in self._identities:  # it reads the episodes, and every policy asks
            (chosen,) = first_demonstrations({self.folder: self.episodes}, None if probed else demos).values()
            episodes = self._every_episode[:demos] if probed else chosen
            identity = data_identity(episodes)
            found = digest(self._changes.added_to(identity, reading_stamps(episodes, identity)), self.cameras)
            self._identities[demos, probed] = found if demos else digest(found, None)
        return self._identities[demos, probed]

    def require_learnable(self) -> None:
        """Refuse a lab's episodes now, and not in the log of each job."""
        if self.folder:
            choice = EpisodeChoice().or_those_of(self.grid.train)
            require_learnable(Demonstrations({self.folder: self.episodes}, choice))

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
        choice = EpisodeChoice().or_those_of(grid.train)
        self.folder, self._every_episode = dataset.path.resolve(), dataset
        self.episodes = tuple(without_flaws(folder, dataset, choice.include, _asking))
        if (most := max(grid.demos or [0])) > len(self.episodes):
            raise RobotstackError(
                f"{folder} holds {len(self.episodes)} demonstrations, and demos asks for {most}."
            )
        for camera in self.cameras or ():
            dataset[0].image_size(camera)
        spec = dataset.spec if dataset.spec and dataset.spec.simulated else None
        if task := grid.tasks[0] if grid.tasks else spec and spec.name:
            return EnvConfig.of(task, protocol=grid.protocol or (spec and spec.protocol))
        if grid.protocol or grid.pilot or grid.shifts != Grid.shifts or grid.episodes != Grid.episodes:
            raise RobotstackError(
                f"{folder} names no simulated task, so its policies are not evaluated. "
                "Leave out the grid's protocol, shifts, pilot and episodes, or give its task."
            )
        return None
