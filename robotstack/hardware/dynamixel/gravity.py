"""This module has an ALOHA 2 leader carry its own weight, through its motors' currents.

The links' figures are from its URDF, in metres and kg.
"""

import numpy as np

from robotstack.hardware import registers as reg
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.geometry import AXES, link_frames

_GRAVITY = 9.81
OFFSETS = np.array(
    [(0, 0, 0.072), (0, 0, 0.03865), (0.04975, 0, 0.25), (0.175, 0, 0), (0.075, 0, 0), (0.065, 0, 0)]
)
"""Where each joint sits in the link before it."""
MASSES = np.array([0.4809, 0.4897, 0.2073, 0.2529, 0.1561, 0.3847])
"""The mass of the link after each joint. The last is the hand, with its handle, bar and fingers."""
CENTRES = np.array(
    [
        (0, 0, 0.0066),
        (0.0154, 0, 0.1851),
        (0.0836, 0, 0),
        (0.0336, 0.0047, 0),
        (0.0484, 0, 0.0081),
        (0.0408, 0, -0.0054),
    ]
)

_JOINTS = {2: (1, 2), 4: (2, 2), 6: (3, 1), 7: (4, 1)}
"""By main motor: the joint, and how many motors share it. The others bear next to no weight."""
_MOTORS = (2, 3, 4, 5, 6, 7)
_TORQUE_CONSTANT = 0.897e-3 * reg.CURRENT_UNIT
"""N m for each mA, as Trossen's own compensation has it in effect: its constant is 0.897 N m/A for a motor,
and its driver divides by the current's unit twice. The motor's stall figures would give 35% more current."""
_MAX_CURRENT = 900.0  # mA
_WATCHDOG = 25  # x 20 ms. Should this process stall or die, the motors stop, rather than push on.


def gravity_torques(joints: np.ndarray) -> np.ndarray:
    """Return the torque on each of the six joints in N m, on a level base."""
    rotations, origins = (frames[0, 1:] for frames in link_frames(joints[None], (0, 0, 0), 0, OFFSETS))
    moments = MASSES[:, None] * (origins + np.einsum("lij,lj->li", rotations, CENTRES))
    # Each joint carries every link from its own outwards.
    carried_moment, carried_mass = np.cumsum(moments[::-1], axis=0)[::-1], np.cumsum(MASSES[::-1])[::-1]
    levers = carried_moment - carried_mass[:, None] * origins
    axes = np.einsum("lij,lj->li", rotations, AXES)
    return _GRAVITY * (axes[:, 0] * levers[:, 1] - axes[:, 1] * levers[:, 0])


class GravityCompensation:
    def __init__(self, bus: Bus, share: float) -> None:
        """The joints must be limp, since a mode can be changed only then."""
        self._bus, self._share = bus, share
        self._store(reg.OPERATING_MODE, reg.CURRENT_MODE)
        self._store(reg.WATCHDOG, 0)
        self._store(reg.GOAL_CURRENT, 0)  # a change of mode sets it to the limit
        self._store(reg.TORQUE, 1)
        bus.send(reg.WATCHDOG, dict.fromkeys(_MOTORS, _WATCHDOG))

    def update(self, joints: np.ndarray) -> None:
        torques, currents = self._share * gravity_torques(joints), {}
        for motor, (joint, motors) in _JOINTS.items():
            current = min(max(torques[joint] / motors / _TORQUE_CONSTANT, -_MAX_CURRENT), _MAX_CURRENT)
            currents[motor] = round(current / reg.CURRENT_UNIT)
        self._bus.send(reg.GOAL_CURRENT, currents)

    def stop(self) -> None:
        """Leave the joints limp, in position mode."""
        self._store(reg.TORQUE, 0)
        self._store(reg.OPERATING_MODE, reg.POSITION_MODE)

    def _store(self, register: reg.Register, value: int) -> None:
        self._bus.store(register, dict.fromkeys(_MOTORS, value))
