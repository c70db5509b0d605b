"""This module plans demonstrations: gripper waypoints, solved by IK and joined by lines in joint space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import mujoco
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.controller import Controller
from robotstack.core.robot import Observation
from robotstack.sim.ik import InverseKinematics

OPEN, CLOSED = 1.0, 0.0
STEEP = 70.0
"""The pitch for work near the table, in degrees."""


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


Script = Mapping[str, Sequence[Waypoint]]
"""Waypoints for the `left` and the `right` arm, in order of their steps."""


class Arm:
    """This class solves the kinematics of the `left` or the `right` arm."""

    def __init__(self, model: mujoco.MjModel, side: str) -> None:
        joints = [f"vx300s_{side}/{joint}" for joint in ARM_JOINTS[:6]]
        self.kinematics = InverseKinematics(model, f"cali_{side}_site1", joints)
        self._heading = 180 if side == "right" else 0

    def reach(self, point: Waypoint, twist: float = 0.0) -> np.ndarray:
        """Return its six joints and gripper there. `twist` is about how far the wrist turns, in degrees."""
        angles = [self._heading + point.yaw, point.pitch, point.roll]
        rotation = Rotation.from_euler("ZYX", angles, degrees=True)
        # Starting with the forearm unrolled and the wrist bent the way that it will end keeps the
        # solver from reaching the same pose with the forearm turned over.
        guess = np.array([0, -0.3, 0.6, 0, np.radians(point.pitch) - 0.4, np.radians(point.roll + twist)])
        return np.append(self.kinematics.solve(guess, np.asarray(point.position), rotation), point.grip)


def plan_actions(model: mujoco.MjModel, start: np.ndarray, script: Script, steps: int) -> np.ndarray:
    """Return actions (steps x 14) that lead from the pose `start` through the waypoints, and stay there."""
    columns = []
    for side, pose in zip(("left", "right"), start.reshape(2, 7), strict=True):
        poses = np.array([pose, *map(Arm(model, side).reach, script[side])])
        numbers = np.arange(len(poses))
        progress = np.interp(np.arange(steps), [0, *(point.step for point in script[side])], numbers)
        columns += [np.interp(progress, numbers, joint) for joint in poses.T]
    return np.column_stack(columns)


class ScriptedExpert(Controller):
    """This expert plans once, from where the objects start, and plays the plan blind."""

    def __init__(self, model: mujoco.MjModel, script: Callable[[], Script], steps: int) -> None:
        self._model = model
        self._script = script
        self._steps = steps

    def act(self, observation: Observation, step: int) -> np.ndarray:
        if step == 0:
            self._actions = plan_actions(self._model, observation.qpos, self._script(), self._steps)
        return self._actions[min(step, self._steps - 1)]
