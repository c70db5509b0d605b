"""A worker plays an episode, and notes where it began and where it failed. This module needs no torch."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from robotstack.core.loop import Outcome
from robotstack.runtime.environments import EnvCache
from robotstack.runtime.jobs import Rollout
from robotstack.runtime.pool import Request


@runtime_checkable
class TracksProgress(Protocol):
    def object_start(self) -> np.ndarray | None: ...

    def pending_stage(self) -> str | None: ...


@dataclass(frozen=True, kw_only=True)
class EpisodeResult(Outcome):
    start: tuple[float, float] | None = None
    """The x and y at which the task's object began, in metres."""
    failed_stage: str | None = None
    """The first stage that a failure did not pass, such as `grasp`, in a task that has stages."""


@dataclass(frozen=True)
class PlayEpisode:
    rollout: Rollout

    def __call__(self, robots: EnvCache, request: Request) -> EpisodeResult:
        outcome = self.rollout(robots, request)
        robot, start, stage = robots[self.rollout.scene], None, None
        if isinstance(robot, TracksProgress):
            if (place := robot.object_start()) is not None:
                start = round(float(place[0]), 4), round(float(place[1]), 4)
            if outcome.success is False and not outcome.unstable:
                stage = robot.pending_stage()
        return EpisodeResult(**dataclasses.asdict(outcome), start=start, failed_stage=stage)
