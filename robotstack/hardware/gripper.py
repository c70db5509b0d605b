"""This module converts between a gripper's horn, in radians, and fractions from 0 closed to 1 open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from robotstack.core.messages import RobotstackError
from robotstack.hardware.config import RigConfig

_RANGE_TOLERANCE = 0.3
"""Radians by which a horn may lie outside its calibrated range."""
_FINGER_CLOSED = 0.01844
"""Metres from the centre at which the fingers of the guard's model touch."""
_TROSSEN_CLOSED, _TROSSEN_OPEN = 0.044, 0.0579
"""The finger positions that Trossen's recorder stores as 0 and 1. They fit only the stock linkage."""


@dataclass(frozen=True)
class Linkage:
    """The horn is a crank, and each finger a slider on a rod. Both lengths are in metres."""

    horn: float
    rod: float

    def finger(self, angle: float) -> float:
        """Return each finger's distance from the centre by the vendor's formula, in metres."""
        return self.horn * math.sin(angle) + math.sqrt(self.rod**2 - (self.horn * math.cos(angle)) ** 2)

    def angle(self, finger: float) -> float:
        """Return the angle within a quarter turn of zero. Past that the fingers turn back."""
        finger = min(max(finger, self.rod - self.horn), self.rod + self.horn)
        sine = (self.horn**2 + finger**2 - self.rod**2) / (2 * self.horn * finger)
        return math.asin(min(max(sine, -1.0), 1.0))


class Gripper:
    """This class converts for one arm's gripper, by its rig's calibration and `gripper_action`."""

    def __init__(self, name: str, rig: RigConfig) -> None:
        arm = rig.arms[name]
        self._name = name
        self.range = rig.calibration.grippers[name]
        self._linkage = Linkage(arm.hardware.horn, arm.hardware.rod)
        self._linear = arm.role == "leader" or rig.gripper_action != "opening"
        self._closed = self._linkage.finger(max(self.range.closed, -math.pi / 2))
        self._stroke = self._linkage.finger(min(self.range.open, math.pi / 2)) - self._closed
        self._travel = arm.hardware.finger_travel
        self._qpos_zero, self._qpos_unit = self._closed, self._stroke
        if rig.gripper_action == "trossen":
            self._qpos_zero, self._qpos_unit = _TROSSEN_CLOSED, _TROSSEN_OPEN - _TROSSEN_CLOSED

    def opening(self, angle: float) -> float:
        """Return the gripper's `qpos`. It is not clipped."""
        return (self._linkage.finger(angle) - self._qpos_zero) / self._qpos_unit

    def measured_angle(self, opening: float) -> float:
        """Return the horn's angle that gives this `qpos`."""
        return self._linkage.angle(self._qpos_zero + opening * self._qpos_unit)

    def slide(self, angle: float) -> float:
        """Return where the guard takes a follower's finger to be, in metres from the centre."""
        return _FINGER_CLOSED + self._travel * (self._linkage.finger(angle) - self._closed) / self._stroke

    def opening_speed(self, angle: float, speed: float) -> float:
        step = 1e-4
        return (self.opening(angle + step) - self.opening(angle - step)) / (2 * step) * speed

    def action(self, angle: float) -> float:
        """Return the action that asks for this angle of the horn, or for the nearest within its range."""
        closed, opened = self.range.closed, self.range.open
        if self._linear:
            return _unit((angle - closed) / (opened - closed))
        return _unit(self.opening(min(max(angle, -math.pi / 2), math.pi / 2)))

    def angle(self, action: float) -> float:
        """Return the horn's angle for an action, which is clipped to 0..1."""
        if self._linear:
            return self.range.closed + _unit(action) * (self.range.open - self.range.closed)
        return self._linkage.angle(self._closed + _unit(action) * self._stroke)

    def check(self, angle: float) -> None:
        """Refuse a calibration that the measured angle contradicts."""
        if not self.range.closed - _RANGE_TOLERANCE <= angle <= self.range.open + _RANGE_TOLERANCE:
            raise RobotstackError(
                f"{self._name}'s gripper is at {angle:.2f} rad, out of its calibrated range of "
                f"{self.range.closed:.2f} to {self.range.open:.2f}. Run `robotstack rig calibrate`."
            )


class HasGrippers(Protocol):
    @property
    def grippers(self) -> Sequence[Gripper]:
        """Return the followers' grippers, left before right."""


def _unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)
