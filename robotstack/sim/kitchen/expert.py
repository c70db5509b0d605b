"""This module plays the kitchen's scripts: poses of the hand, joined as fast as the joints allow."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mujoco
import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from robotstack.core.controller import Controller
from robotstack.core.robot import Observation
from robotstack.sim.kitchen.scene import HINGES, START_POSE, STEP_SECONDS, action_for, advance, object_joints
from robotstack.sim.kitchen.tasks import EPISODE_STEPS, SUCCESS_RULE, Goal, is_solved

_FACING_THE_WALL = Rotation.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])  # with the fingers side by side
_ROTATION_WEIGHT = 0.05  # metres a radian: at full stretch, the place matters more than the angle
_TIME_WEIGHT = 5e-4  # metres a step, for a short move

_FIRST_STEP, _STEPS_APART = 24, 3
_POSTURE_WEIGHT = 0.02  # metres a radian

_ARRIVED = 0.5  # steps from a pose
_STALLED = 0.15  # a step that gains less than this share of what a free arm would is held up by contact
_REACH_AHEAD = 1.4  # steps: more than one keeps the slowest joint at its force limit throughout


class Keyframe(NamedTuple):
    """A keyframe is a pose of the hand. With no turn it points at the back wall, fingers side by side."""

    offset: tuple[int, int, int]
    """Millimetres from where the handle starts: to the right, towards the wall, and up."""
    yaw: int = 0
    """Degrees to the left."""
    pitch: int = 0
    """Degrees upwards."""
    roll: int = 0
    """Degrees clockwise, as the robot sees it."""
    open: bool = True
    """The fingers, on the way to this pose."""


Script = Sequence[Keyframe]


def strides(model: mujoco.MjModel) -> np.ndarray:
    """Return how far each hinge can turn in a step. They are so heavily damped that force sets speed."""
    return model.actuator_forcerange[HINGES, 1] / model.dof_damping[HINGES] * STEP_SECONDS


def pose_error(
    model: mujoco.MjModel, scratch: mujoco.MjData, angles: np.ndarray, place: np.ndarray, turn: np.ndarray
) -> np.ndarray:
    """Return six numbers, in metres: how far these angles leave the hand from a place and a quaternion."""
    hand, reached, turn_error = scratch.site("end_effector"), np.empty(4), np.empty(3)
    scratch.qpos[HINGES] = angles
    mujoco.mj_kinematics(model, scratch)
    mujoco.mju_mat2Quat(reached, hand.xmat)
    mujoco.mju_subQuat(turn_error, reached, turn)
    return np.concatenate([hand.xpos - place, _ROTATION_WEIGHT * turn_error])


def solve_script(model: mujoco.MjModel, script: Script, handle: np.ndarray) -> np.ndarray:
    """Return the angles that reach the keyframes soonest: keyframes x 7.

    Plain inverse kinematics will not do: most handles are met with a joint at its limit, and the
    arm's spare freedom must go to shortening the slowest joint's move.
    """
    data, stride = mujoco.MjData(model), strides(model)

    def costs(angles: np.ndarray, previous: np.ndarray, place: np.ndarray, turn: np.ndarray) -> np.ndarray:
        steps = (angles - previous) / stride
        delay = steps * (1 + np.abs(steps) / 10)  # steeper than linear, so that the slowest joint counts most
        return np.append(pose_error(model, data, angles, place, turn), _TIME_WEIGHT * delay)

    low, high = model.jnt_range[HINGES].T
    poses = [np.clip(START_POSE[HINGES], low, high)]  # not this episode's start: one kitchen has one plan
    for frame in script:
        angles = [frame.yaw, frame.pitch, frame.roll]
        turn = Rotation.from_euler("ZXY", angles, degrees=True) * _FACING_THE_WALL
        target = (poses[-1], handle + np.divide(frame.offset, 1000), turn.as_quat(scalar_first=True))
        poses.append(least_squares(costs, poses[-1], bounds=(low, high), args=target, ftol=1e-3).x)
    return np.array(poses[1:])


@dataclass(frozen=True)
class Sweep:
    """A sweep is a motion on a timetable, for a goal that leaves no time to wait at poses."""

    handle: tuple[float, float, float]
    """Where the handle was when the poses were found."""
    poses: tuple[tuple[float, ...], ...]
    """At steps 24, 27 and so on: 7 angles, and whether the fingers are open on the way there."""


class _Sweeping:
    """This follower hurries to the first pose, waits until the start no longer matters, then keeps time."""

    def __init__(self, model: mujoco.MjModel, sweep: Sweep, handle: np.ndarray) -> None:
        self._model, self._step = model, 0
        poses = np.array(sweep.poses)
        self._angles = np.array([_moved(model, pose, handle - sweep.handle) for pose in poses[:, HINGES]])
        self._open = poses[:, -1]

    def action(self, data: mujoco.MjData) -> np.ndarray:
        self._step += 1
        numbers = np.arange(len(self._angles))
        along = np.clip((self._step - _FIRST_STEP) / _STEPS_APART, 0, numbers[-1])
        target = np.array([np.interp(along, numbers, joint) for joint in self._angles.T])
        return action_for(self._model, data, target - data.qpos[HINGES], self._open[int(np.ceil(along))])


def _moved(model: mujoco.MjModel, angles: np.ndarray, displacement: np.ndarray) -> np.ndarray:
    """Return the nearest angles that carry the hand along with the furniture."""
    data, turn, (low, high) = mujoco.MjData(model), np.empty(4), model.jnt_range[HINGES].T
    data.qpos[HINGES] = angles
    mujoco.mj_kinematics(model, data)
    place = data.site("end_effector").xpos + displacement
    mujoco.mju_mat2Quat(turn, data.site("end_effector").xmat)

    def costs(moved: np.ndarray) -> np.ndarray:
        return np.append(pose_error(model, data, moved, place, turn), _POSTURE_WEIGHT * (moved - angles))

    return least_squares(costs, angles.clip(low, high), bounds=(low, high), ftol=1e-3).x


class _Pursuit:
    """This follower steers to each pose in turn along a straight line in joint space, and holds the last.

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
    """This expert follows the first of its scripts that succeeds when rehearsed in a copy of the scene."""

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

    def _plan(self, script: Script | Sweep) -> _Pursuit | _Sweeping:
        handle = self._data.site(self._goal.site).xpos
        if isinstance(script, Sweep):
            return _Sweeping(self._model, script, handle)
        return _Pursuit(self._model, script, handle)

    def _succeeds(self, script: Script | Sweep) -> bool:
        pursuit, data, flags = self._plan(script), copy.copy(self._data), []
        for _ in range(EPISODE_STEPS):
            advance(self._model, data, pursuit.action(data))
            flags.append(is_solved(object_joints(data) - self._goal.targets()))
            if SUCCESS_RULE.judge(flags):
                return True
        return False
