"""This module takes over from a policy on the ALOHA's tasks, and plans anew from wherever things are."""

from abc import abstractmethod
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robotstack.core.robot import Observation
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, Arm, Waypoint
from robotstack.sim.aloha.robot import AlohaRobot, Touching, from_model
from robotstack.sim.operator import SimulatedOperator
from robotstack.sim.rehearsal import Actions

Point = tuple[float, float, float]

_MAX_SPEED = 0.025  # radians a step, which is about the demonstrations' fastest
_LAG = 0.05  # radians by which a joint may trail its target, unless something blocks it
_CONTACT_STEPS = 6
_LIFTED = 0.05  # metres from the table to an object's middle
_HOVER = 0.11  # metres; fingers at this height clear whatever lies on the table
_IN_GRASP = 0.045  # metres from between the finger tips to the middle of an object that is held well
_MAX_SKEW = np.radians(35)  # of a bar in a gripper
_SHUT = 0.3  # a gripper's opening, below which it would be touching an object between its fingers
_REACH = 0.15, 0.72  # metres from an arm's base, along the table, at which it can pick something up
_REACTION = 0.2  # seconds for which a fault must last
_LATE = 1.1  # of the usual length; a policy that failed again after that would leave no time to finish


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
        tips = self._robot.data.site(f"cali_{item.side}_site1")
        if not self.pinches(item.side, item) or np.linalg.norm(self.position(item) - tips.xpos) > _IN_GRASP:
            return False
        along = tips.xmat.reshape(3, 3) @ Rotation.from_euler("Y", -STEEP, degrees=True).apply([1, 0, 0])
        lined_up = -item.sign * along @ self._axes(item)[0]
        return not item.bar or (abs(lined_up) if item.symmetry == 180 else lined_up) > np.cos(_MAX_SKEW)

    def missed(self, item: Item) -> bool:
        """Return whether its arm has closed on nothing, down at the table."""
        opening = from_model(self._robot.data.qpos)[6 if item.side == "left" else 13]
        empty = opening < _SHUT and not self.touching(item.geoms, f"vx300s_{item.side}")
        return bool(empty and self._robot.data.site(f"cali_{item.side}_site1").xpos[2] < _LIFTED)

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
        point = Waypoint(0, position, grip, careful=False, **angles)
        return self._arms[side].reach(point, twist=-angles.get("yaw", 0.0))

    def gripping(self, side: str, grip: float) -> np.ndarray:
        return np.append(self._poses[side][:6], grip)

    def shifted(self, side: str, offset: ArrayLike) -> np.ndarray:
        position, rotation = self._arms[side].tips(self._poses[side])
        return self._arms[side].solve(self._poses[side], position + np.asarray(offset), rotation)

    def placing(self, item: Item, target: ArrayLike) -> np.ndarray:
        """Return the pose that brings a held object's middle there, and a bar into line with the two arms."""
        arm, pose = self._arms[item.side], self._poses[item.side]
        position, rotation = arm.tips(pose)
        axis = self._axes(item)[0]
        turn = Rotation.identity()
        if item.bar:
            turn = Rotation.align_vectors([np.copysign(1, axis[0]), 0, 0], axis)[0]
        position = np.asarray(target) + turn.apply(position - self.position(item))
        return arm.solve(pose, position, turn * rotation)

    def let_go(self, *sides: str) -> Actions:
        """Open these grippers, and lift them clear of the table."""
        if closed := [side for side in sides if self._poses[side][6] < 0.5]:
            yield from self.move(15, **{side: self.gripping(side, OPEN) for side in closed})
        heights = {side: self._arms[side].tips(self._poses[side])[0][2] for side in sides}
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
        return self._robot.data.xmat[self._robot.model.joint(item.joint).bodyid[0]].reshape(3, 3).T


class StagedOperator(SimulatedOperator):
    """This operator steps in after a drop, a grasp at nothing, or too long at one stage of the task.

    It hands back once it has passed the stage at which the policy failed, unless time is short. It ends the
    rollout if it has finished the task, or if an object is out of reach.
    """

    patience: tuple[float, ...]
    """Seconds that the policy has for each stage, which is about 1.4 times what the expert takes."""

    def __init__(self, robot: AlohaRobot, *items: Item) -> None:
        super().__init__(robot.spec.rate_hz)
        self._robot, self._hands, self._items = robot, Hands(robot), items
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._passed = self._furthest = self._steps_at_stage = self._steps_at_fault = 0
        self._moves: Actions = iter(())
        self._handing_back = self._late = False

    def take_control(self, action: np.ndarray | None) -> None:
        self._hands.begin(action)
        self._moves = self._recover(min(self._furthest + 1, len(self.patience)))
        self._handing_back = False

    def hand_back(self) -> None:
        self._furthest, self._steps_at_stage, self._steps_at_fault = self._passed, 0, 0

    @abstractmethod
    def _stages_passed(self) -> int:
        """Return how many stages have been passed, as things now lie."""

    @abstractmethod
    def _pass_stage(self, stage: int) -> Actions:
        """Make one attempt at this stage."""

    def _look(self, step: int) -> None:
        self._hands.look(step)
        self._late = step > _LATE * self._robot.spec.episode_steps
        self._passed = self._stages_passed()

    def _solved(self) -> bool:
        return self._passed == len(self.patience)

    def _gone_wrong(self, step: int) -> bool:
        if self._passed > self._furthest:
            self._furthest, self._steps_at_stage = self._passed, 0
        self._steps_at_stage += 1
        fault = self._passed < self._furthest or any(map(self._hands.missed, self._items))
        self._steps_at_fault = self._steps_at_fault + 1 if fault else 0
        if self._solved():
            return False
        allowed = self._steps(self.patience[min(self._furthest, len(self.patience) - 1)])
        return self._steps_at_fault >= self._steps(_REACTION) or self._steps_at_stage > allowed

    def _recovered(self, step: int) -> bool:
        return self._handing_back

    def _correct(self, observation: Observation, step: int) -> np.ndarray | None:
        return next(self._moves, None)

    def _recover(self, goal: int) -> Actions:
        while self._passed < (len(self.patience) if self._late else goal):
            if not self._passed and not all(map(self._hands.can_reach, self._items)):
                return
            yield from self._pass_stage(self._passed)
        for _ in range(self._steps(_REACTION)):  # strict success is judged at the last step, and flickers too
            if self._solved() and not self._robot.score()[2]:
                yield from self._hands.move(1)
        while not self._solved():
            self._handing_back = True
            yield from self._hands.move(1)


