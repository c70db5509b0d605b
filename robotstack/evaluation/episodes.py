"""A worker plays an episode, and notes where it began and where it failed. This module needs no torch."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from robotstack.core.capabilities import offered
from robotstack.core.loop import Outcome
from robotstack.core.robot import Robot
from robotstack.core.sentences import TellsDeed
from robotstack.runtime.environments import EnvCache
from robotstack.runtime.pool import Request, Rollout

Point = tuple[float, float]
WHOLE_TASK = "the task"
"""The stage of a failure in a task that has none."""
STRICTLY = " (strict rule)"


class TracksProgress(Protocol):
    def object_start(self) -> np.ndarray | None: ...

    def pending_stage(self) -> str | None: ...


@dataclass(frozen=True, kw_only=True)
class EpisodeResult(Outcome):
    start: Point | None = None
    """The x and y at which the task's object began, in metres."""
    failed_stage: str | None = None
    """The first stage that a failure did not pass, such as `grasp`, in a task that has stages."""
    task: str | None = None
    """The sentence of the goal that it is scored on."""
    deed: str | None = None
    """What it did, where the robot can tell."""

    @property
    def stage(self) -> str | None:
        """Return what a report files its failure under, be it only by the strict rule, or None."""
        if self.unstable or False not in (self.success, self.strict_success):
            return None
        return (self.failed_stage or WHOLE_TASK) + (STRICTLY if self.success else "")


def object_start(robot: Robot) -> Point | None:
    tracking = offered(robot, TracksProgress)
    place = tracking.object_start() if tracking else None
    return None if place is None else (round(float(place[0]), 4), round(float(place[1]), 4))


def play_episode(rollout: Rollout, robots: EnvCache, request: Request) -> EpisodeResult:
    outcome = rollout(robots, request)
    robot, stage = robots[rollout.scene], None
    failed = False in (outcome.success, outcome.strict_success) and not outcome.unstable
    if failed and (tracking := offered(robot, TracksProgress)):
        stage = tracking.pending_stage()
    teller, task = offered(robot, TellsDeed), robot.observe().task or rollout.goal
    deed = teller.deed() if teller else None
    return EpisodeResult(**vars(outcome), start=object_start(robot), failed_stage=stage, task=task, deed=deed)
