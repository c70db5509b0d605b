"""The one way by which a goal reaches the leaders. Arrays are leaders x 7, in radians."""

import numpy as np

from robotstack.hardware.arm import GRIPPER, ArmState
from robotstack.hardware.config import RigConfig
from robotstack.hardware.guard import BLOCKED_LEAD
from robotstack.hardware.supervision import Rejoin

RESISTED_AFTER = 0.2
"""Seconds for which a joint may strain towards its goal before it gives way."""
_FREE_LAG = 0.1  # seconds by which a free joint trails its goal, at most
_STRAINING = 600.0
"""Milliamperes. A stalled motor draws more at `BLOCKED_LEAD`, and one that only reads falsely does not."""


class Following:
    """A person's hands are on the leaders, so one that meets resistance stops where it is."""

    def __init__(self, rig: RigConfig) -> None:
        arms = [arm.hardware for arm in rig.named("leader").values()]
        self._low = np.array([[*arm.low, -np.inf] for arm in arms])
        self._high = np.array([[*arm.high, np.inf] for arm in arms])
        self._limits, self._period = rig.limits, 1 / rig.rate_hz
        self._rejoin = Rejoin.of_arms(rig)
        self.start(np.zeros_like(self._low))

    def start(self, goal: np.ndarray) -> None:
        """From the goal that the leaders are holding, and slowly until they have caught up."""
        self.goal = goal.copy()
        self.resisted = np.zeros(goal.shape, bool)
        """The joints that have given way since."""
        self.arrived = False
        """Whether the last goal was the target, but for the joints that have stopped."""
        self._strained_for = np.zeros_like(goal)
        self._rejoin.begin()

    def step(self, target: np.ndarray, measured: ArmState) -> np.ndarray:
        """The next goal on the way to the target."""
        resisted = self._resisted(measured)
        self.resisted |= resisted
        self.goal = np.where(_with_their_arms(resisted), measured.position, self.goal)
        target = np.where(_with_their_arms(self.resisted), self.goal, target).clip(self._low, self._high)
        reach = self._limits.speed * self._period
        self.goal = self._rejoin.limit(self.goal, target).clip(self.goal - reach, self.goal + reach)
        self.arrived = np.array_equal(self.goal, target)
        return self.goal

    def _resisted(self, measured: ArmState) -> np.ndarray:
        error = self.goal - measured.position
        approach = np.maximum(measured.velocity * np.sign(error), 0)
        straining = np.abs(measured.effort) > _STRAINING
        straining &= np.abs(error) > BLOCKED_LEAD + _FREE_LAG * approach
        self._strained_for = np.where(straining, self._strained_for + self._period, 0.0)
        return (self._strained_for > RESISTED_AFTER) | (straining & (np.abs(error) > self._limits.lead))


def _with_their_arms(joints: np.ndarray) -> np.ndarray:
    """One joint stops its whole arm. A gripper stops alone, since fingers rest in it."""
    return joints | joints[:, :GRIPPER].any(axis=1, keepdims=True)
