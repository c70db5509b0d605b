"""This module emulates an X series motor: what its registers accept and report, and where it pulls."""

import math
import random
from dataclasses import dataclass
from enum import IntEnum

RAM_START, TABLE_BYTES = 64, 147
BAUD_RATES = (9600, 57_600, 115_200, 1_000_000, 2_000_000, 3_000_000, 4_000_000)
TURN = 4096
TICKS_PER_RADIAN = TURN / math.tau
VELOCITY_UNIT = 0.229 * math.tau / 60  # rad/s
ACCELERATION_UNIT = 214.577 * math.tau / 3600  # rad/s^2
FULL_PWM = 885
FULL_POWER_ERROR = 0.217
"""Radians from the setpoint at which the PWM is full, at the factory's gain."""
WATCHDOG_UNIT = 0.02  # s
HARDWARE_ERRORS = {"voltage": 0x01, "overheat": 0x04, "encoder": 0x08, "electrical": 0x10, "overload": 0x20}
OVERLOAD_SECONDS = 3.0
"""How long a motor bears a stall. The real figure is not published."""

_REVERSE, _TIME_BASED_PROFILE, _TORQUE_ON_AT_GOAL = 0x01, 0x04, 0x08
_CURRENT, _VELOCITY, _POSITION, _EXTENDED_POSITION, _CURRENT_BASED_POSITION, _PWM = 0, 1, 3, 4, 5, 16
_GOAL_LIMITS = {"goal_pwm": "pwm_limit", "goal_current": "current_limit"}


@dataclass(frozen=True)
class Register:
    address: int
    size: int
    maximum: int | None = None
    """The greatest magnitude that may be written; None for a read-only register."""
    factory: int = 0
    signed: bool = False


REGISTERS = {
    "model_number": Register(0, 2),
    "firmware": Register(6, 1, factory=45),
    "id": Register(7, 1, 252, factory=1),
    "baud_rate": Register(8, 1, len(BAUD_RATES) - 1, factory=1),
    "return_delay_time": Register(9, 1, 254, factory=250),
    "drive_mode": Register(10, 1, 15),
    "operating_mode": Register(11, 1, 16, factory=3),
    "secondary_id": Register(12, 1, 255, factory=255),
    "homing_offset": Register(20, 4, 1_044_479, signed=True),
    "temperature_limit": Register(31, 1, 100, factory=80),
    "pwm_limit": Register(36, 2, 885, factory=885),
    "current_limit": Register(38, 2, 2047),
    "velocity_limit": Register(44, 4, 1023, factory=200),
    "max_position_limit": Register(48, 4, 4095, factory=4095),
    "min_position_limit": Register(52, 4, 4095),
    "shutdown": Register(63, 1, 63, factory=0x34),
    "torque_enable": Register(64, 1, 1),
    "hardware_error": Register(70, 1),
    "position_p_gain": Register(84, 2, 16383, factory=800),
    "bus_watchdog": Register(98, 1, 127),  # which reads -1 once it has tripped
    "goal_pwm": Register(100, 2, 885, signed=True),
    "goal_current": Register(102, 2, 2047, signed=True),
    "profile_acceleration": Register(108, 4, 32767),
    "profile_velocity": Register(112, 4, 32767),
    "goal_position": Register(116, 4, 1_048_575, signed=True),
    "present_pwm": Register(124, 2, signed=True),
    "present_current": Register(126, 2, signed=True),
    "present_velocity": Register(128, 4, signed=True),
    "present_position": Register(132, 4, signed=True),
    "position_trajectory": Register(140, 4, signed=True),
    "temperature": Register(146, 1, factory=34),
}

REGISTER_AT = {
    register.address + byte: name for name, register in REGISTERS.items() for byte in range(register.size)
}
"""The name of the register that holds each byte."""


@dataclass(frozen=True)
class Model:
    number: int
    free_speed: float
    """rad/s at 12 V."""
    max_current: int = 0
    """In units of 2.69 mA. Zero for a model that senses no current, and has no modes based on it."""


