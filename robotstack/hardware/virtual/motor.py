"""This module emulates a motor's firmware: what it accepts, what it reports, and where it pulls its joint."""

import math
import random
import struct
from dataclasses import dataclass

from robotstack.hardware.virtual.control_table import (
    HARDWARE_ERRORS,
    INDIRECT_DATA,
    RAM_START,
    REGISTER_AT,
    REGISTERS,
    TABLE_BYTES,
    ControlTable,
    Model,
    Quirks,
)
from robotstack.hardware.virtual.protocol import ALERT, Error

TURN = 4096
TICKS_PER_RADIAN = TURN / math.tau
VELOCITY_UNIT = 0.229 * math.tau / 60  # rad/s
ACCELERATION_UNIT = 214.577 * math.tau / 3600  # rad/s^2
FULL_PWM = 885
FULL_POWER_ERROR = 0.217
"""Radians from the setpoint at which the PWM is full, at the factory's gain."""
WATCHDOG_UNIT = 0.02  # s
OVERLOAD_SECONDS = 3.0
"""How long a motor bears a stall. The real figure is not published."""

_REVERSE, _TIME_BASED_PROFILE, _TORQUE_ON_AT_GOAL = 0x01, 0x04, 0x08
_POSITION, _EXTENDED_POSITION, _CURRENT_BASED_POSITION = 3, 4, 5
_GOAL_LIMITS = {"goal_pwm": "pwm_limit", "goal_current": "current_limit", "goal_velocity": "velocity_limit"}
_SENSED = struct.Struct("<HBxhhii4xi")  # from Realtime Tick to Position Trajectory
_PRESENT_POSITION = REGISTERS["present_position"].address


class Profile:
    """A goal becomes a step with no limit, a rectangle with a speed limit, and a trapezoid with both limits.

    A new goal takes over at the trajectory's present position and velocity (the manual's velocity override).
    """

    def __init__(self, position: float) -> None:
        self.position, self.velocity = position, 0.0
        self.max_speed = self.max_acceleration = math.inf

    def advance(self, goal: float, seconds: float) -> float:
        """Move on towards the goal, and return the new position."""
        remaining = goal - self.position
        speed = min(self.max_speed, abs(remaining) / seconds)
        if self.max_acceleration == math.inf:
            self.velocity = math.copysign(speed, remaining)
        else:
            speed = min(speed, math.sqrt(2 * self.max_acceleration * abs(remaining)))
            change = self.max_acceleration * seconds
            wanted = math.copysign(speed, remaining)
            self.velocity = min(max(wanted, self.velocity - change), self.velocity + change)
        self.position += self.velocity * seconds
        return self.position


@dataclass
class Shaft:
    """A shaft is a joint, which one motor or two turn. The body that it belongs to keeps it up to date."""

    angle: float
    velocity: float = 0.0
    peak_speed: float = 0.0
    """The top speed during the body's last advance, unless a hand moved it."""


