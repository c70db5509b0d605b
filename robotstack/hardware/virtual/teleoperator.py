"""The person at the leaders. It knows what is wanted only from which of their joints have torque."""

from collections.abc import Callable

import numpy as np

from robotstack.hardware.virtual.arm import GRIPPER
from robotstack.hardware.virtual.leader import HandMotion, Leader

_REACTION, _SQUEEZE, _STEP = 0.2, 0.3, 0.02  # seconds


class ScriptedTeleoperator:
    """It squeezes grippers that alone are released, and demonstrates the task once the arms are too."""

    def __init__(self, leaders: list[Leader], plan: Callable[[], np.ndarray]) -> None:
        self._leaders, self._plan = leaders, plan
        self._squeezed = False

    def react(self, now: float) -> None:
        if not self._leaders or any(leader.drivers[GRIPPER] for leader in self._leaders):
            self._squeezed = False
            for leader in self._leaders:  # it lets go of arms that hold by themselves
                if leader.hand_motion and not leader.hand_motion.overpowers:
                    leader.hand_motion = None
            return
        held = [driver is not None for leader in self._leaders for driver in leader.drivers[:GRIPPER]]
        if all(held) and not self._squeezed:
            self._squeezed = True
            for leader in self._leaders:
                closed = np.array([*[np.nan] * GRIPPER, leader.arm.gripper.closed])
                if not (leader.hand_motion and leader.hand_motion.overpowers):
                    leader.reach(closed, now + _REACTION, _SQUEEZE)
        elif not any(held) and self._squeezed:
            self._squeezed = False
            self._demonstrate(now)

    def _demonstrate(self, now: float) -> None:
        actions = self._plan().reshape(-1, 2, 7)
        travel = self._leaders[0].arm.gripper
        actions[..., GRIPPER] = np.interp(actions[..., GRIPPER], (0, 1), (travel.closed, travel.open))
        times = now + _STEP * np.arange(len(actions))
        for leader in self._leaders:
            leader.hand_motion = HandMotion(times, actions[:, ("left", "right").index(leader.arm.side)])