MODELS = {
    "XM430-W350": Model(1020, 4.8, 1193),
    "XM540-W270": Model(1120, 3.14, 2047),
    "XL430-W250": Model(1060, 6.4),
    "XC430-W150": Model(1070, 11.1),
}


class Error(IntEnum):
    NONE = 0
    INSTRUCTION = 2
    CRC = 3
    DATA_RANGE = 4
    DATA_LENGTH = 5
    DATA_LIMIT = 6
    ACCESS = 7


@dataclass
class Shaft:
    """A shaft is a joint, which one motor or two turn. The body that it belongs to keeps it up to date."""

    angle: float
    velocity: float = 0.0
    peak_speed: float = 0.0
    """The top speed during the body's last advance, unless a hand moved it."""


class Motor:
    """Where the manual is silent, a `harsh` motor does what is harder on a driver. Comments say where."""

    def __init__(self, model: Model, shaft: Shaft, harsh: bool, eeprom: dict[str, int]) -> None:
        self.model, self.shaft, self.harsh = model, shaft, harsh
        self.table = {name: register.factory for name, register in REGISTERS.items()}
        self.table |= {"model_number": model.number, "current_limit": model.max_current, **eeprom}
        self._mirrored = bool(self.table["drive_mode"] & _REVERSE)  # its horn turns against the joint
        self.misalignment = 0
        """Ticks by which the horn was fitted off the joint's zero."""
        self.backlash = 0
        """Ticks by which each reading may lie to either side."""
        self._random = random.Random(0)
        self.lie(0.0)
        self.silent = False
        self.written_goal: tuple[float, bool] | None = None
        """The joint angle of the last goal and whether it was accepted, until the monitor takes it."""
        self.boot(-math.inf)

    def boot(self, now: float) -> None:
        self.table |= {name: each.factory for name, each in REGISTERS.items() if each.address >= RAM_START}
        self.awake_at = now + (0.9 if self.harsh else 0.1)  # the manual gives no time
        self.last_packet = now
        self._stalled_since: float | None = None
        self._turns = 0
        self._velocity: float  # of the setpoint
        self._enter_mode()
        self._fold()
        self._hold()

    @property
    def powered(self) -> bool:
        return bool(self.table["torque_enable"])

    @property
    def stiffness(self) -> float:
        """Return the gain as a share of the factory's. Here only the position modes hold anything."""
        holding = self.table["operating_mode"] in (_POSITION, _EXTENDED_POSITION, _CURRENT_BASED_POSITION)
        return self.table["position_p_gain"] / 800 if holding and self.powered else 0.0

    @property
    def max_duty(self) -> float:
        """Return the share of the supply's voltage that Goal PWM leaves, which bounds speed and torque."""
        return abs(self.table["goal_pwm"]) / FULL_PWM

    @property
    def strength(self) -> float:
        """Return the share of the stall torque that the PWM and current settings leave."""
        if self.table["operating_mode"] == _CURRENT_BASED_POSITION and self.model.max_current:
            return min(self.max_duty, abs(self.table["goal_current"]) / self.model.max_current)
        return self.max_duty

    @property
    def goal(self) -> float:
        """Return Goal Position as an angle of the joint."""
        return self._angle(self.table["goal_position"])

    @property
    def load(self) -> float:
        """Return the torque that it applies to the joint, as a signed share of the stall torque."""
        pull = (self.setpoint - self.shaft.angle) * self.stiffness / FULL_POWER_ERROR
        return math.copysign(min(abs(pull), self.strength), pull)

    @property
    def driven_current(self) -> float:
        """Return milliamperes in the joint's direction, while it controls its current."""
        if not self.powered or self.table["operating_mode"] != _CURRENT or self.table["bus_watchdog"] < 0:
            return 0.0
        return self._scale()[1] * self.table["goal_current"] * 2.69

    def advance(self, seconds: float, steps: int = 1) -> list[float]:
        """Move the setpoint towards the goal for some steps of this length, and return it after each.

        A goal becomes a step with no limit, a rectangle with a speed limit, and a trapezoid with both limits.
        A new goal takes over at the present setpoint and its velocity (the manual's velocity override).
        """
        goal, change, setpoints = self.goal, self._max_acceleration * seconds, []
        for _ in range(steps):
            remaining = goal - self.setpoint
            braking = math.sqrt(2 * self._max_acceleration * abs(remaining)) if remaining else 0.0
            wanted = math.copysign(min(self._max_speed, abs(remaining) / seconds, braking), remaining)
            self._velocity = min(max(wanted, self._velocity - change), self._velocity + change)
            self.setpoint += self._velocity * seconds
            setpoints.append(self.setpoint)
        return setpoints

    def lie(self, offset: float, reads: int | None = None) -> None:
        """Add radians to Present Position, in so many reads or in all. The controller knows the truth."""
        self._lie_ticks = round(offset * TICKS_PER_RADIAN)
        self._lies_left = math.inf if reads is None else reads

    def read(self, address: int, size: int) -> tuple[int, bytes]:
        """Return the error code and the data. Gaps between the registers read as zero."""
        span = range(address, address + size)
        if address not in REGISTER_AT or span.stop > TABLE_BYTES:
            return Error.ACCESS, b""
        self._sense()
        if REGISTERS["present_position"].address in span:
            self._lies_left -= 1
        data = bytearray(size)
        for at in span:
            if name := REGISTER_AT.get(at):
                data[at - address] = (self.table[name] >> 8 * (at - REGISTERS[name].address)) & 0xFF
        return Error.NONE, bytes(data)

    def write(self, address: int, data: bytes, by_secondary_id: bool = False) -> int:
        """Write one whole register, and return the error code."""
        name = REGISTER_AT.get(address)
        if name is None or (address < RAM_START and (self.powered or by_secondary_id)):
            return Error.ACCESS
        register = REGISTERS[name]
        if (address, len(data)) != (register.address, register.size):
            return Error.DATA_LENGTH
        value = int.from_bytes(data, "little", signed=register.signed)
        error = self._refusal(name, value)
        if name == "goal_position":
            self.written_goal = (self._angle(value), not error)
        if not error:
            self._store(name, value)
        return error

    def fail(self, fault: int) -> None:
        """Raise a hardware error. One in the Shutdown mask cuts the torque until a reboot."""
        self.table["hardware_error"] |= fault
        if self._shut_down:
            self.table["torque_enable"] = 0

    def supervise(self, now: float, can_overload: bool = True) -> bool:
        """Run the bus watchdog and the overload protection. Returns whether either has just tripped."""
        if not can_overload or abs(self.load) < 0.95 or abs(self.shaft.velocity) > 0.05:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since > OVERLOAD_SECONDS:
            self._stalled_since = None
            self.fail(HARDWARE_ERRORS["overload"])
            return True
        if 0 < self.table["bus_watchdog"] * WATCHDOG_UNIT < now - self.last_packet and self.powered:
            self.table["bus_watchdog"] = -1
            self._hold()
            return True
        return False

    @property
    def _shut_down(self) -> bool:
        return bool(self.table["hardware_error"] & self.table["shutdown"])

    def _refusal(self, name: str, value: int) -> int:
        table, maximum, max_current = self.table, REGISTERS[name].maximum, self.model.max_current
        if maximum is None or (name in ("current_limit", "goal_current") and not max_current):
            return Error.ACCESS
        modes = (_VELOCITY, _POSITION, _EXTENDED_POSITION, _PWM)
        current_modes = (_CURRENT, _CURRENT_BASED_POSITION) if max_current else ()
        if (
            abs(value) > (max_current if name == "current_limit" else maximum)
            or (name == "operating_mode" and value not in (*modes, *current_modes))
            or (name.startswith("goal_") and table["bus_watchdog"] < 0)
        ):
            return Error.DATA_RANGE
        if name in _GOAL_LIMITS and abs(value) > table[_GOAL_LIMITS[name]]:
            return Error.DATA_LIMIT
        limited = name == "goal_position" and table["operating_mode"] == _POSITION
        if limited and not table["min_position_limit"] <= value <= table["max_position_limit"]:
            return Error.DATA_RANGE if self.harsh else Error.DATA_LIMIT  # the manual allows either
        return Error.NONE

    def _store(self, name: str, value: int) -> None:
        if name == "goal_position" and self.table["drive_mode"] & _TORQUE_ON_AT_GOAL:
            self._power_on()
        if name == "torque_enable" and value:
            self._power_on()
        else:
            self.table[name] = value
        if name == "goal_position":
            self._limit_profile()
        elif name == "operating_mode":
            self._enter_mode()

    def _power_on(self) -> None:
        if self.powered or self._shut_down:
            return
        self.table["torque_enable"] = 1
        if self.table["operating_mode"] == _POSITION:
            self._fold()
        self._hold(keep_goal=self.harsh)  # a harsh motor heads for the last goal that was written

    def _enter_mode(self) -> None:
        table = self.table
        table["position_p_gain"] = REGISTERS["position_p_gain"].factory
        table["profile_velocity"] = table["profile_acceleration"] = 0
        table["goal_pwm"], table["goal_current"] = table["pwm_limit"], table["current_limit"]
        if table["operating_mode"] == _POSITION:
            self._fold()

    def _hold(self, keep_goal: bool = False) -> None:
        """Start the profile anew, from where the joint is."""
        if not keep_goal:
            self.table["goal_position"] = self._position(self.shaft.angle)
        self.setpoint, self._velocity = self.shaft.angle, 0.0
        self._limit_profile()

    def _limit_profile(self) -> None:
        """The profile's registers count as they are when a goal arrives. Zero means no limit."""
        velocity, acceleration = self.table["profile_velocity"], self.table["profile_acceleration"]
        self._max_speed = self._max_acceleration = math.inf
        if velocity and self.table["drive_mode"] & _TIME_BASED_PROFILE:
            ramp = min(acceleration, velocity / 2) / 1000  # both are in ms
            self._max_speed = abs(self.goal - self.setpoint) / (velocity / 1000 - ramp)
            if ramp and self._max_speed:
                self._max_acceleration = self._max_speed / ramp
        elif velocity:
            self._max_speed = velocity * VELOCITY_UNIT
            if acceleration:
                self._max_acceleration = acceleration * ACCELERATION_UNIT

    def _fold(self) -> None:
        self._turns += self._position(self.shaft.angle) // TURN

    def _scale(self) -> tuple[int, int]:
        """Return Present Position at a joint angle of zero, and 1 or -1 as it rises or falls with it."""
        table = self.table
        reversed_ = bool(table["drive_mode"] & _REVERSE)
        offset = table["homing_offset"]
        if table["operating_mode"] == _POSITION and abs(offset) > TURN // 4:
            offset = 0
        if reversed_ and self.harsh:  # the manual leaves open whether reversal negates the offset
            offset = -offset
        zero = TURN // 2 + offset + (-self.misalignment if reversed_ else self.misalignment)
        return zero - self._turns * TURN, 1 if reversed_ == self._mirrored else -1

    def _position(self, angle: float) -> int:
        zero, sign = self._scale()
        return zero + sign * round(angle * TICKS_PER_RADIAN)

    def _angle(self, position: int) -> float:
        zero, sign = self._scale()
        return sign * (position - zero) / TICKS_PER_RADIAN

    def _sense(self) -> None:
        table, sign = self.table, self._scale()[1]
        table["present_position"] = self._position(self.shaft.angle)
        if self._lies_left > 0:
            table["present_position"] += self._lie_ticks
        if self.backlash:
            table["present_position"] += self._random.randint(-self.backlash, self.backlash)
        load = sign * self.load
        table["present_pwm"] = round(load * FULL_PWM)
        table["present_current"] = round(load * (self.model.max_current or 1000))  # or Present Load, in 0.1 %
        table["present_velocity"] = round(sign * self.shaft.velocity / VELOCITY_UNIT)
        table["position_trajectory"] = self._position(self.setpoint)