class HandoverOperator(StagedOperator):
    """The stages are: the right arm holds the object, the left does too, and the right has let go."""

    patience = (5.2, 3.4, 1.6)

    def __init__(self, robot: AlohaRobot, item: Item, meeting: Point, waiting: Point, taking: Point) -> None:
        """The right gripper offers the object at `meeting` while the left is at `waiting`, in the world.

        The left then takes it at `taking`, which is measured from the object's middle.
        """
        super().__init__(robot, item)
        self._meeting, self._waiting, self._taking = meeting, waiting, taking

    def _stages_passed(self) -> int:
        hands, item = self._hands, self._items[0]
        if hands.pinches("left", item):
            return 2 if hands.touching(item.geoms, "vx300s_right") else 3
        return int(hands.holds(item))

    def _pass_stage(self, stage: int) -> Actions:
        hands, item = self._hands, self._items[0]
        waiting = hands.pose("left", self._waiting, OPEN, roll=90)
        meeting = hands.pose("right", self._meeting, CLOSED, pitch=STEEP)
        if stage == 0:
            yield from hands.let_go("left", "right")
            yield from hands.pick_up(item, left=waiting)
            yield from hands.move(60, right=meeting)
            return
        if stage == 1:
            yield from hands.let_go("left")
            yield from hands.move(10, left=waiting, right=hands.gripping("right", CLOSED))
            yield from hands.move(10, right=meeting)
            yield from hands.move(10, right=hands.placing(item, hands.position(item)))
            if not self._passed:
                return
            taking = hands.pose("left", hands.position(item) + self._taking, OPEN, roll=90)
            yield from hands.move(50, left=taking)
        yield from hands.move(35 if stage == 1 else 10, left=hands.gripping("left", CLOSED))
        if self._passed > 1:
            yield from hands.move(25, right=hands.gripping("right", OPEN))
            left, right = hands.shifted("left", (-0.1, 0, 0)), hands.shifted("right", (0.08, 0, 0.05))
            yield from hands.move(40, left=left, right=right)


class InsertionOperator(StagedOperator):
    """The stages are: the arms hold the peg and the socket, and the peg is in. Its items are those two."""

    patience = (6.0, 3.6)
    _APART, _JOINED = 0.09, 0.045  # metres from the middle of the table to each object's
    _Y, _HEIGHT = 0.5, 0.15

    def _stages_passed(self) -> int:
        hands, (peg, socket) = self._hands, self._items
        if not (hands.holds(peg) and hands.holds(socket)):
            return 0
        return 2 if hands.touching(peg.geoms, "pin") else 1

    def _pass_stage(self, stage: int) -> Actions:
        hands = self._hands
        held = [item for item in self._items if hands.holds(item)]
        lying = [item for item in self._items if item not in held]
        if held:
            yield from hands.move(5, **{item.side: hands.gripping(item.side, CLOSED) for item in held})
        if stage == 0:
            yield from hands.let_go(*(item.side for item in lying))
            yield from hands.pick_up(*lying, **{item.side: self._carrying(item, 0.2) for item in held})
            apart = {item.side: self._carrying(item, self._APART) for item in self._items}
            yield from hands.move(70, **apart)
            return
        peg, socket = self._items
        if (overlap := 2 * self._APART - hands.position(peg)[0] + hands.position(socket)[0]) > 0.02:
            back = {item.side: hands.shifted(item.side, (item.sign * overlap / 2, 0, 0)) for item in held}
            yield from hands.move(20, **back)
        # Twice apart, as a grip gives a little when the wrist turns.
        for steps, distance in (25, self._APART), (10, self._APART), (65, self._JOINED):
            if self._passed:
                poses = {item.side: hands.placing(item, self._place(item, distance)) for item in held}
                yield from hands.move(steps, **poses)
                yield from hands.move(5)

    def _carrying(self, item: Item, distance: float) -> np.ndarray:
        return self._hands.pose(item.side, self._place(item, distance), CLOSED, pitch=STEEP)

    def _place(self, item: Item, distance: float) -> Point:
        return item.sign * distance, self._Y, self._HEIGHT
