"""Experts that press the door's handle down, and pull the door open by it."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from robotstack.sim.robosuite.scripting import CLOSED, OPEN, Actions, Expert, facing_down, rotation_of

_HANDLE_STANDS_OFF = 0.1  # metres from the door
_OPEN_ENOUGH = 0.37  # radians; success is 0.3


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
    variants = tuple(
        {"grasp": grasp} for grasp in (Grasp(), Grasp(0.09), Grasp(tilt=1.2), Grasp(0.09, tilt=0.6))
    )

    def script(self, grasp: Grasp) -> Actions:
        door, latch = self.data.body("Door_door"), self.data.body("Door_latch")
        hinge, turned = self.data.joint("Door_hinge").qpos, self.data.joint("Door_latch_joint").qpos
        aslant = Rotation.from_euler("x", -grasp.tilt) * facing_down(grasp.yaw)

        def on_handle(angle: float, out: float = 0.0, up: float = 0.0) -> np.ndarray:
            along = Rotation.from_euler("y", angle).apply([grasp.lever, 0, grasp.height + up])
            return latch.xpos + rotation_of(door).apply(
                along + [0, grasp.depth - _HANDLE_STANDS_OFF - out, 0]
            )

        away = 0.06 * np.array([np.sin(grasp.tilt), np.cos(grasp.tilt)])
        yield from self.reach(partial(on_handle, 0, *away), aslant, OPEN, within=0.025, steps=12)
        yield from self.reach(partial(on_handle, 0), aslant, OPEN, within=0.015, steps=5)
        yield from self.reach(partial(on_handle, 0), aslant, CLOSED, steps=grasp.closing)
        while True:
            angle = float(turned[0])
            pulling = (angle > grasp.unlatched or hinge[0] > 0.03) and hinge[0] < _OPEN_ENOUGH
            pull = 0.06 if pulling else 0.0
            rolled = Rotation.from_euler("y", -grasp.follow * angle) * aslant
            yield from self.reach(
                partial(on_handle, min(angle + grasp.lead, 1.5), pull), rolled, CLOSED, steps=1
            )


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
