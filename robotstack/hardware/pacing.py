"""This module paces the goals of any real-time robot, so that its motion never jumps.

It keeps a steady rate, lets a supervisor stop a motion, resumes one slowly, and couples a robot to leaders.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from robotstack.core.clock import Clock
from robotstack.hardware.arm import GRIPPER
from robotstack.hardware.config import RigConfig

INTERRUPTED_AFTER = 0.25
"""Seconds by which a goal is overdue when the world may have moved on, so that the next goals ramp slowly."""


class Ticker:
    def __init__(self, rate_hz: float, clock: Clock) -> None:
        self.period, self._clock = 1 / rate_hz, clock
        self.restart()

    def restart(self) -> None:
        """The present tick begins now."""
        self._began = self._clock.now()

    def wait(self) -> None:
        """Wait for the next tick. One that is a little late is made up for; after a pause, none are."""
        due, now = self._began + self.period, self._clock.now()
        self._began = due if now - due < self.period else now
        self._clock.sleep(due - now)


class SupervisedTicker(Ticker):
    def __init__(self, rate_hz: float, clock: Clock) -> None:
        super().__init__(rate_hz, clock)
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
        self._due = now + self.period
        return now - due > INTERRUPTED_AFTER

    def stand_by(self) -> None:
        """Wait for a tick in which nothing moves, and which the supervisor can still stop."""
        self.before_goal()
        self.begin_motion()
        self._clock.sleep(self.period)


class Rejoin:
    """After a gap the target may be anywhere, so goals go slowly until they have caught up with it."""

    def __init__(self, step: np.ndarray, slow_step: np.ndarray) -> None:
        """The steps are the most that each joint's goal may change in a tick: ordinarily, and rejoining."""
        self._step, self._slow_step = step, slow_step
        self.active = False

    @classmethod
    def of_arms(cls, rig: RigConfig) -> Self:
        """Make one for an ALOHA's arms x 7 angles. A gripper is not slowed, and not waited for."""
        seconds = np.array([1 / rig.rate_hz] * GRIPPER + [np.inf])
        return cls(rig.limits.speed * seconds, rig.limits.slow_speed * seconds)

    def limit(self, goal: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return what to ask for after this goal: the target itself, once an ordinary step has reached it."""
        self.active = self.active and bool((np.abs(target - goal) > self._step).any())
        return self.slowly(goal, target) if self.active else target

    def slowly(self, goal: np.ndarray, target: np.ndarray) -> np.ndarray:
        return target.clip(goal - self._slow_step, goal + self._slow_step)


class Clutch:
    """Each joint moves as its leader does, but waits while the leader comes nearer to it than it has been.

    The gap between the two never grows, and closes once the leader reaches the pose that the robot was
    taken over in. Only that nearest approach shortens it. If every approach did, a trembling hand would pass
    on half of each swing, and pull the robot along like a ratchet.
    """

    def __init__(self, action: np.ndarray, leaders: np.ndarray) -> None:
        self._taken_at, self._gap = action, action - leaders

    def action(self, leaders: np.ndarray) -> np.ndarray:
        self._gap = (self._taken_at - leaders).clip(np.minimum(self._gap, 0), np.maximum(self._gap, 0))
        return leaders + self._gap
