"""The person at the leaders. It knows what is wanted only from which of their joints have torque."""

import math
from collections.abc import Callable

import numpy as np

from robotstack.hardware.virtual.arm import GRIPPER
from robotstack.hardware.virtual.corrections import Corrections
from robotstack.hardware.virtual.leader import HandMotion, Leader

_REACTION, _SQUEEZE, _STEP = 0.2, 0.3, 0.02  # seconds


class ScriptedTeleoperator:
    """It squeezes grippers that alone are released, and demonstrates the task once the arms are too.

    While it stands by for a policy, it makes its `corrections` instead, or keeps still if it has none.
    """

    def __init__(self, leaders: list[Leader], plan: Callable[[], np.ndarray]) -> None:
        self._leaders, self._plan = leaders, plan
        self._squeezed = False
        self.standing_by = False
        self.corrections: Corrections | None = None

    def tick(self, now: float) -> None:
        """Call once for each of the followers' goals."""
        if self.corrections and (action := self.corrections.step(now)) is not None:
            self._reach(action, now, _STEP)

    def react(self, now: float) -> None:
        if not self._leaders or any(leader.drivers[GRIPPER] for leader in self._leaders):
            self._squeezed = False
            for leader in self._leaders:  # it lets go of arms that hold by themselves
                if all(leader.drivers[:GRIPPER]):
                    leader.in_hand_from = math.inf
                if leader.hand_motion and not leader.hand_motion.overpowers:
                    leader.hand_motion = None
            return
        held = [driver is not None for leader in self._leaders for driver in leader.drivers[:GRIPPER]]
        if all(held) and not self._squeezed:
            self._squeezed = True
            for leader in self._leaders:
                leader.in_hand_from, leader.in_hand_until = now + _REACTION, math.inf
                closed = np.array([*[np.nan] * GRIPPER, leader.arm.gripper.closed])
                if not (leader.hand_motion and leader.hand_motion.overpowers):
                    leader.reach(closed, now + _REACTION, _SQUEEZE)
        elif not any(held) and self._squeezed:
            self._squeezed = False
            if not self.standing_by:
                self._demonstrate(now)
            elif self.corrections:  # first it opens its hands as far as the followers' grippers are
                action = self.corrections.begin_driving(now + _REACTION + _SQUEEZE)
                self._reach(action, now + _REACTION, _SQUEEZE)

    def _demonstrate(self, now: float) -> None:
        actions = self._plan()
        times = now + _STEP * np.arange(len(actions))
        for leader in self._leaders:
            leader.hand_motion = HandMotion(times, _poses(leader, actions))

    def _reach(self, action: np.ndarray, start: float, seconds: float) -> None:
        for leader in self._leaders:
            leader.reach(_poses(leader, action)[0], start, seconds)


def _poses(leader: Leader, actions: np.ndarray) -> np.ndarray:
    """This leader's angles for each action."""
    poses, travel = (
        actions.reshape(-1, 2, 7)[:, ("left", "right").index(leader.arm.side)].copy(),
        leader.arm.gripper,
    )
    poses[:, GRIPPER] = np.interp(poses[:, GRIPPER], (0, 1), (travel.closed, travel.open))
    return poses
