"""What a driver provides for one arm. Arrays have seven values: six joints, then the gripper's horn."""

from pkgutil import resolve_name
from typing import Literal, NamedTuple, Protocol

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.errors import require_extra
from robotstack.hardware.config import ArmConfig, RigConfig

Part = Literal["all", "joints", "gripper"]
GRIPPER = 6
REST_TOLERANCE = 0.25
"""Radians. The kits' rest poses differ by 0.2."""

_DRIVERS = {
    "dynamixel": "robotstack.hardware.dynamixel.arm:DynamixelArm",
    "interbotix": "robotstack.hardware.interbotix:InterbotixArm",
}


class ArmState(NamedTuple):
    position: np.ndarray
    """Radians."""
    velocity: np.ndarray
    """Radians a second."""
    effort: np.ndarray
    """Milliamperes."""


class Arm(Protocol):
    """Built as `Driver(name, rig, clock)`, which checks the arm, and neither moves nor releases it."""

    name: str
    config: ArmConfig

    @property
    def retries(self) -> int:
        """How many requests had to be repeated."""

    def request(self) -> None:
        """Ask for the state without waiting, so that several arms can answer at once."""

    def collect(self) -> ArmState:
        """The answer to `request`. A motor that is silent or has shut down is an error."""

    def engage(self, part: Part = "all") -> np.ndarray:
        """Turn torque on where it is off, without a jump. Returns the goal that the arm now holds."""

    def command(self, goal: np.ndarray) -> None: ...

    def release(self, part: Part = "all") -> None:
        """Turn torque off. The arm falls unless it is at rest or somebody holds it."""

    def close(self) -> None:
        """Disconnect, and leave torque as it is."""


def open_arm(name: str, rig: RigConfig, clock: SystemClock) -> Arm:
    if rig.driver == "dynamixel":
        require_extra("dynamixel_sdk", "hardware")
    return resolve_name(_DRIVERS[rig.driver])(name, rig, clock)


def at_rest(config: ArmConfig, position: np.ndarray) -> bool:
    """Whether the shoulder and the elbow, which carry the weight, are folded."""
    return bool(np.abs(position[1:3] - config.rest_pose[1:3]).max() < REST_TOLERANCE)
