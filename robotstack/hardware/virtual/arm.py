"""This module builds an arm of nine motors, set up as in one of the ALOHA kits, and monitors it.

Its figures are kept apart from the driver's, to test the driver against.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from robotstack.core.robot import GripperRange
from robotstack.hardware.config import ArmConfig, Side
from robotstack.hardware.virtual.bus import Bus
from robotstack.hardware.virtual.motor import MODELS, Motor, Shaft

FINGER_CLOSED = 0.01844
"""Metres from the centre at which the fingers of gym-aloha's model touch."""

MOTOR_JOINTS = (0, 1, 1, 2, 2, 3, 4, 5, 6)
"""The joint that each motor turns, in the order of their IDs."""
_SHADOWS = {3: 2, 5: 4}  # the second motors of the shoulder and the elbow, and whose goals they take
GRIPPER = 6
_BASES = {"left": (-0.469, 0.5, 0.0), "right": (0.469, 0.5, math.pi)}  # x, y and yaw in the scene

_EEPROM = {"baud_rate": 3, "return_delay_time": 0, "velocity_limit": 131}  # of every motor
# Model, Drive Mode, and the least and greatest goal.
_FOLLOWER_MOTORS = (
    ("XM540-W270", 0, 0, 4095),
    ("XM540-W270", 1, 841, 2867),
    ("XM540-W270", 0, 841, 2867),
    ("XM540-W270", 1, 898, 3094),
    ("XM540-W270", 0, 898, 3094),
    ("XM540-W270", 0, 0, 4095),
    ("XM540-W270", 1, 830, 3504),
    ("XM430-W350", 0, 0, 4095),
    ("XM430-W350", 0, 0, 4095),
)
_LEADER_MOTORS = (
    ("XM430-W350", 0, 0, 4095),
    ("XM430-W350", 0, 819, 3345),
    ("XM430-W350", 1, 819, 3345),
    ("XM430-W350", 0, 648, 3094),
    ("XM430-W350", 1, 648, 3094),
    ("XM430-W350", 0, 0, 4095),
    ("XM430-W350", 1, 910, 3447),
)


@dataclass(frozen=True)
class VirtualKit:
    follower_model: str
    leader_model: str
    follower_gripper: GripperRange
    leader_gripper: GripperRange
    follower_rest: tuple[float, ...]
    """Where the arm lies without torque."""
    leader_rest: tuple[float, ...]
    leader_hand_motors: tuple[str, str]
    """The motors of the wrist's rotation and of the gripper."""
    horn: float
    rod: float
    finger_travel: float
    base_height: float = 0.0
    wrist_cameras: bool = False
    """Whether a D405 stands on each follower's gripper."""

    def finger_at(self, horn: float) -> float:
        """Return a finger's metres from the centre, in gym-aloha's model, at this angle of the horn."""
        closed = self._slider(self.follower_gripper.closed)
        opened = self._slider(self.follower_gripper.open)
        return FINGER_CLOSED + self.finger_travel * (self._slider(horn) - closed) / (opened - closed)

    def _slider(self, angle: float) -> float:
        return self.horn * math.sin(angle) + math.sqrt(self.rod**2 - (self.horn * math.cos(angle)) ** 2)


KITS = {
    "aloha1": VirtualKit(
        follower_model="vx300s",
        leader_model="wx250s",
        follower_gripper=GripperRange(closed=-0.6213, open=1.4910),
        leader_gripper=GripperRange(closed=-0.6842, open=0.3083),
        follower_rest=(0.0, -1.85, 1.58, 0.0, 0.8, 0.0),  # with the forearm lying on the upper arm
        leader_rest=(0.0, -1.80, 1.55, 0.0, 0.8, 0.0),
        leader_hand_motors=("XL430-W250", "XL430-W250"),
        horn=0.022,
        rod=0.036,
        finger_travel=0.03945,
    ),
    "aloha2": VirtualKit(
        follower_model="aloha_vx300s",
        leader_model="aloha_wx250s",
        follower_gripper=GripperRange(closed=0.6197, open=1.6214),
        leader_gripper=GripperRange(closed=-0.0552, open=0.8298),
        # Trossen's, which the firmware would refuse as a goal. At its elbow of 1.7 the model's links overlap.
        follower_rest=(0.0, -2.05, 1.58, 0.0, -2.0, 0.0),
        leader_rest=(0.0, -1.88, 1.6, 0.0, -1.6, 0.0),
        leader_hand_motors=("XM430-W350", "XC430-W150"),
        horn=0.0275,
        rod=0.035,
        finger_travel=0.035,
        base_height=0.02,
        wrist_cameras=True,
    ),
}


class Arm:
    """An arm starts at rest, without torque."""

    def __init__(self, side: Side, follower: bool, harsh: bool, kit: str = "aloha1") -> None:
        self.side, self.follower = side, follower
        self.name = f"{'follower' if follower else 'leader'}_{side}"
        self._kit = built = KITS[kit]
        if follower:
            self.model, self.gripper, rest = built.follower_model, built.follower_gripper, built.follower_rest
            motors = list(_FOLLOWER_MOTORS)
        else:
            self.model, self.gripper, rest = built.leader_model, built.leader_gripper, built.leader_rest
            motors = [*_LEADER_MOTORS, *((model, 0, 0, 4095) for model in built.leader_hand_motors)]
        self.shafts = [Shaft(angle) for angle in (*rest, self.gripper.open)]
        self.motors = []
        for index, (model, drive_mode, least, greatest) in enumerate(motors):
            joint = MOTOR_JOINTS[index]
            eeprom = {
                "id": index + 1,
                "drive_mode": drive_mode,
                "secondary_id": _SHADOWS.get(index + 1, 255),
                "min_position_limit": least,
                "max_position_limit": greatest,
            }
            if follower and joint == GRIPPER:
                eeprom |= {"operating_mode": 5, "current_limit": 200}
            self.motors.append(Motor(MODELS[model], self.shafts[joint], harsh, _EEPROM | eeprom))
        self.bus = Bus(self.motors)
        self.find_drivers()

    @property
    def angles(self) -> list[float]:
        """Return the six joints, then the gripper's horn."""
        return [shaft.angle for shaft in self.shafts]

    def config(self, port: str) -> ArmConfig:
        """Describe the arm as a rig file does."""
        if not self.follower:
            return ArmConfig("leader", self.side, self.model, port)
        x, y, yaw = _BASES[self.side]
        return ArmConfig("follower", self.side, self.model, port, (x, y, self._kit.base_height), yaw)

    def find_drivers(self) -> None:
        """Note for each joint a motor that is holding it, or None if it is limp."""
        self.drivers: list[Motor | None] = [None] * len(self.shafts)
        for joint, motor in zip(MOTOR_JOINTS, self.motors, strict=True):
            if not self.drivers[joint] and motor.stiffness:
                self.drivers[joint] = motor


class ArmMonitor:
    """A monitor records what really happened to an arm, whatever the driver believes, for tests to judge."""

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
