"""Poses of the hand around a handle, and the joint angles that reach them soonest."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from robotstack.sim.kitchen.scene import HINGES, START_POSE, STEP_SECONDS

_FACING_THE_WALL = Rotation.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])  # with the fingers side by side
_ROTATION_WEIGHT = 0.05  # metres a radian: at full stretch, the place matters more than the angle
_TIME_WEIGHT = 5e-4  # metres a step, for a short move


class Keyframe(NamedTuple):
    """A pose of the hand. With no turn it points at the back wall, its fingers side by side."""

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
    """How far each hinge can turn in a step. They are so heavily damped that force sets speed."""
    return model.actuator_forcerange[HINGES, 1] / model.dof_damping[HINGES] * STEP_SECONDS


def pose_error(
    model: mujoco.MjModel, scratch: mujoco.MjData, angles: np.ndarray, place: np.ndarray, turn: np.ndarray
) -> np.ndarray:
    """Six numbers, in metres: how far these angles leave the hand from a place and a quaternion."""
    hand, reached, turn_error = scratch.site("end_effector"), np.empty(4), np.empty(3)
    scratch.qpos[HINGES] = angles
    mujoco.mj_kinematics(model, scratch)
    mujoco.mju_mat2Quat(reached, hand.xmat)
    mujoco.mju_subQuat(turn_error, reached, turn)
    return np.concatenate([hand.xpos - place, _ROTATION_WEIGHT * turn_error])


def solve_script(model: mujoco.MjModel, script: Script, handle: np.ndarray) -> np.ndarray:
    """Keyframes x 7 angles.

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
        turn = (
            Rotation.from_euler("ZXY", [frame.yaw, frame.pitch, frame.roll], degrees=True) * _FACING_THE_WALL
        )
        target = (poses[-1], handle + np.divide(frame.offset, 1000), turn.as_quat(scalar_first=True))
        poses.append(least_squares(costs, poses[-1], bounds=(low, high), args=target, ftol=1e-3).x)
    return np.array(poses[1:])
