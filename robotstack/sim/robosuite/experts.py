"""This module holds robosuite's experts, which steer a hand in stages. Places are metres, in the world."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robotstack.core.controller import Controller
from robotstack.core.robot import Observation
from robotstack.sim.robosuite.arm import MAX_MOVE, MAX_TURN, Arm
from robotstack.sim.robot import SimRobot

OPEN, CLOSED = -1.0, 1.0
Actions = Iterator[np.ndarray]
Place = Callable[[], ArrayLike]

_MOVE_GAIN, _TURN_GAIN = 1.8, 1.5  # in a decision, a hand covers about half the way to its goal

_HANDLE_STANDS_OFF = 0.1  # metres from the door
_OPEN_ENOUGH = 0.37  # radians; success is 0.3

_HOLE = np.array([0.1, 0, 0])  # in the plate's frame


def facing_down(yaw: float) -> Rotation:
    """At a yaw of 0 the hand is as it starts, with the fingers on either side in y."""
    return Rotation.from_euler("z", yaw) * Rotation.from_matrix([[0, 1, 0], [1, 0, 0], [0, 0, -1]])


def rotation_of(thing: Any) -> Rotation:
    """Return the orientation of a body or a site."""
    return Rotation.from_matrix(thing.xmat.reshape(3, 3))


def yaw_of(thing: Any, symmetry: float = 2 * np.pi) -> float:
    """Return the heading of its x axis: of those that are the same to a gripper, the nearest to 0."""
    heading = np.arctan2(thing.xmat[3], thing.xmat[0])
    return float((heading + symmetry / 2) % symmetry - symmetry / 2)


def steer(arm: Arm, move: np.ndarray, turn: Rotation) -> np.ndarray:
    """Return six numbers that take the hand this far, in the world's frame, in a straight line."""
    parts = (move * _MOVE_GAIN / MAX_MOVE, turn.as_rotvec() * _TURN_GAIN / MAX_TURN)
    local = [arm.base_rotation.T @ part for part in parts]
    return np.concatenate([part / max(1.0, np.abs(part).max()) for part in local])


class Expert(Controller):
    """An expert plays the first variant of its script that succeeds in a rehearsal, or else the last."""

    variants: ClassVar[Sequence[dict[str, Any]]] = ({},)

    def __init__(self, robot: SimRobot, arms: list[Arm]) -> None:
        self.robot, self.data, self.arms = robot, robot.data, arms

    @abstractmethod
    def script(self, *args: Any, **variant: Any) -> Actions:
        """It reads the simulator after each action that it yields. The last is repeated."""

    def reset(self) -> None:
        *rehearsed, last = self.variants
        self._actions = self._endless(next(filter(self._succeeds, rehearsed), last))

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return next(self._actions)

    def reach(
        self, place: Place, rotation: Rotation, grip: float, *, within: float = 0.0, steps: int = 1000
    ) -> Actions:
        """Steer the hand until it is within so many metres of the place, or for so many steps."""
        arm = self.arms[0]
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


class PandaLift(Expert):
    """Each action follows from the present scene alone, so that a policy without memory can clone it.

    The hand does not turn to the cube, whose heading is hard to see. The closing fingers square it.
    """

    _HOLDING = 0.1  # the grip at which the fingers have reached the cube
    _LIFTED = 0.95

    def script(self) -> Actions:
        arm, cube = self.arms[0], self.data.body("cube_main")
        while True:
            x, y, z = cube.xpos - arm.hand.xpos
            aside = np.hypot(x, y)
            around_it = aside < 0.025 and z > -0.02
            if not around_it:  # come down inside a funnel, which keeps the fingers off the cube
                z += np.clip(2 * (aside - 0.01), 0, 0.06)
            elif arm.grip > self._HOLDING:
                x, y, z = 0, 0, self._LIFTED - arm.hand.xpos[2]
            turn = facing_down(0) * rotation_of(arm.hand).inv()
            yield np.append(steer(arm, np.array([x, y, z]), turn), CLOSED if around_it else OPEN)


