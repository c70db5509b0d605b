"""This module takes over from a policy on the ALOHA's tasks, and plans anew from wherever things are."""

from abc import abstractmethod

import numpy as np

from robotstack.core.robot import Observation
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP
from robotstack.sim.aloha.hands import Actions, Hands, Item
from robotstack.sim.aloha.robot import AlohaRobot
from robotstack.sim.operator import SimulatedOperator

Point = tuple[float, float, float]

_REACTION = 0.2  # seconds for which a fault must last
_LATE = 1.1  # of the usual length; a policy that failed again after that would leave no time to finish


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