class Motor:
    def __init__(
        self, model: Model, shaft: Shaft, quirks: Quirks, mirrored: bool = False, **eeprom: int
    ) -> None:
        """`mirrored` means that it is mounted so that its horn turns against the joint."""
        self.shaft, self.quirks, self.mirrored = shaft, quirks, mirrored
        self.table = ControlTable()
        self.set_model(model)
        for name, value in eeprom.items():
            self.table[name] = value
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

    def set_model(self, model: Model) -> None:
        self.model = model
        self.table["model_number"] = model.number
        self.table["current_limit"] = model.max_current or 0

    def boot(self, now: float) -> None:
        self.table.restore_from(RAM_START)
        self.awake_at = now + self.quirks.boot_seconds
        self.last_packet = now
        self._stalled_since: float | None = None
        self._turns = 0
        self._enter_mode()
        self._fold()
        self._hold()

    @property
    def powered(self) -> bool:
        return bool(self.table["torque_enable"])

    @property
    def alert(self) -> int:
        return ALERT if self.table["hardware_error"] else 0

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
        share = self.max_duty
        if self.table["operating_mode"] == _CURRENT_BASED_POSITION and self.model.max_current:
            return min(share, abs(self.table["goal_current"]) / self.model.max_current)
        return share

    @property
    def goal(self) -> float:
        """Return Goal Position as an angle of the joint."""
        return self._angle(self.table["goal_position"])

    @property
    def setpoint(self) -> float:
        """Return the joint angle that the profile has reached on its way to the goal."""
        return self._profile.position

    @property
    def load(self) -> float:
        """Return the torque that it applies to the joint, as a signed share of the stall torque."""
        pull = (self.setpoint - self.shaft.angle) * self.stiffness / FULL_POWER_ERROR
        return math.copysign(min(abs(pull), self.strength), pull)

    @property
    def driven_current(self) -> float:
        """Return milliamperes in the joint's direction, while it controls its current."""
        if not self.powered or self.table["operating_mode"] != 0 or self.table["bus_watchdog"] < 0:
            return 0.0
        return self._scale()[1] * self.table["goal_current"] * 2.69

    def advance(self, seconds: float, steps: int = 1) -> list[float]:
        """Run the profile for some steps of this length. Returns the setpoint after each."""
        goal, profile = self.goal, self._profile
        if abs(goal - profile.position) < 1e-9 and not profile.velocity:
            return [goal] * steps
        return [profile.advance(goal, seconds) for _ in range(steps)]

    def lie(self, offset: float, reads: int | None = None) -> None:
        """Add radians to Present Position, in so many reads or in all. The controller knows the truth."""
        self._lie_ticks = round(offset * TICKS_PER_RADIAN)
        self._lies_left = math.inf if reads is None else reads

    def read(self, address: int, size: int, now: float) -> tuple[int, bytes]:
        if address + size > TABLE_BYTES:
            return Error.ACCESS, b""
        self._sense(now)
        if address <= _PRESENT_POSITION < address + size:
            self._lies_left -= 1
        memory = self.table.memory
        if address + size <= INDIRECT_DATA:
            return Error.NONE, bytes(memory[address : address + size])
        return Error.NONE, bytes(memory[self.table.resolve(a)] for a in range(address, address + size))

    def write(self, address: int, data: bytes, now: float, by_secondary_id: bool = False) -> int:
        """Apply all of a write or none of it, and return the error code."""
        if address + len(data) > TABLE_BYTES:
            return Error.ACCESS
        written = {self.table.resolve(address + i): byte for i, byte in enumerate(data)}
        if not written.keys() <= REGISTER_AT.keys():
            return Error.ACCESS
        values = {}
        for name in dict.fromkeys(REGISTER_AT[a] for a in written):
            register = REGISTERS[name]
            span = range(register.address, register.address + register.size)
            if register.address < RAM_START and (self.powered or by_secondary_id):
                return Error.ACCESS
            if not all(a in written for a in span):
                return Error.DATA_LENGTH
            values[name] = int.from_bytes([written[a] for a in span], "little", signed=register.signed)
        error = next(filter(None, (self._refusal(name, value) for name, value in values.items())), Error.NONE)
        if "goal_position" in values:
            self.written_goal = (self._angle(values["goal_position"]), not error)
        if not error:
            for name, value in values.items():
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
        table, valid = self.table, REGISTERS[name].valid
        if valid is None or (name in ("current_limit", "goal_current") and self.model.max_current is None):
            return Error.ACCESS
        if (
            value not in valid
            or (name == "operating_mode" and value not in self.model.modes)
            or (name == "current_limit" and value > (self.model.max_current or 0))
            or (name.startswith("goal_") and table["bus_watchdog"] < 0)
        ):
            return Error.DATA_RANGE
        if name in _GOAL_LIMITS and abs(value) > table[_GOAL_LIMITS[name]]:
            return Error.DATA_LIMIT
        if (
            name == "goal_position"
            and table["operating_mode"] == _POSITION
            and not table["min_position_limit"] <= value <= table["max_position_limit"]
        ):
            return self.quirks.goal_limit_error
        return Error.NONE

    def _store(self, name: str, value: int) -> None:
        if name == "torque_enable" and value:
            self._power_on()
        elif name == "goal_position":
            if self.table["drive_mode"] & _TORQUE_ON_AT_GOAL:
                self._power_on()
            self.table[name] = value
            self._limit_profile()
        elif name == "operating_mode":
            self.table[name] = value
            self._enter_mode()
        else:
            self.table[name] = value

    def _power_on(self) -> None:
        if self.powered or self._shut_down:
            return
        self.table["torque_enable"] = 1
        if self.table["operating_mode"] == _POSITION:
            self._fold()
        if not self.quirks.jumps_to_old_goal:
            self._hold()
        self._profile = Profile(self.shaft.angle)
        self._limit_profile()

    def _enter_mode(self) -> None:
        table = self.table
        for name in ("position_p_gain", "position_i_gain", "position_d_gain"):
            table[name] = REGISTERS[name].factory
        table["profile_velocity"] = table["profile_acceleration"] = 0
        table["goal_pwm"], table["goal_current"] = table["pwm_limit"], table["current_limit"]
        if table["operating_mode"] == _POSITION:
            self._fold()

    def _hold(self) -> None:
        self.table["goal_position"] = self._position()
        self._profile = Profile(self.shaft.angle)

    def _limit_profile(self) -> None:
        """The profile's registers count as they are when a goal arrives. Zero means no limit."""
        velocity, acceleration = self.table["profile_velocity"], self.table["profile_acceleration"]
        profile = self._profile
        profile.max_speed = profile.max_acceleration = math.inf
        if velocity and self.table["drive_mode"] & _TIME_BASED_PROFILE:
            ramp = min(acceleration, velocity / 2) / 1000  # both are in ms
            profile.max_speed = abs(self.goal - profile.position) / (velocity / 1000 - ramp)
            if ramp and profile.max_speed:
                profile.max_acceleration = profile.max_speed / ramp
        elif velocity:
            profile.max_speed = velocity * VELOCITY_UNIT
            if acceleration:
                profile.max_acceleration = acceleration * ACCELERATION_UNIT

    def _fold(self) -> None:
        self._turns += self._position() // TURN

    def _scale(self) -> tuple[int, int]:
        """Return Present Position at a joint angle of zero, and 1 or -1 as it rises or falls with it."""
        table = self.table
        reversed_ = bool(table["drive_mode"] & _REVERSE)
        offset = table["homing_offset"]
        if table["operating_mode"] == _POSITION and abs(offset) > TURN // 4:
            offset = 0
        if reversed_ and self.quirks.reversal_negates_homing_offset:
            offset = -offset
        zero = TURN // 2 + offset + (-self.misalignment if reversed_ else self.misalignment)
        return zero - self._turns * TURN, 1 if reversed_ == self.mirrored else -1

    def _position(self) -> int:
        zero, sign = self._scale()
        return zero + sign * round(self.shaft.angle * TICKS_PER_RADIAN)

    def _angle(self, position: int) -> float:
        zero, sign = self._scale()
        return sign * (position - zero) / TICKS_PER_RADIAN

    def _sense(self, now: float) -> None:
        zero, sign = self._scale()
        position = zero + sign * round(self.shaft.angle * TICKS_PER_RADIAN)
        if self._lies_left > 0:
            position += self._lie_ticks
        if self.backlash:
            position += self._random.randint(-self.backlash, self.backlash)
        load, speed = sign * self.load, round(sign * self.shaft.velocity / VELOCITY_UNIT)
        _SENSED.pack_into(
            self.table.memory,
            REGISTERS["realtime_tick"].address,
            int(now * 1000) % 32768,
            abs(speed) > 10,
            round(load * FULL_PWM),
            round(load * (self.model.max_current or 1000)),  # Present Load, in 0.1 %, without a sensor
            speed,
            position,
            zero + sign * round(self.setpoint * TICKS_PER_RADIAN),
        )
