"""Two arms bring a peg and a plate with a hole together, each going half the way."""

import numpy as np
from scipy.spatial.transform import Rotation

from robotstack.sim.robosuite.scripting import Actions, Expert, steer

_HOLE = np.array([0.1, 0, 0])  # in the plate's frame


class PegInHole(Expert):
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
            yield np.concatenate(
                [steer(*arm) for arm in zip(self.robot.arms, (move, -move), turns, strict=True)]
            )
