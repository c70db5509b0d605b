"""This module records what really happened to an arm, whatever the driver believes, for tests to judge."""

import math
from collections import deque
from typing import Any

import numpy as np

from robotstack.hardware.virtual.arm import MOTOR_JOINTS, Arm


class ArmMonitor:
    def __init__(self, arm: Arm) -> None:
        self._arm = arm
        self._held: list[float | None] = [None] * len(arm.shafts)  # each joint's goal, while it has torque
        self.goals: deque[tuple[float, ...]] = deque(maxlen=30_000)  # ten minutes at 50 Hz
        """For each packet that wrote any: its time, how many were refused, and 7 angles, NaN if unwritten."""
        self.clear()

    def clear(self) -> None:
        joints = len(self._arm.shafts)
        self._origin, self._dropped_at = self._arm.angles, self._arm.angles
        self._fall, self._jump, self._drift, self._top_speed = ([0.0] * joints for _ in range(4))
        self._torque_cuts = [0] * joints
        self.unsupported = False  # whether a leader would have fallen, had it any physics to fall with
        self.goals.clear()

    def record_motors(self, now: float) -> None:
        """Call this whenever a goal or a torque may have changed."""
        goals, refused = [math.nan] * len(self._held), 0
        for joint, motor in zip(MOTOR_JOINTS, self._arm.motors, strict=True):
            if motor.written_goal:
                angle, accepted = motor.written_goal
                goals[joint] = angle if math.isnan(goals[joint]) else goals[joint]
                refused += not accepted
                motor.written_goal = None
        if not all(map(math.isnan, goals)):
            self.goals.append((now, refused, *goals))

        for joint, (shaft, driver) in enumerate(zip(self._arm.shafts, self._arm.drivers, strict=True)):
            before = self._held[joint]
            if driver:
                step = abs(driver.goal - (shaft.angle if before is None else before))
                self._jump[joint] = max(self._jump[joint], step)
                if before is None:
                    shaft.peak_speed = 0.0
            elif before is not None:
                self._torque_cuts[joint] += 1
                self._dropped_at[joint] = shaft.angle
            self._held[joint] = driver.goal if driver else None

    def record_motion(self) -> None:
        for joint, shaft in enumerate(self._arm.shafts):
            self._drift[joint] = max(self._drift[joint], abs(shaft.angle - self._origin[joint]))
            if self._held[joint] is not None:
                self._top_speed[joint] = max(self._top_speed[joint], shaft.peak_speed)
            elif self._arm.follower:
                self._fall[joint] = max(self._fall[joint], abs(shaft.angle - self._dropped_at[joint]))

    def report(self, goals: bool) -> dict[str, Any]:
        """Report on each joint. `speed` is its peak under power, in rad/s."""
        currents = [motor.driven_current for motor in self._arm.motors]
        return {
            "angles": self._arm.angles,
            "torque": [goal is not None for goal in self._held],
            "goal": [math.nan if goal is None else goal for goal in self._held],
            "fall": self._fall,
            "unsupported": self.unsupported,
            "jump": self._jump,
            "drift": self._drift,
            "speed": self._top_speed,
            "torque_cuts": self._torque_cuts,
            "current": np.bincount(MOTOR_JOINTS, currents).tolist(),
            "corrupted": self._arm.bus.corrupted,
            "goals": list(self.goals) if goals else [],
        }
