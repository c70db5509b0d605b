"""This module moves the two grippers for an operator, a short move at a time, planned from how things lie."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, Arm, Waypoint
from robotstack.sim.aloha.robot import AlohaRobot, Touching, from_model

Actions = Iterator[np.ndarray]

_MAX_SPEED = 0.025  # radians a step, which is about the demonstrations' fastest
_LAG = 0.05  # radians by which a joint may trail its target, unless something blocks it
_CONTACT_STEPS = 6
_LIFTED = 0.05  # metres from the table to an object's middle
_HOVER = 0.11  # metres; fingers at this height clear whatever lies on the table
_IN_GRASP = 0.045  # metres from between the finger tips to the middle of an object that is held well
_MAX_SKEW = np.radians(35)  # of a bar in a gripper
_SHUT = 0.3  # a gripper's opening, below which it would be touching an object between its fingers
_REACH = 0.15, 0.72  # metres from an arm's base, along the table, at which it can pick something up


@dataclass(frozen=True)
class Item:
    """This describes an object to pick up, and how."""

    joint: str
    geoms: str
    """How the names of its geoms start."""
    side: str
    grasp_height: float
    grasp_offset: float = 0.0
    """Metres from its middle along its own x, which points at the right arm when it is carried."""
    symmetry: int = 180
    """Degrees about the vertical after which it is the same again. 90 is a cube, and anything else a bar."""

    @property
    def bar(self) -> bool:
        """A bar is long along its own x, and is gripped across that."""
        return self.symmetry != 90

    @property
    def sign(self) -> int:
        """This is the sign of x on its arm's side of the table."""
        return 1 if self.side == "right" else -1