class JacoLift(Expert):
    """The Panda's rule loses the cube in this hand, so it follows a timed script, and rehearses."""

    variants = ({"closing": 5}, {"closing": 5, "depth": -0.01}, {"closing": 6, "depth": 0.01})

    def script(self, depth: float = 0.0, closing: int = 3) -> Actions:
        cube = self.data.body("cube_main")
        down = facing_down(yaw_of(cube, np.pi / 2))
        yield from self.reach(lambda: cube.xpos + [0, 0, 0.06], down, OPEN, within=0.025, steps=14)
        yield from self.reach(lambda: cube.xpos - [0, 0, depth], down, OPEN, within=0.01, steps=9)
        grasp = cube.xpos - [0, 0, depth]
        yield from self.reach(lambda: grasp, down, CLOSED, steps=closing)
        yield from self.reach(lambda: grasp + [0, 0, 0.12], down, CLOSED)


class PlaceCan(Expert):
    _BIN = np.array([0.18, 0.37, 0.0])

    def script(self) -> Actions:
        can, down = self.data.body("Can_main"), facing_down(0)
        yield from self.reach(lambda: can.xpos + [0, 0, 0.1], down, OPEN, within=0.02, steps=20)
        yield from self.reach(lambda: can.xpos + [0, 0, 0.015], down, OPEN, within=0.01, steps=9)
        grasp = can.xpos + [0, 0, 0.015]
        yield from self.reach(lambda: grasp, down, CLOSED, steps=3)
        yield from self.reach(lambda: grasp + [0, 0.03, 0.15], down, CLOSED, within=0.04, steps=9)
        yield from self.reach(lambda: self._BIN + [0, 0, 1.0], down, CLOSED, within=0.03, steps=32)
        yield from self.reach(lambda: self._BIN + [0, 0, 1.0], down, OPEN, steps=3)
        yield from self.reach(lambda: self._BIN + [0, 0, 1.08], down, OPEN)


class PlaceNut(Expert):
    variants = ({}, {"flip": True}, {"height": 0.004})

    def script(self, flip: bool = False, height: float = 0.0) -> Actions:
        nut, handle = self.data.body("SquareNut_main"), self.data.site("SquareNut_handle_site")
        hand, peg = self.arms[0].hand, self.data.body("peg1").xpos[:2]
        yaw = yaw_of(nut, np.pi)
        yaw -= np.pi * np.sign(yaw) * flip
        down = facing_down(yaw)
        yield from self.reach(lambda: [*handle.xpos[:2], 0.89], down, OPEN, within=0.02, steps=18)
        yield from self.reach(lambda: handle.xpos + [0, 0, height], down, OPEN, within=0.008, steps=9)
        grasp = handle.xpos + [0, 0, height]
        yield from self.reach(lambda: grasp, down, CLOSED, steps=4)
        # The hole is square, so any quarter turn fits. The handle should not end beyond the peg.
        heading = yaw_of(nut)
        quarter = min((-np.pi / 2, np.pi / 2, -np.pi, np.pi), key=lambda end: abs(end - heading))
        down = facing_down(yaw + quarter - heading)

        def over_the_peg(z: float) -> np.ndarray:
            return hand.xpos + np.append(peg, z) - nut.xpos

        yield from self.reach(lambda: [0.05, grasp[1], 1.0], down, CLOSED, within=0.05, steps=10)
        yield from self.reach(lambda: over_the_peg(0.99), down, CLOSED, within=0.004, steps=20)
        yield from self.reach(lambda: over_the_peg(0.86), down, CLOSED, within=0.04, steps=8)
        above = hand.xpos + [0, 0, 0.15]
        yield from self.reach(lambda: hand.xpos, down, OPEN, steps=2)
        yield from self.reach(lambda: above, down, OPEN)


class Grasp(NamedTuple):
    """Lengths are metres, and angles radians."""

    lever: float = 0.11
    """From the handle's pivot."""
    depth: float = 0.0
    """Past the handle, towards the door."""
    height: float = 0.0
    tilt: float = 0.9
    """From pointing down to pointing at the door."""
    yaw: float = 0.0
    follow: float = 0.5
    """The share of the handle's turn that the hand makes too."""
    lead: float = 0.6
    """How far the hand's goal is ahead of the handle."""
    unlatched: float = 1.2
    """The handle's angle from which the hand pulls."""
    closing: int = 2
    """Steps."""


