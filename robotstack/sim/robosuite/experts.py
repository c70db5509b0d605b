"""This module holds robosuite's experts, which steer a hand in stages. Places are metres, in the world."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mujoco import MjData
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from robotstack.sim.rehearsal import Actions
from robotstack.sim.robosuite.arm import MAX_MOVE, MAX_TURN, Arm

OPEN, CLOSED = -1.0, 1.0
Place = Callable[[], ArrayLike]

_MOVE_GAIN, _TURN_GAIN = 1.8, 1.5  # in a decision, a hand covers about half the way to its goal
_HOLDING = 0.1  # the grip at which the fingers have reached the cube
_LIFTED = 0.95
_BIN = np.array([0.18, 0.37, 0.0])
_HANDLE_STANDS_OFF = 0.1  # metres from the door
_OPEN_ENOUGH = 0.37  # radians; success is 0.3
_HOLE = np.array([0.1, 0, 0])  # in the plate's frame


def facing_down(yaw: float) -> Rotation:
    """Return the hand's orientation. At a yaw of 0 it is as it starts, with the fingers apart in y."""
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


def reach(
    arm: Arm, place: Place, rotation: Rotation, grip: float, *, within: float = 0.0, steps: int = 1000
) -> Actions:
    """Steer the hand until it is within so many metres of the place, or for so many steps."""
    for _ in range(steps):
        move, turn = place() - arm.hand.xpos, rotation * rotation_of(arm.hand).inv()
        if np.linalg.norm(move) < within and turn.magnitude() < 0.1 + 8 * within:
            return
        yield np.append(steer(arm, move, turn), grip)


def panda_lift(data: MjData, arm: Arm) -> Actions:
    """Act on the present scene alone, so that a policy without memory can clone it.

    The hand does not turn to the cube, whose heading is hard to see. The closing fingers square it.
    """
    while True:
        x, y, z = data.body("cube_main").xpos - arm.hand.xpos
        aside = np.hypot(x, y)
        around_it = aside < 0.025 and z > -0.02
        if not around_it:  # come down inside a funnel, which keeps the fingers off the cube
            z += np.clip(2 * (aside - 0.01), 0, 0.06)
        elif arm.grip > _HOLDING:
            x, y, z = 0, 0, _LIFTED - arm.hand.xpos[2]
        turn = facing_down(0) * rotation_of(arm.hand).inv()
        yield np.append(steer(arm, np.array([x, y, z]), turn), CLOSED if around_it else OPEN)


def jaco_lift(data: MjData, arm: Arm, closing: int, depth: float = 0.0) -> Actions:
    """Follow a timed script, since the Panda's rule loses the cube in this hand."""
    cube = data.body("cube_main")
    down = facing_down(yaw_of(cube, np.pi / 2))
    yield from reach(arm, lambda: cube.xpos + [0, 0, 0.06], down, OPEN, within=0.025, steps=14)
    yield from reach(arm, lambda: cube.xpos - [0, 0, depth], down, OPEN, within=0.01, steps=9)
    grasp = cube.xpos - [0, 0, depth]
    yield from reach(arm, lambda: grasp, down, CLOSED, steps=closing)
    yield from reach(arm, lambda: grasp + [0, 0, 0.12], down, CLOSED)


def place_can(data: MjData, arm: Arm) -> Actions:
    can, down = data.body("Can_main"), facing_down(0)
    yield from reach(arm, lambda: can.xpos + [0, 0, 0.1], down, OPEN, within=0.02, steps=20)
    yield from reach(arm, lambda: can.xpos + [0, 0, 0.015], down, OPEN, within=0.01, steps=9)
    grasp = can.xpos + [0, 0, 0.015]
    yield from reach(arm, lambda: grasp, down, CLOSED, steps=3)
    yield from reach(arm, lambda: grasp + [0, 0.03, 0.15], down, CLOSED, within=0.04, steps=9)
    yield from reach(arm, lambda: _BIN + [0, 0, 1.0], down, CLOSED, within=0.03, steps=32)
    yield from reach(arm, lambda: _BIN + [0, 0, 1.0], down, OPEN, steps=3)
    yield from reach(arm, lambda: _BIN + [0, 0, 1.08], down, OPEN)


def place_nut(data: MjData, arm: Arm, flip: bool = False, height: float = 0.0) -> Actions:
    nut, handle = data.body("SquareNut_main"), data.site("SquareNut_handle_site")
    hand, peg = arm.hand, data.body("peg1").xpos[:2]
    yaw = yaw_of(nut, np.pi)
    yaw -= np.pi * np.sign(yaw) * flip
    down = facing_down(yaw)
    yield from reach(arm, lambda: [*handle.xpos[:2], 0.89], down, OPEN, within=0.02, steps=18)
    yield from reach(arm, lambda: handle.xpos + [0, 0, height], down, OPEN, within=0.008, steps=9)
    grasp = handle.xpos + [0, 0, height]
    yield from reach(arm, lambda: grasp, down, CLOSED, steps=4)
    # The hole is square, so any quarter turn fits. The handle should not end beyond the peg.
    heading = yaw_of(nut)
    quarter = min((-np.pi / 2, np.pi / 2, -np.pi, np.pi), key=lambda end: abs(end - heading))
    down = facing_down(yaw + quarter - heading)

    def over_the_peg(z: float) -> np.ndarray:
        return hand.xpos + np.append(peg, z) - nut.xpos

    yield from reach(arm, lambda: [0.05, grasp[1], 1.0], down, CLOSED, within=0.05, steps=10)
    yield from reach(arm, lambda: over_the_peg(0.99), down, CLOSED, within=0.004, steps=20)
    yield from reach(arm, lambda: over_the_peg(0.86), down, CLOSED, within=0.04, steps=8)
    above = hand.xpos + [0, 0, 0.15]
    yield from reach(arm, lambda: hand.xpos, down, OPEN, steps=2)
    yield from reach(arm, lambda: above, down, OPEN)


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