class Hands:
    """A pose is an arm's six joints and its gripper. `move` yields actions, and the others plan poses."""

    def __init__(self, robot: AlohaRobot) -> None:
        self._robot = robot
        self._arms = {side: Arm(robot.model, side) for side in ("left", "right")}
        self._poses = {side: np.zeros(7) for side in self._arms}  # as last commanded
        self._contacts: deque[Touching] = deque(maxlen=_CONTACT_STEPS)

    def look(self, step: int) -> None:
        if step == 0:
            self._contacts.clear()
        self._contacts.append(self._robot.contacts())

    def touching(self, one: str, other: str) -> bool:
        """Return whether they touch now or did just before, since the contacts of a firm grip flicker."""
        return any(touching(one, other) for touching in self._contacts)

    def begin(self, action: np.ndarray | None) -> None:
        """Go on from another controller's last action, but not from one that the arms never reached."""
        measured = from_model(self._robot.data.qpos)
        start = measured if action is None else np.clip(action, measured - _LAG, measured + _LAG)
        start[6::7] = np.clip((measured if action is None else action)[6::7], 0, 1)  # a grip keeps its force
        self._poses = dict(zip(self._arms, start.reshape(2, 7), strict=True))

    def position(self, item: Item) -> np.ndarray:
        return self._robot.data.joint(item.joint).qpos[:3].copy()

    def pinches(self, side: str, item: Item) -> bool:
        """Return whether it is off the table, between both fingers."""
        fingers = (self.touching(item.geoms, f"vx300s_{side}/10_{finger}") for finger in ("left", "right"))
        return all(fingers) and self.position(item)[2] > _LIFTED and not self.touching(item.geoms, "table")

    def holds(self, item: Item) -> bool:
        """Return whether its own arm has it in a grip that the task can go on with."""
        tips = self._tips(item.side)
        if not self.pinches(item.side, item) or np.linalg.norm(self.position(item) - tips.xpos) > _IN_GRASP:
            return False
        along = tips.xmat.reshape(3, 3) @ Rotation.from_euler("Y", -STEEP, degrees=True).apply([1, 0, 0])
        lined_up = -item.sign * along @ self._axes(item)[0]
        return not item.bar or (abs(lined_up) if item.symmetry == 180 else lined_up) > np.cos(_MAX_SKEW)

    def missed(self, item: Item) -> bool:
        """Return whether its arm has closed on nothing, down at the table."""
        opening = from_model(self._robot.data.qpos)[6 if item.side == "left" else 13]
        empty = opening < _SHUT and not self.touching(item.geoms, f"vx300s_{item.side}")
        return bool(empty and self._tips(item.side).xpos[2] < _LIFTED)

    def can_reach(self, item: Item) -> bool:
        offset = self.position(item) - self._robot.data.body(f"vx300s_{item.side}").xpos
        return bool(offset[2] > -_LIFTED and _REACH[0] < np.linalg.norm(offset[:2]) < _REACH[1])

    def move(self, steps: int, **poses: np.ndarray) -> Actions:
        """Follow a line in joint space, in at least so many steps. An arm that is not named stays."""
        start, end = (np.concatenate(list(each.values())) for each in (self._poses, self._poses | poses))
        furthest = np.abs(end - start).reshape(2, 7)[:, :6].max()
        for action in np.linspace(start, end, 1 + max(steps, int(furthest / _MAX_SPEED)))[1:]:
            self._poses = dict(zip(self._arms, action.reshape(2, 7), strict=True))
            yield action

    def pose(self, side: str, position: ArrayLike, grip: float, **angles: float) -> np.ndarray:
        """Return the pose that puts a gripper there. `angles` are those of a Waypoint."""
        return self._arms[side].reach(Waypoint(0, position, grip, **angles), twist=-angles.get("yaw", 0.0))

    def gripping(self, side: str, grip: float) -> np.ndarray:
        return np.append(self._poses[side][:6], grip)

    def shifted(self, side: str, offset: ArrayLike) -> np.ndarray:
        kinematics, pose = self._arms[side].kinematics, self._poses[side]
        position, rotation = kinematics.pose(pose[:6])
        return np.append(kinematics.solve(pose[:6], position + np.asarray(offset), rotation), pose[6])

    def placing(self, item: Item, target: ArrayLike) -> np.ndarray:
        """Return the pose that brings a held object's middle there, and a bar into line with the two arms."""
        kinematics, pose = self._arms[item.side].kinematics, self._poses[item.side]
        position, rotation = kinematics.pose(pose[:6])
        axis = self._axes(item)[0]
        turn = Rotation.identity()
        if item.bar:
            turn = Rotation.align_vectors([np.copysign(1, axis[0]), 0, 0], axis)[0]
        position = np.asarray(target) + turn.apply(position - self.position(item))
        return np.append(kinematics.solve(pose[:6], position, turn * rotation), pose[6])

    def let_go(self, *sides: str) -> Actions:
        """Open these grippers, and lift them clear of the table."""
        if closed := [side for side in sides if self._poses[side][6] < 0.5]:
            yield from self.move(15, **{side: self.gripping(side, OPEN) for side in closed})
        heights = {side: self._arms[side].kinematics.pose(self._poses[side][:6])[0][2] for side in sides}
        if low := [side for side in sides if heights[side] < 0.8 * _HOVER]:
            raised = {side: self.shifted(side, (0, 0, _HOVER - heights[side])) for side in low}
            yield from self.move(20, **raised)

    def pick_up(self, *items: Item, **others: np.ndarray) -> Actions:
        """Close on these objects, wherever they lie. `others` are poses for the arms that have none."""
        yield from self.move(30, **{item.side: self._over(item, _HOVER) for item in items}, **others)
        yield from self.move(45, **{item.side: self._over(item, item.grasp_height) for item in items})
        yield from self.move(15)
        yield from self.move(30, **{item.side: self.gripping(item.side, CLOSED) for item in items})

    def _over(self, item: Item, height: float) -> np.ndarray:
        axes = self._axes(item)
        axis = axes[0 if item.bar else np.abs(axes[:, 2]).argmin()]  # a cube may lie on any face
        period = item.symmetry
        yaw = (np.degrees(np.arctan2(axis[1], axis[0])) + period / 2) % period - period / 2
        along = np.array([np.cos(np.radians(yaw)), np.sin(np.radians(yaw))])
        x, y = self.position(item)[:2] + item.grasp_offset * along
        return self.pose(item.side, (x, y, height), OPEN, pitch=STEEP, yaw=yaw)

    def _axes(self, item: Item) -> np.ndarray:
        """Return its own x, y and z in the world, one a row."""
        data = self._robot.data
        return data.xmat[self._robot.model.joint(item.joint).bodyid[0]].reshape(3, 3).T

    def _tips(self, side: str) -> Any:
        return self._robot.data.site(f"cali_{side}_site1")
