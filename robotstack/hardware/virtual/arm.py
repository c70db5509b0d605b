"""The nine motors of a ViperX follower or a WidowX leader, set up as in an ALOHA 1."""

import math

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.calibration import GripperRange
from robotstack.hardware.virtual.bus import Bus
from robotstack.hardware.virtual.control_table import MODELS
from robotstack.hardware.virtual.motor import Motor, Shaft
from robotstack.hardware.virtual.quirks import Quirks

MOTOR_JOINTS = (0, 1, 1, 2, 2, 3, 4, 5, 6)
"""The joint that each motor turns, in the order of their IDs."""
MOTOR_NAMES = (*ARM_JOINTS[:2], "shoulder_shadow", "elbow", "elbow_shadow", *ARM_JOINTS[3:])
GRIPPER = 6
START_POSE = (0.0, -0.96, 1.16, 0.0, -0.3, 0.0)
FOLLOWER_GRIPPER = GripperRange(closed=-0.6213, open=1.4910)
LEADER_GRIPPER = GripperRange(closed=-0.6842, open=0.3083)

_FOLLOWER_REST = (0.0, -1.85, 1.55, 0.0, 0.8, 0.0, FOLLOWER_GRIPPER.open)
_LEADER_REST = (0.0, -1.80, 1.55, 0.0, 0.8, 0.0, LEADER_GRIPPER.open)

# Model, Drive Mode, and the least and greatest goal.
FOLLOWER_MOTORS = (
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
    ("XL430-W250", 0, 0, 4095),
    ("XL430-W250", 0, 0, 4095),
)


class Arm:
    """It starts at rest, without torque."""

    def __init__(self, side: str, follower: bool, quirks: Quirks) -> None:
        self.side, self.follower = side, follower
        self.name = f"{'follower' if follower else 'leader'}_{side}"
        self.gripper = FOLLOWER_GRIPPER if follower else LEADER_GRIPPER
        self.shafts = [Shaft(angle) for angle in (_FOLLOWER_REST if follower else _LEADER_REST)]
        self.motors = [
            Motor(
                MODELS[model],
                self.shafts[MOTOR_JOINTS[index]],
                quirks,
                mirrored=bool(drive_mode),
                id=index + 1,
                baud_rate=3,
                return_delay_time=0,
                drive_mode=drive_mode,
                secondary_id=index if MOTOR_NAMES[index].endswith("shadow") else 255,
                velocity_limit=131,
                min_position_limit=least,
                max_position_limit=greatest,
            )
            for index, (model, drive_mode, least, greatest) in enumerate(
                FOLLOWER_MOTORS if follower else _LEADER_MOTORS
            )
        ]
        if follower:
            gripper = self.motors[-1]
            gripper.table["operating_mode"], gripper.table["current_limit"] = 5, 200
            gripper.boot(-math.inf)
        self.bus = Bus(self.motors, quirks)

    @property
    def angles(self) -> list[float]:
        """The six joints, then the gripper's horn."""
        return [shaft.angle for shaft in self.shafts]

    def drivers(self) -> list[Motor | None]:
        """For each joint, a motor that is holding it, or None if it is limp."""
        drivers: list[Motor | None] = [None] * len(self.shafts)
        for joint, motor in zip(MOTOR_JOINTS, self.motors, strict=True):
            if not drivers[joint] and motor.stiffness:
                drivers[joint] = motor
        return drivers