class PandaDoor(Expert):
    """The hand presses the door's handle down, and pulls the door open by it."""

    variants = tuple(
        {"grasp": grasp} for grasp in (Grasp(), Grasp(0.09), Grasp(tilt=1.2), Grasp(0.09, tilt=0.6))
    )

    def script(self, grasp: Grasp) -> Actions:
        door, latch = self.data.body("Door_door"), self.data.body("Door_latch")
        hinge, turned = self.data.joint("Door_hinge").qpos, self.data.joint("Door_latch_joint").qpos
        aslant = Rotation.from_euler("x", -grasp.tilt) * facing_down(grasp.yaw)

        def on_handle(angle: float, out: float = 0.0, up: float = 0.0) -> np.ndarray:
            along = Rotation.from_euler("y", angle).apply([grasp.lever, 0, grasp.height + up])
            outwards = [0, grasp.depth - _HANDLE_STANDS_OFF - out, 0]
            return latch.xpos + rotation_of(door).apply(along + outwards)

        away = 0.06 * np.array([np.sin(grasp.tilt), np.cos(grasp.tilt)])
        yield from self.reach(partial(on_handle, 0, *away), aslant, OPEN, within=0.025, steps=12)
        yield from self.reach(partial(on_handle, 0), aslant, OPEN, within=0.015, steps=5)
        yield from self.reach(partial(on_handle, 0), aslant, CLOSED, steps=grasp.closing)
        while True:
            angle = float(turned[0])
            pulling = (angle > grasp.unlatched or hinge[0] > 0.03) and hinge[0] < _OPEN_ENOUGH
            pull = 0.06 if pulling else 0.0
            rolled = Rotation.from_euler("y", -grasp.follow * angle) * aslant
            ahead = partial(on_handle, min(angle + grasp.lead, 1.5), pull)
            yield from self.reach(ahead, rolled, CLOSED, steps=1)


class JacoDoor(PandaDoor):
    # Found by a random search on the first eight seeds. Its fingers close slowly, and take the handle deep.
    variants = tuple(
        {"grasp": Grasp(*values, closing=5)}
        for values in (
            (0.14, 0.04, 0.02, 1.23, 0.61, 0.33, 0.77, 0.81),
            (0.12, 0.03, 0.02, 0.95, 0.44, 0.26, 0.69, 0.83),
            (0.14, 0.04, 0.01, 1.29, 0.75, 0.37, 0.8, 0.74),
            (0.14, 0.03, 0.02, 1.1, 0.37, 0.32, 0.66, 0.85),
        )
    )


class PegInHole(Expert):
    """Two arms bring a peg and a plate with a hole together, each going half the way."""

    variants = ({}, {"rise": -0.5}, {"stand_off": 0.16, "rise": -0.3}, {"stand_off": 0.24})

    def script(self, stand_off: float = 0.2, rise: float = 0.0) -> Actions:
        """The peg's middle keeps `stand_off` metres from the hole until they line up, at the slope `rise`."""
        peg, plate = self.data.body("peg_main"), self.data.body("hole_main")
        along, lined_up = np.array([0.0, 1.0, rise]) / np.hypot(1, rise), False
        facing = along * (1 if plate.xmat[5] > 0 else -1)  # either face of the plate will do
        while True:
            axis, frame = peg.xmat.reshape(3, 3)[:, 2], plate.xmat.reshape(3, 3)
            gap, normal = plate.xpos + frame @ _HOLE - peg.xpos, frame[:, 2]
            aside = np.linalg.norm(gap - (gap @ along) * along)
            lined_up |= bool(aside < 0.03 and abs(axis @ normal) > 0.97)
            move = (gap - along * (0.05 if lined_up else stand_off)) / 2
            turns = (Rotation.align_vectors(along, axis)[0], Rotation.align_vectors(facing, normal)[0])
            yield np.concatenate([steer(*arm) for arm in zip(self.arms, (move, -move), turns, strict=True)])
