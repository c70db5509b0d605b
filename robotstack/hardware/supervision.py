"""Lets a supervisor stop a motion before any of its goals, and has an interrupted one go on slowly."""

from collections.abc import Callable
from typing import Self

import numpy as np

from robotstack.core.clock import Clock
from robotstack.hardware.arm import GRIPPER
from robotstack.hardware.config import RigConfig

INTERRUPTED_AFTER = 0.25
"""Seconds by which a goal is overdue when the world may have moved on, so that the next goals ramp slowly."""


class Supervision:
    def __init__(self, rate_hz: float, clock: Clock) -> None:
        self._period, self._clock = 1 / rate_hz, clock
        self.check: Callable[[float], None] = lambda overdue: None
        """See `Guarded.supervise`."""
        self.begin_motion()

    def begin_motion(self) -> None:
        """The arms have been standing still on purpose, so the wait until the next goal is no stall."""
        self._due: float | None = None

    def before_goal(self) -> bool:
        """Call the check. Returns whether the motion has been interrupted, by a stall or by the check."""
        due = self._clock.now() if self._due is None else self._due
        self.check(max(0.0, self._clock.now() - due))
        now = self._clock.now()
        self._due = now + self._period
        return now - due > INTERRUPTED_AFTER


class Rejoin:
    """After a gap the target may be anywhere, so goals go slowly until they have caught up with it."""

    def __init__(self, step: np.ndarray, slow_step: np.ndarray) -> None:
        """For each joint, the most that its goal may change in a tick: ordinarily, and while it rejoins."""
        self._step, self._slow_step = step, slow_step
        self.active = False

    @classmethod
    def of_arms(cls, rig: RigConfig) -> Self:
        """For an ALOHA's arms x 7 angles. A gripper is not slowed, and not waited for."""
        seconds = np.array([1 / rig.rate_hz] * GRIPPER + [np.inf])
        return cls(rig.limits.speed * seconds, rig.limits.slow_speed * seconds)

    def begin(self) -> None:
        self.active = True

    def end(self) -> None:
        self.active = False

    def limit(self, goal: np.ndarray, target: np.ndarray) -> np.ndarray:
        """What to ask for after this goal: the target itself, once an ordinary step has reached it."""
        self.active = self.active and bool((np.abs(target - goal) > self._step).any())
        return self.slowly(goal, target) if self.active else target

    def slowly(self, goal: np.ndarray, target: np.ndarray) -> np.ndarray:
        return target.clip(goal - self._slow_step, goal + self._slow_step)
