"""What the robosuite experts share: stages that steer a hand, and a rehearsal in the simulator itself."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robotstack.core.controller import Controller
from robotstack.core.robot import Observation
from robotstack.sim.robosuite.arm import MAX_MOVE, MAX_TURN, Arm

if TYPE_CHECKING:
    from robotstack.sim.robosuite.robot import RobosuiteRobot

OPEN, CLOSED = -1.0, 1.0
Actions = Iterator[np.ndarray]

_MOVE_GAIN, _TURN_GAIN = 1.8, 1.5  # in a decision, a hand covers about half the way to its goal


def facing_down(yaw: float) -> Rotation:
    """At a yaw of 0 the hand is as it starts, with the fingers on either side in y."""
    return Rotation.from_euler("z", yaw) * Rotation.from_matrix([[0, 1, 0], [1, 0, 0], [0, 0, -1]])


def rotation_of(thing: Any) -> Rotation:
    """Of a body or a site."""
    return Rotation.from_matrix(thing.xmat.reshape(3, 3))


def yaw_of(thing: Any, symmetry: float = 2 * np.pi, near: float = 0.0) -> float:
    """The heading of its x axis, or the one nearest to `near` of those that are the same to a gripper."""
    heading = np.arctan2(thing.xmat[3], thing.xmat[0])
    return float(near + (heading - near + symmetry / 2) % symmetry - symmetry / 2)


def steer(arm: Arm, move: np.ndarray, turn: Rotation) -> np.ndarray:
    """Six numbers that take the hand this far, in the world's frame, in a straight line."""
    parts = (move * _MOVE_GAIN / MAX_MOVE, turn.as_rotvec() * _TURN_GAIN / MAX_TURN)
    local = [arm.base_rotation.T @ part for part in parts]
    return np.concatenate([part / max(1.0, np.abs(part).max()) for part in local])


class Expert(Controller):
    """Plays the first variant of its script that succeeds in a rehearsal, or else the last."""

    variants: ClassVar[Sequence[dict[str, Any]]] = ({},)

    def __init__(self, robot: "RobosuiteRobot") -> None:
        self.robot, self.data = robot, robot.data

    @abstractmethod
    def script(self, *args: Any, **variant: Any) -> Actions:
        """It reads the simulator after each action that it yields. The last is repeated."""

    def reset(self) -> None:
        *rehearsed, last = self.variants
        self._actions = self._endless(next(filter(self._succeeds, rehearsed), last))

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return next(self._actions)

    def reach(
        self,
        place: Callable[[], ArrayLike],
        rotation: Rotation,
        grip: float,
        *,
        within: float = 0.0,
        steps: int = 1000,
    ) -> Actions:
        """Until the hand is within so many metres of the place, or for so many steps."""
        arm = self.robot.arms[0]
        for _ in range(steps):
            move, turn = place() - arm.hand.xpos, rotation * rotation_of(arm.hand).inv()
            if np.linalg.norm(move) < within and turn.magnitude() < 0.1 + 8 * within:
                return
            yield np.append(steer(arm, move, turn), grip)

    def _endless(self, variant: dict[str, Any]) -> Actions:
        for action in self.script(**variant):
            yield action
        while True:
            yield action

    def _succeeds(self, variant: dict[str, Any]) -> bool:
        robot, flags = self.robot, list[bool]()
        assert robot.spec.success_rule
        start, actions = robot.save(), self._endless(variant)
        while len(flags) < robot.spec.episode_steps and not robot.spec.success_rule.judge(flags):
            flags.append(bool(robot.act(next(actions)).success))
        robot.restore(start)
        return robot.spec.success_rule.judge(flags)
