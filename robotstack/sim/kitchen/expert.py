"""Demonstrations: a few poses of the hand around the handle, joined as fast as the joints allow."""

import copy
from collections.abc import Sequence

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from robotstack.core.controller import Controller
from robotstack.core.robot import Observation, RobotSpec
from robotstack.sim.ik import InverseKinematics
from robotstack.sim.kitchen.goals import Goal, score
from robotstack.sim.kitchen.scene import ACTION_SCALE, ARM, START_POSE, STEP_SECONDS, advance, object_joints
from robotstack.sim.kitchen.scripts import Script

_JOINTS = [f"robot:panda0_joint{number}" for number in range(1, 8)]
_FACING_THE_WALL = Rotation.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])  # with the fingers side by side
_ROTATION_WEIGHT = 0.1  # metres a radian: at full stretch, the place matters more than the angle
_GRIP_ACTION = 0.1  # enough to put the fingers' target at either end of their travel
_STALLED = 0.15  # a step that gains less than this share of what a free arm would is held up by contact


class _Pursuit:
    """Steers the arm to each pose in turn along a straight line in joint space, and holds the last.

    The action depends on where the arm is and on the pose it is after, never on the time.
    """

    def __init__(self, model: mujoco.MjModel, poses: np.ndarray, script: Script) -> None:
        self._poses, self._script = poses, script
        self._stiffness = model.actuator_gainprm[:7, 0]
        damping = model.dof_damping[:7]
        # The joints are so heavily damped that inertia hardly counts: force sets speed.
        self._stride = model.actuator_forcerange[:7, 1] / damping * STEP_SECONDS
        self._response = 1 - np.exp(-self._stiffness / damping * STEP_SECONDS)
        self._index = 0
        self._steps_left = np.inf

    def action(self, data: mujoco.MjData) -> np.ndarray:
        angles = data.qpos[:7]
        steps_left = self._steps_to_go(angles)
        stalled = self._steps_left - steps_left < _STALLED
        if (steps_left < 0.5 or stalled) and self._index < len(self._poses) - 1:
            self._index += 1
            steps_left, self._steps_left = self._steps_to_go(angles), np.inf
        else:
            self._steps_left = steps_left
        # Asking for more than one stride keeps the slowest joint at its force limit for the whole step.
        move = (self._poses[self._index] - angles) * min(1.0, 1.4 / max(steps_left, 1e-9))
        lead = move / self._response + data.qfrc_bias[:7] / self._stiffness
        grip = _GRIP_ACTION if self._script[self._index].open else -_GRIP_ACTION
        return np.array([*np.clip(lead / ACTION_SCALE, -1, 1), grip, grip])

    def _steps_to_go(self, angles: np.ndarray) -> float:
        return float(np.max(np.abs(self._poses[self._index] - angles) / self._stride))


class KeyframeExpert(Controller):
    """Follows the first of its scripts that succeeds when rehearsed in a copy of the simulator."""

    def __init__(
        self,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        spec: RobotSpec,
        goal: Goal,
        scripts: Sequence[Script],
    ) -> None:
        self._model, self._data, self._spec = model, data, spec
        self._goal, self._scripts = goal, scripts
        self._kinematics = InverseKinematics(model, "end_effector", _JOINTS)

    def reset(self) -> None:
        *rehearsed, last = self._scripts
        self._pursuit = self._plan(next(filter(self._succeeds, rehearsed), last))

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return self._pursuit.action(self._data)

    def _plan(self, script: Script) -> _Pursuit:
        handle = self._data.site(self._goal.site).xpos
        poses = [START_POSE[ARM][:7]]  # not this episode's start, so that one kitchen has one plan
        for frame in script:
            turn = Rotation.from_euler("ZXY", [frame.yaw, frame.pitch, frame.roll], degrees=True)
            place = handle + np.divide(frame.offset, 1000)
            poses.append(
                self._kinematics.solve(poses[-1], place, turn * _FACING_THE_WALL, _ROTATION_WEIGHT, 25)
            )
        return _Pursuit(self._model, np.array(poses[1:]), script)

    def _succeeds(self, script: Script) -> bool:
        pursuit, data, flags = self._plan(script), copy.copy(self._data), []
        assert self._spec.success_rule
        for _ in range(self._spec.episode_steps):
            advance(self._model, data, pursuit.action(data))
            flags.append(score(object_joints(data) - self._goal.targets(), 0.0)[1])
        return self._spec.success_rule.judge(flags)
