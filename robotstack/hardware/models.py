"""This module describes an ALOHA's arms, after Interbotix's motor configurations and URDFs."""

from dataclasses import dataclass, replace
from typing import Literal

Role = Literal["follower", "leader"]
Pose = tuple[float, float, float, float, float, float]
"""Waist, shoulder, elbow, forearm roll, wrist angle and wrist rotation, in radians."""

START_POSE: Pose = (0.0, -0.96, 1.16, 0.0, -0.3, 0.0)

GRIPPER_ID = 9
XM430, XL430, XC430, XM540 = 1020, 1060, 1070, 1120
MOTOR_NAMES = {XM430: "XM430-W350", XL430: "XL430-W250", XC430: "XC430-W150", XM540: "XM540-W270"}


@dataclass(frozen=True)
class Motor:
    id: int
    joint: str
    models: tuple[int, ...]
    """The model numbers that the kits ship in this place."""
    reverse: bool = False
    ticks: tuple[int, int] = (0, 4095)
    """The firmware's position limits."""
    shadows: int | None = None
    """The ID of the motor with which this one shares a joint, and whose goals it takes."""


@dataclass(frozen=True)
class ArmModel:
    role: Role
    motors: tuple[Motor, ...]
    low: Pose
    high: Pose
    rest: Pose
    """Folded, so that the arm lies still without torque."""
    horn: float
    """The radius of the gripper's horn, in metres."""
    rod: float
    """The length of the rod from the horn to a finger, in metres."""
    finger_travel: float = 0.0395
    """How far each of a follower's fingers moves, in metres."""
    wrist_camera: bool = False
    """Whether a D405 stands on a follower's gripper."""


_PI = 3.14
"""Just short of pi, which would be the illegal tick 4096."""

_VIPERX = ArmModel(
    role="follower",
    motors=(
        Motor(1, "waist", (XM540,)),
        Motor(2, "shoulder", (XM540,), True, (841, 2867)),
        Motor(3, "shoulder_shadow", (XM540,), False, (841, 2867), shadows=2),
        Motor(4, "elbow", (XM540,), True, (898, 3094)),
        Motor(5, "elbow_shadow", (XM540,), False, (898, 3094), shadows=4),
        Motor(6, "forearm_roll", (XM540,)),
        Motor(7, "wrist_angle", (XM540,), True, (830, 3504)),
        Motor(8, "wrist_rotate", (XM430,)),
        Motor(9, "gripper", (XM430,)),
    ),
    # The URDF's limits, rounded inwards, so that the nearest tick is within them too.
    low=(-_PI, -1.85, -1.762, -_PI, -1.867, -_PI),
    high=(_PI, 1.256, 1.605, _PI, 2.234, _PI),
    rest=(0.0, -1.85, 1.55, 0.0, 0.8, 0.0),
    horn=0.022,
    rod=0.036,
)

_WIDOWX = ArmModel(
    role="leader",
    motors=(
        Motor(1, "waist", (XM430,)),
        Motor(2, "shoulder", (XM430,), False, (819, 3345)),
        Motor(3, "shoulder_shadow", (XM430,), True, (819, 3345), shadows=2),
        Motor(4, "elbow", (XM430,), False, (648, 3094)),
        Motor(5, "elbow_shadow", (XM430,), True, (648, 3094), shadows=4),
        Motor(6, "forearm_roll", (XM430,)),
        Motor(7, "wrist_angle", (XM430,), True, (910, 3447)),
        Motor(8, "wrist_rotate", (XL430, XM430)),
        Motor(9, "gripper", (XL430, XC430)),
    ),
    low=(-_PI, -1.884, -2.146, -_PI, -1.745, -_PI),
    high=(_PI, 1.989, 1.605, _PI, 2.146, _PI),
    rest=(0.0, -1.8, 1.55, 0.0, 0.8, 0.0),
    horn=0.014,
    rod=0.024,
)

# Trossen's sleep pose for the follower, (0, -2.05, 1.7, 0, -2, 0), is beyond the firmware's limits, so no
# goal reaches it. This is the nearest that is allowed. Once released, the arm settles the rest of the way.
_ALOHA_2_FOLLOWER_REST: Pose = (0.0, -1.85, 1.6, 0.0, -1.86, 0.0)

MODELS = {
    "vx300s": _VIPERX,
    "wx250s": _WIDOWX,
    "aloha_vx300s": replace(
        _VIPERX, rest=_ALOHA_2_FOLLOWER_REST, horn=0.0275, rod=0.035, finger_travel=0.035, wrist_camera=True
    ),
    "aloha_wx250s": replace(_WIDOWX, rest=(0.0, -1.88, 1.6, 0.0, -1.6, 0.0), horn=0.02, rod=0.02),
}
