"""A worker plays an episode, and notes where it began and where it failed. This module needs no torch."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from robotstack.core.capabilities import offered
from robotstack.core.loop import Outcome
from robotstack.runtime.environments import EnvCache
from robotstack.runtime.pool import Request, Rollout


class TracksProgress(Protocol):
    def object_start(self) -> np.ndarray | None: ...

    def pending_stage(self) -> str | None: ...


@dataclass(frozen=True, kw_only=True)
class EpisodeResult(Outcome):
    start: tuple[float, float] | None = None
    """The x and y at which the task's object began, in metres."""
    failed_stage: str | None = None
    """The first stage that a failure did not pass, such as `grasp`, in a task that has stages."""


def play_episode(rollout: Rollout, robots: EnvCache, request: Request) -> EpisodeResult:
    outcome = rollout(robots, request)
    robot, start, stage = offered(robots[rollout.scene], TracksProgress), None, None
    if robot and (place := robot.object_start()) is not None:
        start = round(float(place[0]), 4), round(float(place[1]), 4)
    if robot and outcome.success is False and not outcome.unstable:
        stage = robot.pending_stage()
    return EpisodeResult(**vars(outcome), start=start, failed_stage=stage)
