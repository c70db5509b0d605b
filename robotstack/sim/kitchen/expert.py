"""Demonstrations: a few poses of the hand around the handle, joined as fast as the joints allow."""

import copy
from collections.abc import Sequence

import mujoco
import numpy as np

from robotstack.core.controller import Controller
from robotstack.core.robot import Observation
from robotstack.sim.kitchen.goals import Goal, is_solved
from robotstack.sim.kitchen.keyframes import Script, solve_script, strides
from robotstack.sim.kitchen.scene import HINGES, action_for, advance, object_joints
from robotstack.sim.kitchen.sweep import Sweep, Sweeping
from robotstack.sim.kitchen.tasks import EPISODE_STEPS, SUCCESS_RULE

_ARRIVED = 0.5  # steps from a pose
_STALLED = 0.15  # a step that gains less than this share of what a free arm would is held up by contact
_REACH_AHEAD = 1.4  # steps: more than one keeps the slowest joint at its force limit throughout


class _Pursuit:
    """Steers the arm to each pose in turn along a straight line in joint space, and holds the last.

    The action depends on where the arm is and on the pose it is after, never on the time.
    """

    def __init__(self, model: mujoco.MjModel, script: Script, handle: np.ndarray) -> None:
        self._script, self._poses = script, solve_script(model, script, handle)
        self._model, self._strides = model, strides(model)
        self._index = 0
        self._steps_left = np.inf

    def action(self, data: mujoco.MjData) -> np.ndarray:
        angles = data.qpos[HINGES]
        steps_left = self._steps_to_go(angles)
        stalled = self._steps_left - steps_left < _STALLED
        if (steps_left < _ARRIVED or stalled) and self._index < len(self._poses) - 1:
            self._index += 1
            steps_left, self._steps_left = self._steps_to_go(angles), np.inf
        else:
            self._steps_left = steps_left
        move = (self._poses[self._index] - angles) * _REACH_AHEAD / max(steps_left, _REACH_AHEAD)
        return action_for(self._model, data, move, self._script[self._index].open)

    def _steps_to_go(self, angles: np.ndarray) -> float:
        return float(np.max(np.abs(self._poses[self._index] - angles) / self._strides))


class KeyframeExpert(Controller):
    """Follows the first of its scripts that succeeds when rehearsed in a copy of the simulator."""

    def __init__(
        self, model: mujoco.MjModel, data: mujoco.MjData, goal: Goal, scripts: Sequence[Script | Sweep]
    ) -> None:
        self._model, self._data = model, data
        self._goal, self._scripts = goal, scripts

    def reset(self) -> None:
        *rehearsed, last = self._scripts
        self._pursuit = self._plan(next(filter(self._succeeds, rehearsed), last))

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return self._pursuit.action(self._data)

    def _plan(self, script: Script | Sweep) -> _Pursuit | Sweeping:
        handle = self._data.site(self._goal.site).xpos
        if isinstance(script, Sweep):
            return Sweeping(self._model, script, handle)
        return _Pursuit(self._model, script, handle)

    def _succeeds(self, script: Script | Sweep) -> bool:
        pursuit, data, flags = self._plan(script), copy.copy(self._data), []
        for _ in range(EPISODE_STEPS):
            advance(self._model, data, pursuit.action(data))
            flags.append(is_solved(object_joints(data) - self._goal.targets()))
            if SUCCESS_RULE.judge(flags):
                return True
        return False