def open_door(data: MjData, arm: Arm, grasp: Grasp) -> Actions:
    """Press the door's handle down, and pull the door open by it."""
    door, latch = data.body("Door_door"), data.body("Door_latch")
    hinge, turned = data.joint("Door_hinge").qpos, data.joint("Door_latch_joint").qpos
    aslant = Rotation.from_euler("x", -grasp.tilt) * facing_down(grasp.yaw)

    def on_handle(angle: float, out: float = 0.0, up: float = 0.0) -> np.ndarray:
        along = Rotation.from_euler("y", angle).apply([grasp.lever, 0, grasp.height + up])
        outwards = [0, grasp.depth - _HANDLE_STANDS_OFF - out, 0]
        return latch.xpos + rotation_of(door).apply(along + outwards)

    away = 0.06 * np.array([np.sin(grasp.tilt), np.cos(grasp.tilt)])
    yield from reach(arm, partial(on_handle, 0, *away), aslant, OPEN, within=0.025, steps=12)
    yield from reach(arm, partial(on_handle, 0), aslant, OPEN, within=0.015, steps=5)
    yield from reach(arm, partial(on_handle, 0), aslant, CLOSED, steps=grasp.closing)
    while True:
        angle = float(turned[0])
        pulling = (angle > grasp.unlatched or hinge[0] > 0.03) and hinge[0] < _OPEN_ENOUGH
        pull = 0.06 if pulling else 0.0
        rolled = Rotation.from_euler("y", -grasp.follow * angle) * aslant
        ahead = partial(on_handle, min(angle + grasp.lead, 1.5), pull)
        yield from reach(arm, ahead, rolled, CLOSED, steps=1)


def peg_in_hole(data: MjData, *arms: Arm, stand_off: float = 0.2, rise: float = 0.0) -> Actions:
    """Bring a peg and a plate with a hole together, each arm going half the way.

    The peg's middle keeps `stand_off` metres from the hole until they line up, at the slope `rise`.
    """
    peg, plate = data.body("peg_main"), data.body("hole_main")
    along, lined_up = np.array([0.0, 1.0, rise]) / np.hypot(1, rise), False
    facing = along * (1 if plate.xmat[5] > 0 else -1)  # either face of the plate will do
    while True:
        axis, frame = peg.xmat.reshape(3, 3)[:, 2], plate.xmat.reshape(3, 3)
        gap, normal = plate.xpos + frame @ _HOLE - peg.xpos, frame[:, 2]
        aside = np.linalg.norm(gap - (gap @ along) * along)
        lined_up |= bool(aside < 0.03 and abs(axis @ normal) > 0.97)
        move = (gap - along * (0.05 if lined_up else stand_off)) / 2
        turns = (Rotation.align_vectors(along, axis)[0], Rotation.align_vectors(facing, normal)[0])
        yield np.concatenate([steer(*arm) for arm in zip(arms, (move, -move), turns, strict=True)])


_PANDA_GRASPS = (Grasp(), Grasp(0.09), Grasp(tilt=1.2), Grasp(0.09, tilt=0.6))
# A random search on the first eight seeds found these. The fingers close slowly, and take the handle deep.
_JACO_GRASPS = (
    Grasp(0.14, 0.04, 0.02, 1.23, 0.61, 0.33, 0.77, 0.81, closing=5),
    Grasp(0.12, 0.03, 0.02, 0.95, 0.44, 0.26, 0.69, 0.83, closing=5),
    Grasp(0.14, 0.04, 0.01, 1.29, 0.75, 0.37, 0.8, 0.74, closing=5),
    Grasp(0.14, 0.03, 0.02, 1.1, 0.37, 0.32, 0.66, 0.85, closing=5),
)
_JACO_LIFTS = ({"closing": 5}, {"closing": 5, "depth": -0.01}, {"closing": 6, "depth": 0.01})
_PEG_APPROACHES: list[dict] = [{}, {"rise": -0.5}, {"stand_off": 0.16, "rise": -0.3}, {"stand_off": 0.24}]

EXPERTS: dict[str, tuple[Callable[..., Actions], Sequence[dict[str, Any]]]] = {
    "panda_lift": (panda_lift, [{}]),
    "panda_door": (open_door, [{"grasp": grasp} for grasp in _PANDA_GRASPS]),
    "panda_two_arm_peg_in_hole": (peg_in_hole, _PEG_APPROACHES),
    "panda_pick_place_can": (place_can, [{}]),
    "panda_nut_assembly_square": (place_nut, [{}, {"flip": True}, {"height": 0.004}]),
    "jaco_lift": (jaco_lift, _JACO_LIFTS),
    "jaco_door": (open_door, [{"grasp": grasp} for grasp in _JACO_GRASPS]),
    "jaco_two_arm_peg_in_hole": (peg_in_hole, _PEG_APPROACHES),
}
"""Each task's script, and the variants of it that are rehearsed."""
