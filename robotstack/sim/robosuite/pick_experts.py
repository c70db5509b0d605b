"""Experts that pick something up from above. Places are in metres, in the world."""

import numpy as np

from robotstack.sim.robosuite.scripting import (
    CLOSED,
    OPEN,
    Actions,
    Expert,
    facing_down,
    rotation_of,
    steer,
    yaw_of,
)


class PandaLift(Expert):
    """Each action follows from the present scene alone, so that a policy without memory can clone it.

    The hand does not turn to the cube, whose heading is hard to see. The closing fingers square it.
    """

    _HOLDING = 0.1  # the grip at which the fingers have reached the cube
    _LIFTED = 0.95

    def script(self) -> Actions:
        arm, cube = self.robot.arms[0], self.data.body("cube_main")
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
        hand, peg = self.robot.arms[0].hand, self.data.body("peg1").xpos[:2]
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
