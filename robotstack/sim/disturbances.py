"""This module holds the shifts that spoil an ALOHA's episode: its object is snatched, or an arm is pushed.

Each strikes once, when the robot has come far enough, so it suits a policy of any pace.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from robotstack.core.aloha import FINGER_TIPS
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import FrameEffect, Shift

if TYPE_CHECKING:
    from mujoco import MjSpec

    from robotstack.sim.aloha.robot import AlohaRobot
    from robotstack.sim.robot import SimRobot

FIXED_ARMATURE = 1e6
"""The inertia of the free joint of an object that nothing can move."""
_ARRIVED = 0.02, 0.05  # metres from the point between the finger tips to the object's middle
_CARRIED = 0.05, 0.11  # metres by which the object has risen
_MOVED_BY, _PLACES = 0.08, 30  # the least metres, and how many starts are tried for one so far away
_SLIP = 0.07  # metres, which takes an object clear of the fingers
_PUSH, _PUSH_LASTS = (0.1, 0.2), (1.0, 2.5)  # radians of the waist, and seconds
_PUSH_RISES = 0.3  # seconds
_SIDES = "left", "right"


class Disturbance(Shift):
    disturbs = True
    carried_share = 0.5
    """The share of episodes in which it waits until the object is carried, and not for a gripper alone."""

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        """The scene stays as it is."""

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        import mujoco

        model, data, joints = robot.model, robot.data, cast("AlohaRobot", robot).object_joints().values()
        objects = [joint for joint in joints if model.joint(joint.id).armature[0] < FIXED_ARMATURE]
        lowest = np.full(len(objects), np.inf)
        carried = random.random() < self.carried_share
        # Each object has its own, so that of two which are picked up together either may be struck.
        reaches = random.uniform(*(_CARRIED if carried else _ARRIVED), len(objects))
        strike = self._prepare(cast("AlohaRobot", robot), random)
        going_on: list[Callable[[], None]] = []

        def disturb() -> bool:
            if not objects:
                return False
            if not going_on:
                mujoco.mj_kinematics(model, data)
                hands = [data.body(f"vx300s_{side}/gripper_link") for side in _SIDES]
                tips = np.array([hand.xpos + FINGER_TIPS * hand.xmat[::3] for hand in hands])
                places = np.array([each.qpos[:3] for each in objects])
                np.minimum(lowest, places[:, 2], out=lowest)
                distances = np.linalg.norm(places[:, None] - tips, axis=2)
                due = places[:, 2] - lowest > reaches if carried else distances.min(1) < reaches
                if not due.any():
                    return False
                chosen = int(due.argmax())
                side = _SIDES[distances[chosen].argmin()]
                going_on.append(strike(objects[chosen], side, lowest[chosen]) or (lambda: None))
            going_on[0]()
            return True

        return FrameEffect(disturb=disturb)

    @abstractmethod
    def _prepare(self, robot: "AlohaRobot", random: np.random.Generator) -> "Strike":
        """Return what strikes in this episode."""


Strike = Callable[[Any, str, float], Callable[[], None] | None]
"""It takes an object's joint, the nearest arm's side and the object's height at rest, and returns what to do
before each step."""


class MoveObject(Disturbance):
    """The object is snatched, and put down where another episode would have begun with it."""

    kind = "moved object"

    def _prepare(self, robot: "AlohaRobot", random: np.random.Generator) -> Strike:
        starts, began = robot.other_starts(random, _PLACES), robot.data.qpos.copy()

        def strike(joint: Any, side: str, resting: float) -> None:
            at = robot.model.jnt_qposadr[joint.id]
            taken = np.array([began[at : at + 2], *(pose[:2] for pose in robot.object_poses().values())])
            room = np.linalg.norm(starts[:, None, at : at + 2] - taken, axis=2).min(1)
            joint.qpos, joint.qvel = starts[room.clip(max=_MOVED_BY).argmax(), at : at + 7], 0

        return strike


class DropObject(Disturbance):
    """The object slips out of the fingers while it is carried, and lies wherever it falls."""

    kind = "dropped object"
    carried_share = 1.0

    def _prepare(self, robot: "AlohaRobot", random: np.random.Generator) -> Strike:
        def strike(joint: Any, side: str, resting: float) -> None:
            joint.qpos[2] = max(joint.qpos[2] - _SLIP, 0.025, resting)
            joint.qvel = 0

        return strike


class RemoveObject(Disturbance):
    """The object is taken away for good, so that no retry can succeed."""

    kind = "removed object"

    def _prepare(self, robot: "AlohaRobot", random: np.random.Generator) -> Strike:
        def strike(joint: Any, side: str, resting: float) -> Callable[[], None]:
            def keep_away() -> None:
                joint.qpos[:3], joint.qvel = (0.0, 0.6, -0.5), 0  # under the table

            return keep_away

        return strike


class PushArm(Disturbance):
    """The arm that reaches for the object is pushed aside for a second or two, and springs back."""

    kind = "pushed arm"
    carried_share = 0.0

    def _prepare(self, robot: "AlohaRobot", random: np.random.Generator) -> Strike:
        angle, seconds = random.choice([-1, 1]) * random.uniform(*_PUSH), random.uniform(*_PUSH_LASTS)

        def strike(joint: Any, side: str, resting: float) -> Callable[[], None]:
            data, began = robot.data, robot.data.time
            torque = angle * robot.model.actuator_gainprm[8 * _SIDES.index(side), 0]

            def push() -> None:
                share = np.interp(
                    data.time - began, [0, _PUSH_RISES, seconds - _PUSH_RISES, seconds], [0, 1, 1, 0]
                )
                data.joint(f"vx300s_{side}/waist").qfrc_applied = torque * share

            return push

        return strike


DISTURBANCES: dict[str, Shift] = {
    "object_moved": MoveObject(),
    "object_dropped": DropObject(),
    "object_removed": RemoveObject(),
    "arm_pushed": PushArm(),
}
