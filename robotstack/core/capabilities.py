"""What a robot may offer beyond its four methods. Code asks for these, and never for a kind of robot."""

from collections.abc import Callable
from typing import Protocol, TypeVar, cast, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.controller import Controller
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import Robot

Capability = TypeVar("Capability")


@runtime_checkable
class HasExpert(Protocol):
    def expert(self) -> Controller:
        """A controller that solves the task."""


@runtime_checkable
class HasLeaders(Protocol):
    def teleoperator(self) -> Controller:
        """A controller that passes on what a person does with leader arms or a like device."""


@runtime_checkable
class SavesState(Protocol):
    def restore(self, snapshot: np.ndarray) -> None:
        """Return exactly to the moment of an observation's `snapshot`."""


@runtime_checkable
class JudgesOutcome(Protocol):
    def outcome(self) -> tuple[bool, bool]:
        """Success and strict success of the episode so far, from a robot whose steps carry neither."""


@runtime_checkable
class Guarded(Protocol):
    """A real-time robot that keeps its own joint and speed limits. `make_robot` adds them to any other."""

    def supervise(self, check: Callable[[float], None]) -> None:
        """Call `check(gap)` before every goal that is sent to a motor, those of `reset` included.

        `gap` is the time since the last goal of the same motion, in seconds. If `check` raises, the robot
        holds. If it waits, the robot goes on from its measured pose.
        """

    def move_to(self, action: ArrayLike) -> None:
        """Go there slowly."""


_ABSENT: dict[object, str] = {
    HasExpert: "has no scripted expert. Give the folder of a trained run instead.",
    HasLeaders: "has no leader arms. Give a rig file, or use --operator keyboard.",
    SavesState: "cannot save and restore its state, which this needs. Use a simulated task.",
    JudgesOutcome: "cannot tell how an episode went. Use --judge operator.",
}


def lacks(name: str, capability: object) -> RobotstackError:
    return RobotstackError(f"{name} {_ABSENT[capability]}")


def require(robot: Robot, capability: Callable[..., Capability]) -> Capability:
    """The robot, if it has this capability."""
    if not isinstance(robot, cast(type, capability)):
        raise lacks(robot.spec.name, capability)
    return cast(Capability, robot)
