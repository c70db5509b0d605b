"""This module lists what a robot may offer beyond its four methods. Code asks for these, not for a kind."""

from collections.abc import Callable, Collection
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.clock import Clock
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Robot
from robotstack.core.takeover import Operator

Capability = TypeVar("Capability")


class HasExpert(Protocol):
    def expert(self) -> Controller:
        """Return a controller that solves the task."""


class HasUntidyExpert(Protocol):
    def untidy_expert(self) -> Controller:
        """Return a controller that solves the task with a person's uneven pace, waits, wander and tremor."""


class HasLeaders(Protocol):
    def teleoperator(self) -> Controller:
        """Return a controller that passes on what a person does with leader arms or a like device."""


class HasOperator(Protocol):
    def operator(self) -> Operator:
        """Return who takes over from a policy: a person at the leaders, or an expert that can recover."""


class HasStartPose(Protocol):
    @property
    def start_action(self) -> ArrayLike:
        """Return where episodes begin. The guard takes a real robot there slowly, before its own `reset`."""


class SavesState(Protocol):
    def restore(self, snapshot: np.ndarray) -> None:
        """Return exactly to the moment of an observation's `snapshot`."""


class JudgesOutcome(Protocol):
    def outcome(self) -> tuple[bool, bool]:
        """Return the success and strict success of the episode so far, where its steps carry neither."""


class HasShifts(Protocol):
    contact_step: int | None
    """The first step of this episode at which the robot touched a person whom a shift draws."""
    disturbed_step: int | None
    """The step of this episode at which a shift disturbed the task."""

    @property
    def shifts_move(self) -> bool:
        """Return whether something besides the robot and its objects moves during an episode."""

    @property
    def shows_person(self) -> bool:
        """Return whether a shift draws a person in this episode."""


class Guarded(Protocol):
    """This real-time robot keeps its own joint and speed limits. `make_robot` adds them to any other."""

    @property
    def clock(self) -> Clock:
        """Return the clock that times the robot's observations."""

    def supervise(self, check: Callable[[float], None]) -> None:
        """Call `check(overdue)` before every goal that is sent to a motor, those of `reset` included.

        `overdue` is how late this goal is, in seconds. If `check` raises, the robot holds. If it waits,
        the robot then goes on slowly from its measured pose.
        """

    def move_to(self, action: ArrayLike) -> None:
        """Go there slowly."""

    def hold(self) -> np.ndarray:
        """Return the absolute action that keeps the robot where it is."""


class SharesFrames(Protocol):
    """Other processes can read its cameras, which spares the control loop from copying frames to them."""

    def shared_frames(self, cameras: Collection[str]) -> dict[str, Any]:
        """Return a `RingHandle` for each camera."""

    def watch_cameras(self, cameras: Collection[str]) -> None:
        """Until the next reset, have `observe` raise if one of these freezes, even if not asked for it."""


_ABSENT: dict[object, str] = {
    HasExpert: "has no scripted expert. Use a trained run, or another --operator, such as mouse or RIG.toml.",
    HasUntidyExpert: "has no untidy expert, which the simulated ALOHA's tasks have. Use another --operator.",
    HasLeaders: "has no leader arms. Give a rig file as --robot or --operator, or use --operator keyboard.",
    HasOperator: "has neither leader arms nor an expert that can take over from a policy.",
}


def lacks(name: str, capability: object) -> RobotstackError:
    return RobotstackError(f"{name} {_ABSENT[capability]}")


def offered(robot: Robot, capability: Callable[..., Capability]) -> Capability | None:
    """Return the robot if it has this capability's members, itself or through a robot that it wraps."""
    members = [name for name in vars(capability) if not name.startswith("_")]
    return cast(Capability, robot) if all(hasattr(robot, name) for name in members) else None


def require(robot: Robot, capability: Callable[..., Capability]) -> Capability:
    if (capable := offered(robot, capability)) is None:
        raise lacks(robot.spec.name, capability)
    return capable
