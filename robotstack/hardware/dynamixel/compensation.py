"""Gravity compensation: a leader's motors control their current, and carry the arm's weight."""

import numpy as np

from robotstack.hardware.dynamixel import registers as reg
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.gravity import gravity_torques

_JOINTS = {2: (1, 2), 4: (2, 2), 6: (3, 1), 7: (4, 1)}
"""By main motor: the joint, and how many motors share it. The others bear next to no weight."""
_MOTORS = (2, 3, 4, 5, 6, 7)
_TORQUE_CONSTANT = 0.897e-3 * reg.CURRENT_UNIT
"""N m for each mA, as Trossen's own compensation has it in effect: its constant is 0.897 N m/A for a motor,
and its driver divides by the current's unit twice. The motor's stall figures would give 35% more current."""
_MAX_CURRENT = 900.0  # mA
_WATCHDOG = 25  # x 20 ms. Should this process stall or die, the motors stop, rather than push on.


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
