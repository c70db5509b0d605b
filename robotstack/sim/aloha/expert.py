"""Scripted demonstrations: gripper waypoints, solved by IK and joined by straight lines in joint space."""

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
    """The kinematics of the `left` or the `right` arm."""

    def __init__(self, model: mujoco.MjModel, side: str) -> None:
        joints = [f"vx300s_{side}/{joint}" for joint in ARM_JOINTS[:6]]
        self.kinematics = InverseKinematics(model, f"cali_{side}_site1", joints)
        self._heading = 180 if side == "right" else 0

    def reach(self, point: Waypoint, twist: float = 0.0) -> np.ndarray:
        """Its six joints and its gripper there. `twist` is about how far the wrist turns, in degrees."""
        rotation = Rotation.from_euler(
            "ZYX", [self._heading + point.yaw, point.pitch, point.roll], degrees=True
        )
        # Starting with the forearm unrolled and the wrist bent the way that it will end keeps the
        # solver from reaching the same pose with the forearm turned over.
        guess = np.array([0, -0.3, 0.6, 0, np.radians(point.pitch) - 0.4, np.radians(point.roll + twist)])
        return np.append(self.kinematics.solve(guess, np.asarray(point.position), rotation), point.grip)


def plan_actions(model: mujoco.MjModel, start: np.ndarray, script: Script, steps: int) -> np.ndarray:
    """Actions (steps x 14) that lead from the pose `start` through the waypoints, and stay at the last."""
    arms = zip(("left", "right"), start.reshape(2, 7), strict=True)
    return np.hstack([_plan_arm(model, side, pose, script[side], steps) for side, pose in arms])


def _plan_arm(
    model: mujoco.MjModel, side: str, start: np.ndarray, waypoints: Sequence[Waypoint], steps: int
) -> np.ndarray:
    poses = [start, *map(Arm(model, side).reach, waypoints)]
    progress = np.interp(np.arange(steps), [0, *(point.step for point in waypoints)], np.arange(len(poses)))
    return np.column_stack(
        [np.interp(progress, np.arange(len(poses)), joint) for joint in np.transpose(poses)]
    )


class ScriptedExpert(Controller):
    """Plans once, from where the objects start, and plays the plan blind."""

    def __init__(self, model: mujoco.MjModel, script: Callable[[], Script], steps: int) -> None:
        self._model = model
        self._script = script
        self._steps = steps

    def act(self, observation: Observation, step: int) -> np.ndarray:
        if step == 0:
            self._actions = plan_actions(self._model, observation.qpos, self._script(), self._steps)
        return self._actions[min(step, self._steps - 1)]
