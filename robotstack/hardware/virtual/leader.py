"""This module moves a leader, which has no physics: its motors or a hand move it, or it stays put."""

import math
from dataclasses import dataclass

import numpy as np

from robotstack.hardware.virtual.arm import GRIPPER, Arm

_HAND_SPEED = 10.0  # rad/s: a brisk flick
_CARRYING = (1, 2)  # the shoulder and the elbow
_FOLDED = 0.3  # radians from the rest pose


@dataclass(frozen=True)
class HandMotion:
    """A hand moves an arm straight from each of these poses to the next."""

    times: np.ndarray
    poses: np.ndarray
    """times x 7 angles; NaN for a joint that the hand leaves alone."""
    overpowers: bool = False
    """Whether it also moves joints that have torque."""

    def pose(self, now: float) -> list[float]:
        place = float(np.interp(now, self.times, np.arange(len(self.times))))
        before, after = self.poses[int(place)], self.poses[min(int(place) + 1, len(self.times) - 1)]
        return (before + (after - before) * (place % 1)).tolist()


class Leader:
    def __init__(self, arm: Arm, now: float) -> None:
        self.arm = arm
        self.hand_motion: HandMotion | None = None
        self.in_hand_from = self.in_hand_until = math.inf
        """When a hand takes its weight, and when that hand lets go."""
        self._time, self._rest = now, arm.angles

    @property
    def forced(self) -> bool:
        return self.hand_motion is not None and self.hand_motion.overpowers

    def unsupported(self, now: float) -> bool:
        """Return whether a real leader would be falling: it is in the air, with no motor or hand on it."""
        if self.forced or self.in_hand_from <= now < self.in_hand_until or all(self.arm.drivers[:GRIPPER]):
            return False
        return any(abs(self.arm.shafts[joint].angle - self._rest[joint]) > _FOLDED for joint in _CARRYING)

    def reach(self, pose: np.ndarray, start: float, seconds: float, overpowers: bool = False) -> None:
        here = np.where(np.isnan(pose), np.nan, self.arm.angles)
        self.hand_motion = HandMotion(np.array([start, start + seconds]), np.stack([here, pose]), overpowers)

    def advance(self, now: float) -> None:
        elapsed, self._time = now - self._time, now
        if elapsed <= 0:
            return
        motion, travel = self.hand_motion, self.arm.gripper
        held = motion.pose(now) if motion else [math.nan] * len(self.arm.drivers)
        for motor in self.arm.motors:
            if motor.powered:
                motor.advance(elapsed)
        for joint, (shaft, driver) in enumerate(zip(self.arm.shafts, self.arm.drivers, strict=True)):
            by_hand = not math.isnan(held[joint]) and (self.forced or not driver)
            if by_hand:
                target, reach = held[joint], _HAND_SPEED * elapsed
            elif driver:
                target, reach = driver.setpoint, driver.model.free_speed * elapsed
            else:
                target, reach = shaft.angle, 0.0
            if joint == GRIPPER:
                target = min(max(target, travel.closed), travel.open)
            angle = min(max(target, shaft.angle - reach), shaft.angle + reach)
            shaft.angle, shaft.velocity = angle, (angle - shaft.angle) / elapsed
            shaft.peak_speed = 0.0 if by_hand else abs(shaft.velocity)
        if motion and not motion.overpowers and now >= motion.times[-1]:
            self.hand_motion = None
