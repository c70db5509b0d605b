"""This module moves a gripper towards a goal that may leap about, a little at each step."""

from collections.abc import Callable

import mujoco
import numpy as np
from scipy.optimize import lsq_linear
from scipy.spatial.transform import Rotation

from robotstack.sim.aloha.expert import Arm, Waypoint

_LAG = 0.12  # seconds over which the jerks of a hand, and the gaps between a browser's messages, are smoothed
_SPEED, _TURN_SPEED = 0.3, 1.5  # of the finger tips: m/s and rad/s
JOINT_SPEED = 1.5  # rad/s, half of a rig's limit
_JOINT_ACCELERATION = 15.0  # rad/s^2, when gaining speed
_GRIP_SPEED = 2.0  # of the gripper's travel, in a second
_LOWEST = 0.004  # metres above the table, which the finger tips are not pressed into
# What a radian costs, in metres of error at the finger tips: of their own turn, of a joint's step or lag, and
# of the forearm's roll. Without the last, the forearm spins wherever the wrist passes through straight.
_TURN, _JOINT, _ROLL = 0.1, 0.02, 0.008
_FOREARM = 3
_STUCK, _BETTER = 2 * _ROLL, 0.8 * _ROLL  # errors at which a plan is doubted, and by which another must win
_DOUBT_EVERY = 8  # steps
_AT_REST = 1e-5  # radians or metres


class SteeredArm(Arm):
    """A plan follows the goal, and is made afresh if it gets stuck. The joints follow the plan.

    They keep the finger tips on course, and within speed limits, even while the wrist turns over. Each step
    lowers an error, so the arm comes to rest even where its goal is out of reach.
    """

    def __init__(self, model: mujoco.MjModel, side: str, pose: np.ndarray, rate_hz: float) -> None:
        """`pose` is the six joints and the gripper that it starts from."""
        super().__init__(model, side)
        self.pose, self._plan, self._period = pose.copy(), pose[:6].copy(), 1 / rate_hz
        self._position, self._rotation = self.tips(pose)
        self._change, self._steps, self._rested = np.zeros(6), 0, 0

    def step(self, position: np.ndarray, rotation: Rotation, grip: float) -> np.ndarray:
        """Return the next pose on the way to this goal for the finger tips."""
        move = self._eased(np.append(position[:2], max(position[2], _LOWEST)) - self._position, _SPEED)
        turn = self._eased((rotation * self._rotation.inv()).as_rotvec(), _TURN_SPEED)
        self._rested = self._rested + 1 if np.abs([*move, *turn, *self._change]).max() < _AT_REST else 0
        if self._rested <= _DOUBT_EVERY:
            self._position, self._rotation = (
                self._position + move,
                Rotation.from_rotvec(turn) * self._rotation,
            )
            self._improve_plan()
            self._change = self._follow_plan(self.pose[:6])
            self.pose = self.pose + np.append(self._change, 0)
        reach = _GRIP_SPEED * self._period
        self.pose = np.append(self.pose[:6], np.clip(grip, self.pose[6] - reach, self.pose[6] + reach))
        return self.pose

    def _eased(self, gap: np.ndarray, speed: float) -> np.ndarray:
        return gap * min(self._period / _LAG, speed * self._period / max(float(np.linalg.norm(gap)), 1e-9), 1)

    def _improve_plan(self) -> None:
        error, weights = self._error(self._plan), np.repeat([1.0, _TURN], 3)[:, None]
        slope = np.vstack([weights * self._jacobian(), _ROLL * np.eye(6)[_FOREARM], _JOINT * np.eye(6)])
        change = self._least_squares(self._plan, slope, np.append(error, np.zeros(6)))
        self._plan = self._plan + _downhill(self._error, self._plan, change)
        self._steps += 1
        if self._steps % _DOUBT_EVERY == 0 and np.linalg.norm(error) > _STUCK:
            turned = Rotation.from_euler("z", -self._heading, degrees=True) * self._rotation
            yaw, pitch, roll = turned.as_euler("ZYX", degrees=True, suppress_warnings=True)
            fresh = self.reach(Waypoint(0, self._position, 0, pitch, roll, yaw))[:6]
            if np.linalg.norm(self._error(fresh)) < np.linalg.norm(self._error(self._plan)) - _BETTER:
                self._plan = fresh

    def _error(self, angles: np.ndarray) -> np.ndarray:
        reached, turned = self.tips(angles)
        turn = (self._rotation * turned.inv()).as_rotvec()
        return np.concatenate([self._position - reached, _TURN * turn, [-_ROLL * angles[_FOREARM]]])

    def _follow_plan(self, angles: np.ndarray) -> np.ndarray:
        planned = self.tips(self._plan)[0]

        def lag(angles: np.ndarray) -> np.ndarray:
            return np.append(planned - self.tips(angles)[0], _JOINT * (self._plan - angles))

        error = lag(angles)
        change = self._least_squares(angles, np.vstack([self._jacobian()[:3], _JOINT * np.eye(6)]), error)
        allowed = np.maximum(self._change * np.sign(change), 0) + _JOINT_ACCELERATION * self._period**2
        change /= max((np.abs(change) / allowed.clip(max=JOINT_SPEED * self._period)).max(), 1)
        return _downhill(lag, angles, change)

    def _least_squares(self, angles: np.ndarray, slope: np.ndarray, error: np.ndarray) -> np.ndarray:
        """A joint at its limit leaves the work to the others."""
        return lsq_linear(slope, error, tuple(self._limits - angles), "bvls").x


def _downhill(
    error: Callable[[np.ndarray], np.ndarray], angles: np.ndarray, change: np.ndarray
) -> np.ndarray:
    """Return as much of the change as lowers the error."""
    before = np.linalg.norm(error(angles))
    lower = (
        share for share in (1, 0.5, 0.2, 0.05) if np.linalg.norm(error(angles + share * change)) < before
    )
    return next(lower, 0) * change
