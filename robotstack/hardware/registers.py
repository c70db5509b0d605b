"""This module holds the X series' control table and its units, for both drivers."""

import math
from dataclasses import dataclass

TICKS_PER_TURN = 4096
CENTRE_TICK = 2048
RADIANS_PER_TICK = math.tau / TICKS_PER_TURN
VELOCITY_UNIT = 0.229 * math.tau / 60  # rad/s
CURRENT_UNIT = 2.69  # mA
FULL_PWM = 885
_XM430_FREE_SPEED = 4.8  # rad/s, at full PWM
_LEAST_HAND_PWM = 350  # which still gives the largest grip that is allowed

CURRENT_MODE, POSITION_MODE, CURRENT_BASED_POSITION_MODE = 0, 3, 5
REVERSE_BIT, TIME_BASED_PROFILE_BIT = 0x01, 0x04
NO_SECONDARY_ID = 255
HARDWARE_ERRORS = {
    0x01: "a wrong input voltage",
    0x04: "overheating",
    0x08: "an encoder fault",
    0x10: "an electrical fault",
    0x20: "an overload",
}


@dataclass(frozen=True)
class Register:
    name: str
    address: int
    size: int
    signed: bool = False


MODEL = Register("Model Number", 0, 2)
RETURN_DELAY = Register("Return Delay Time", 9, 1)
DRIVE_MODE = Register("Drive Mode", 10, 1)
OPERATING_MODE = Register("Operating Mode", 11, 1)
SECONDARY_ID = Register("Secondary ID", 12, 1)
HOMING_OFFSET = Register("Homing Offset", 20, 4, signed=True)
TEMPERATURE_LIMIT = Register("Temperature Limit", 31, 1)
PWM_LIMIT = Register("PWM Limit", 36, 2)
CURRENT_LIMIT = Register("Current Limit", 38, 2)
VELOCITY_LIMIT = Register("Velocity Limit", 44, 4)
MAX_POSITION = Register("Max Position Limit", 48, 4)
MIN_POSITION = Register("Min Position Limit", 52, 4)
TORQUE = Register("Torque Enable", 64, 1)
HARDWARE_ERROR = Register("Hardware Error Status", 70, 1)
P_GAIN = Register("Position P Gain", 84, 2)
WATCHDOG = Register("Bus Watchdog", 98, 1, signed=True)
GOAL_PWM = Register("Goal PWM", 100, 2, signed=True)
GOAL_CURRENT = Register("Goal Current", 102, 2, signed=True)
PROFILE_ACCELERATION = Register("Profile Acceleration", 108, 4)
PROFILE_VELOCITY = Register("Profile Velocity", 112, 4)
GOAL_POSITION = Register("Goal Position", 116, 4, signed=True)
PRESENT_PWM = Register("Present PWM", 124, 2, signed=True)
PRESENT_CURRENT = Register("Present Current", 126, 2, signed=True)
PRESENT_POSITION = Register("Present Position", 132, 4, signed=True)
POSITION_TRAJECTORY = Register("Position Trajectory", 140, 4, signed=True)
TEMPERATURE = Register("Present Temperature", 146, 1)

TABLE_BYTES = 147


@dataclass(frozen=True)
class Table:
    """A table holds one motor's registers, as they were at one moment."""

    data: bytes

    def __getitem__(self, register: Register) -> int:
        content = self.data[register.address : register.address + register.size]
        return int.from_bytes(content, "little", signed=register.signed)


def to_ticks(radians: float) -> int:
    return CENTRE_TICK + round(radians / RADIANS_PER_TICK)


def to_radians(ticks: int) -> float:
    return (ticks - CENTRE_TICK) * RADIANS_PER_TICK


def profile_velocity(speed: float, rate_hz: float, time_based: bool) -> int:
    """Return the setting that keeps a motor under this many rad/s.

    A time-based profile cannot limit a speed, so there it spreads each goal over one tick instead.
    """
    return round(1000 / rate_hz) if time_based else math.ceil(speed / VELOCITY_UNIT)


def hand_pwm(speed: float) -> int:
    """Return the Goal PWM that keeps a follower's wrist rotation and gripper under this many rad/s.

    A profile does not slow a joint that slips free of an obstacle, and these two motors are the fast ones.
    """
    return min(max(round(FULL_PWM * speed / _XM430_FREE_SPEED), _LEAST_HAND_PWM), FULL_PWM)


def shortest_turn(ticks: int) -> int:
    """Take out of a difference of positions the whole turns that a motor counts without torque."""
    return (ticks + CENTRE_TICK) % TICKS_PER_TURN - CENTRE_TICK
