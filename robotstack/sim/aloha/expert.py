"""This module plans demonstrations: gripper waypoints, solved by IK and joined by lines in joint space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import mujoco
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.loop import Controller
from robotstack.core.robot import Observation

OPEN, CLOSED = 1.0, 0.0
STEEP = 70.0
"""The pitch for work near the table, in degrees."""

_DAMPING, _TOLERANCE, _ITERATIONS = 1e-4, 1e-5, 100
_MAX_STEP = 0.3  # radians in one iteration, which keeps the solution on the branch that it starts from
_WEIGHTS = np.repeat([1.0, 0.3], 3)  # of the errors in position and in rotation: metres a radian


@dataclass(frozen=True)
class Waypoint:
    step: int
    position: ArrayLike
    """Of the point between the finger tips, in the world."""
    grip: float
    pitch: float = 0.0
    """Degrees below the horizontal, from pointing at the other arm.

    Near the table, 50 to 60 leaves the wrist straight. The forearm then spins, and the gripper swerves.
    """
    roll: float = 0.0
    """Degrees about the gripper's own axis."""
    yaw: float = 0.0
    """Degrees about the vertical."""
    careful: bool = False
    """Whether a person would watch the fingers here, since a few millimetres matter."""


Script = Mapping[str, Sequence[Waypoint]]
"""Waypoints for the `left` and the `right` arm, in order of their steps."""


class Arm:
    """This class solves the kinematics of the `left` or the `right` arm, on a copy of the scene's state."""

    def __init__(self, model: mujoco.MjModel, side: str) -> None:
        self._model, self._data = model, mujoco.MjData(model)
        self._tips = self._data.site(f"cali_{side}_site1")
        ids = [model.joint(f"vx300s_{side}/{joint}").id for joint in ARM_JOINTS[:6]]
        self._positions, self._dofs = model.jnt_qposadr[ids], model.jnt_dofadr[ids]
        self._limits = np.where(model.jnt_limited[ids, None], model.jnt_range[ids], [-np.inf, np.inf]).T
        self._heading = 180 if side == "right" else 0

    def reach(self, point: Waypoint, twist: float = 0.0) -> np.ndarray:
        """Return its six joints and gripper there. `twist` is about how far the wrist turns, in degrees."""
        angles = [self._heading + point.yaw, point.pitch, point.roll]
        rotation = Rotation.from_euler("ZYX", angles, degrees=True)
        # Starting with the forearm unrolled and the wrist bent the way that it will end keeps the
        # solver from reaching the same pose with the forearm turned over.
        guess = np.array([0, -0.3, 0.6, 0, np.radians(point.pitch) - 0.4, np.radians(point.roll + twist)])
        return self.solve(np.append(guess, point.grip), np.asarray(point.position), rotation)

    def tips(self, pose: np.ndarray) -> tuple[np.ndarray, Rotation]:
        """Return where this pose puts the point between the finger tips, in the world."""
        self._data.qpos[self._positions] = pose[:6]
        mujoco.mj_kinematics(self._model, self._data)
        return self._tips.xpos.copy(), Rotation.from_matrix(self._tips.xmat.reshape(3, 3))

    def solve(self, start: np.ndarray, position: np.ndarray, rotation: Rotation) -> np.ndarray:
        """Return the pose near `start`, with its grip, that comes closest, by damped least squares."""
        angles = start[:6]
        for _ in range(_ITERATIONS):
            reached, turned = self.tips(angles)
            error = _WEIGHTS * np.concatenate([position - reached, (rotation * turned.inv()).as_rotvec()])
            slope = _WEIGHTS[:, None] * self._jacobian()
            change = slope.T @ np.linalg.solve(slope @ slope.T + _DAMPING * np.eye(6), error)
            largest = np.abs(change).max()
            if largest < _TOLERANCE:
                break
            angles = np.clip(angles + change * min(1.0, _MAX_STEP / largest), *self._limits)
        return np.append(angles, start[6])

    def _jacobian(self) -> np.ndarray:
        """Return how the tips move and turn with each joint, at the pose that `tips` was last given."""
        jacobian = np.empty((6, self._model.nv))
        mujoco.mj_comPos(self._model, self._data)
        mujoco.mj_jacSite(self._model, self._data, jacobian[:3], jacobian[3:], self._tips.id)
        return jacobian[:, self._dofs]


class ScriptedExpert(Controller):
    """This expert plans once, from where the objects start, and plays the plan blind."""

    def __init__(self, model: mujoco.MjModel, script: Callable[[], Script], steps: int) -> None:
        self._model = model
        self._script = script
        self._steps = steps

    def act(self, observation: Observation, step: int) -> np.ndarray:
        if step == 0:
            self._actions = self._plan(self._script(), observation.qpos)
        return self._actions[min(step, self._steps - 1)]

    def _plan(self, script: Script, start: np.ndarray) -> np.ndarray:
        """Return the episode's actions, as steps x 14."""
        return self._join(script, start, np.arange(self._steps))

    def _join(self, script: Script, start: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the actions at these steps, on straight lines from the start through the waypoints."""
        columns = []
        for side, pose in zip(("left", "right"), start.reshape(2, 7), strict=True):
            poses = np.array([pose, *map(Arm(self._model, side).reach, script[side])])
            numbers, due = np.arange(len(poses)), [0, *(point.step for point in script[side])]
            progress = np.interp(steps, due, numbers)
            columns += [np.interp(progress, numbers, joint) for joint in poses.T]
        return np.column_stack(columns)
