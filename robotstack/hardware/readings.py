"""This module tells measurements that an arm can have made from those that it cannot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.messages import RobotstackError
from robotstack.hardware.config import ArmConfig

_BEYOND_LIMITS = 0.6
"""Radians by which a limp joint can lie outside its limits, before its links meet."""
_WOUND_UP = 4 * math.pi
"""The limit of the joints that turn all the way round, and count on while they are limp."""
_MAX_VELOCITY = 50.0  # rad/s
_NOISE = 0.05  # radians
_UNREPORTED_SPEED = {"follower": 5.0, "leader": 10.0}
"""Rad/s beyond the reported velocity, which is filtered, and so lags behind a knock or a brisk hand."""
_MAX_YIELD = 0.25
"""Radians by which a follower's powered joint gives way. Its motors are at full power by then."""
_SHORT_INTERVAL = 0.02  # seconds


class ArmState(NamedTuple):
    position: np.ndarray  # radians
    velocity: np.ndarray  # rad/s
    effort: np.ndarray  # mA


class Reading(NamedTuple):
    state: ArmState
    earliest: float
    """It was measured between these two times."""
    latest: float


class FalseReading(RobotstackError):
    """This error reports a measurement that cannot be true."""

    @classmethod
    def of(cls, joint: str, problem: str) -> "FalseReading":
        return cls(
            f"{joint} {problem}. That reading cannot be true, so no goal is taken from it, and arms that "
            "have power hold. Check the arm's cables and supply, and run `robotstack rig check`."
        )


class ReadingCheck:
    """A joint is where it was last seen, on the way to its goals, or as far off as it can have been moved."""

    def __init__(self, name: str, arm: ArmConfig) -> None:
        self._joints = [f"{name}'s {joint}" for joint in ARM_JOINTS]
        self._role = arm.role
        self._ranges = [
            (-_WOUND_UP, _WOUND_UP) if high - low > 6 else (low - _BEYOND_LIMITS, high + _BEYOND_LIMITS)
            for low, high in zip(arm.hardware.low, arm.hardware.high, strict=True)
        ] + [(-_WOUND_UP, _WOUND_UP)]
        self.trusted: Reading | None = None
        """The last reading that passed."""
        self._goals: list[float | None] = [None] * len(self._joints)  # None without torque
        self._spans = [(-math.inf, math.inf)] * len(self._joints)  # of that reading, and the goals since
        self._faulty = False

    def note_goals(self, goals: Sequence[float | None]) -> None:
        for joint, goal in enumerate(goals):
            if goal is not None:
                low, high = self._spans[joint]
                self._spans[joint] = min(low, goal), max(high, goal)
        self._goals = list(goals)

    def check(self, reading: Reading) -> bool:
        """Raise FalseReading, or return False if only the time since the last reading explains this one."""
        position, velocity = reading.state.position.tolist(), reading.state.velocity.tolist()
        for joint, (low, high) in enumerate(self._ranges):
            if not low <= position[joint] <= high:
                raise self._fault(joint, f"reads {position[joint]:.2f} rad, far beyond its limits")
            if not abs(velocity[joint]) <= _MAX_VELOCITY:
                raise self._fault(joint, f"reads a speed of {velocity[joint]:.0f} rad/s")
        if self.trusted is None:
            return False
        explained = True
        for joint, (low, high) in enumerate(self._spans):
            distance = max(low - position[joint], position[joint] - high)
            if distance <= _NOISE or distance <= self._reach(joint, self.trusted, reading, _SHORT_INTERVAL):
                continue
            # A reading that has jumped does not become true by lasting.
            interval = _SHORT_INTERVAL if self._faulty else reading.latest - self.trusted.earliest
            if distance > self._reach(joint, self.trusted, reading, interval):
                raise self._jump(joint, self.trusted, reading)
            explained = False
        return explained

    def confirm(self, first: Reading, second: Reading) -> None:
        """Raise FalseReading unless two readings in a row agree."""
        self.check(second)
        interval = max(second.latest - first.earliest, _SHORT_INTERVAL)
        for joint, distance in enumerate(np.abs(second.state.position - first.state.position)):
            if distance > self._reach(joint, first, second, interval):
                raise self._jump(joint, first, second)

    def trust(self, reading: Reading) -> None:
        self.trusted, self._faulty = reading, False
        self._spans = [(angle, angle) for angle in reading.state.position.tolist()]
        self.note_goals(self._goals)

    def _reach(self, joint: int, before: Reading, after: Reading, interval: float) -> float:
        reported = max(abs(before.state.velocity[joint]), abs(after.state.velocity[joint]))
        reach = _NOISE + interval * (reported + _UNREPORTED_SPEED[self._role])
        is_gripper = joint == len(self._joints) - 1  # which its current limit lets be forced open
        if self._role == "follower" and self._goals[joint] is not None and not is_gripper:
            return min(reach, _MAX_YIELD)
        return reach

    def _jump(self, joint: int, before: Reading, after: Reading) -> FalseReading:
        old, new = before.state.position[joint], after.state.position[joint]
        return self._fault(joint, f"jumped from {old:.2f} to {new:.2f} rad")

    def _fault(self, joint: int, problem: str) -> FalseReading:
        self._faulty = True
        return FalseReading.of(self._joints[joint], problem)
