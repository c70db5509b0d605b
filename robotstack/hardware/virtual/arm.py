"""This module builds an arm of nine motors, set up as in one of the ALOHA kits.

Its figures are kept apart from the driver's, to test the driver against.
"""

import math
from dataclasses import dataclass

from robotstack.core.robot import GripperRange
from robotstack.hardware.config import ArmConfig, Side
from robotstack.hardware.virtual.bus import Bus
from robotstack.hardware.virtual.control_table import MODELS
from robotstack.hardware.virtual.motor import Motor, Shaft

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
