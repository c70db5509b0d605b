"""Takes over from a policy on Meta-World, whose experts have no memory and so can begin anywhere."""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from robotstack.core.robot import Observation
from robotstack.sim.operator import SimulatedOperator

if TYPE_CHECKING:
    from robotstack.sim.metaworld.robot import MetaWorldRobot

_REACTION = 0.1  # seconds for which the policy must be astray
_CORRECTION = 0.25  # seconds for which the operator then acts
_TOLERANCE = 0.5  # of the length of the expert's move
_SMALL_MOVE = 0.15  # of the largest move; a difference within this is never a fault
_GRIP_TOLERANCE = 0.5  # on a scale from -1 (open) to 1 (closed)
_STUCK_FOR, _STUCK_WITHIN = 0.5, 0.025  # seconds of the expert's, and metres that the hand moves in them
_BACK_OFF = np.array([0.0, 0.0, 1.0, -1.0])  # up, and open
_BACK_OFF_FOR = 0.15  # seconds


class MetaWorldOperator(SimulatedOperator):
    """Steps in when the policy keeps doing something else than the expert would, or has run out of time."""

    def __init__(self, robot: "MetaWorldRobot") -> None:
        super().__init__(robot.spec.rate_hz)
        self._robot, self._expert = robot, robot.expert()
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._flags: list[bool] = []  # of success, for each step so far
        self._expected: np.ndarray | None = None  # what the expert would have done at the last step
        self._steps_astray = self._steps_corrected = self._steps_backing_off = 0
        self._path: deque[np.ndarray] = deque(maxlen=self._steps(_STUCK_FOR))  # of the hand, under the expert

    def watch(self, observation: Observation, step: int) -> None:
        self._expected = self._expert.act(observation, step)

    def take_control(self, action: np.ndarray | None) -> None:
        self._expected, self._steps_astray, self._steps_corrected = None, 0, 0

    def _look(self, step: int) -> None:
        if self._robot.last_step:
            self._flags.append(bool(self._robot.last_step.success))

    def _solved(self) -> bool:
        """A goal that has been met for as long as the protocol asks need not be met again."""
        rule = self._robot.spec.success_rule
        return any(self._flags[-1:]) or bool(rule and rule.judge(self._flags))

    def _gone_wrong(self, step: int) -> bool:
        taken = self._robot.last_step
        if taken is None or self._expected is None or self._solved():
            self._steps_astray = 0
            return False
        self._steps_astray = self._steps_astray + 1 if _differs(taken.action, self._expected) else 0
        return self._steps_astray >= self._steps(_REACTION) or self._overdue(step)

    def _recovered(self, step: int) -> bool:
        if self._steps_backing_off or (self._overdue(step) and not self._solved()):
            return False
        return self._steps_corrected + 1 >= self._steps(_CORRECTION)  # this step is still the operator's

    def _correct(self, observation: Observation, step: int) -> np.ndarray | None:
        self._steps_corrected += 1
        self._path.append(self._robot.hand_position())
        if len(self._path) == self._path.maxlen and np.ptp(self._path, axis=0).max() < _STUCK_WITHIN:
            # The scripts never let go, so they would go on pressing a shut gripper on the object.
            self._steps_backing_off = 0 if self._solved() else self._steps(_BACK_OFF_FOR)
            self._path.clear()
        if self._steps_backing_off:
            self._steps_backing_off -= 1
            return _BACK_OFF.copy()
        return self._expert.act(observation, step)

    def _overdue(self, step: int) -> bool:
        return step >= self._robot.spec.episode_steps


def _differs(taken: np.ndarray, expected: np.ndarray) -> bool:
    allowed = max(_TOLERANCE * float(np.linalg.norm(expected[:3])), _SMALL_MOVE)
    return bool(
        np.linalg.norm(taken[:3] - expected[:3]) > allowed or abs(taken[3] - expected[3]) > _GRIP_TOLERANCE
    )
