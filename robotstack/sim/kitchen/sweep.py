"""A motion on a timetable, for a goal that leaves no time to wait at poses."""

from dataclasses import dataclass

import mujoco
import numpy as np
from scipy.optimize import least_squares

from robotstack.sim.kitchen.keyframes import pose_error
from robotstack.sim.kitchen.scene import HINGES, action_for

_FIRST_STEP, _STEPS_APART = 24, 3
_POSTURE_WEIGHT = 0.02  # metres a radian


@dataclass(frozen=True)
class Sweep:
    handle: tuple[float, float, float]
    """Where the handle was when the poses were found."""
    poses: tuple[tuple[float, ...], ...]
    """At steps 24, 27 and so on: 7 angles, and whether the fingers are open on the way there."""


class Sweeping:
    """Hurries to the first pose, waits there so that the start no longer matters, and then keeps time."""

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
    """The nearest angles that carry the hand along with the furniture."""
    data, turn, (low, high) = mujoco.MjData(model), np.empty(4), model.jnt_range[HINGES].T
    data.qpos[HINGES] = angles
    mujoco.mj_kinematics(model, data)
    place = data.site("end_effector").xpos + displacement
    mujoco.mju_mat2Quat(turn, data.site("end_effector").xmat)

    def costs(moved: np.ndarray) -> np.ndarray:
        return np.append(pose_error(model, data, moved, place, turn), _POSTURE_WEIGHT * (moved - angles))

    return least_squares(costs, angles.clip(low, high), bounds=(low, high), ftol=1e-3).x
