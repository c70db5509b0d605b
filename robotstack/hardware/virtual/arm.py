"""The nine motors of a ViperX follower or a WidowX leader, set up as in an ALOHA."""

import math

from robotstack.core.aloha import ARM_JOINTS
from robotstack.hardware.virtual.bus import Bus
from robotstack.hardware.virtual.control_table import MODELS
from robotstack.hardware.virtual.kits import KITS
from robotstack.hardware.virtual.motor import Motor, Shaft
from robotstack.hardware.virtual.quirks import Quirks

MOTOR_JOINTS = (0, 1, 1, 2, 2, 3, 4, 5, 6)
"""The joint that each motor turns, in the order of their IDs."""
MOTOR_NAMES = (*ARM_JOINTS[:2], "shoulder_shadow", "elbow", "elbow_shadow", *ARM_JOINTS[3:])
GRIPPER = 6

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
)


class Arm:
    """It starts at rest, without torque."""

    def __init__(self, side: str, follower: bool, quirks: Quirks, kit: str = "aloha1") -> None:
        self.side, self.follower = side, follower
        self.name = f"{'follower' if follower else 'leader'}_{side}"
        built = KITS[kit]
        if follower:
            self.model, self.gripper, rest = built.follower_model, built.follower_gripper, built.follower_rest
            motors = list(FOLLOWER_MOTORS)
        else:
            self.model, self.gripper, rest = built.leader_model, built.leader_gripper, built.leader_rest
            motors = [*_LEADER_MOTORS, *((model, 0, 0, 4095) for model in built.leader_hand_motors)]
        self.shafts = [Shaft(angle) for angle in (*rest, self.gripper.open)]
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
            for index, (model, drive_mode, least, greatest) in enumerate(motors)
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
