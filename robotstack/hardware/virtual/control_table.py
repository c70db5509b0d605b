"""This module describes the Dynamixel X series: its registers, its models and its undocumented quirks."""

from dataclasses import dataclass

RAM_START = 64
INDIRECT_ADDRESSES, INDIRECT_DATA, INDIRECT_COUNT = 168, 224, 28
TABLE_BYTES = INDIRECT_DATA + INDIRECT_COUNT
BAUD_RATES = (9600, 57_600, 115_200, 1_000_000, 2_000_000, 3_000_000, 4_000_000)
HARDWARE_ERRORS = {"voltage": 0x01, "overheat": 0x04, "encoder": 0x08, "electrical": 0x10, "overload": 0x20}


@dataclass(frozen=True)
class Register:
    address: int
    size: int
    valid: range | None = None
    """What may be written; None for a read-only register."""
    factory: int = 0
    signed: bool = False


def _up_to(limit: int) -> range:
    return range(limit + 1)


def _within(limit: int) -> range:
    return range(-limit, limit + 1)


REGISTERS = {
    "model_number": Register(0, 2),
    "firmware": Register(6, 1, factory=45),
    "id": Register(7, 1, _up_to(252), 1),
    "baud_rate": Register(8, 1, range(len(BAUD_RATES)), 1),
    "return_delay_time": Register(9, 1, _up_to(254), 250),
    "drive_mode": Register(10, 1, _up_to(15)),
    "operating_mode": Register(11, 1, _up_to(16), 3),
    "secondary_id": Register(12, 1, _up_to(255), 255),
    "homing_offset": Register(20, 4, _within(1_044_479), signed=True),
    "temperature_limit": Register(31, 1, _up_to(100), 80),
    "max_voltage": Register(32, 2, _up_to(160), 160),
    "min_voltage": Register(34, 2, _up_to(160), 95),
    "pwm_limit": Register(36, 2, _up_to(885), 885),
    "current_limit": Register(38, 2, _up_to(2047)),
    "velocity_limit": Register(44, 4, _up_to(1023), 200),
    "max_position_limit": Register(48, 4, _up_to(4095), 4095),
    "min_position_limit": Register(52, 4, _up_to(4095)),
    "shutdown": Register(63, 1, _up_to(63), 0x34),
    "torque_enable": Register(64, 1, _up_to(1)),
    "led": Register(65, 1, _up_to(1)),
    "status_return_level": Register(68, 1, _up_to(2), 2),
    "hardware_error": Register(70, 1),
    "position_d_gain": Register(80, 2, _up_to(16383)),
    "position_i_gain": Register(82, 2, _up_to(16383)),
    "position_p_gain": Register(84, 2, _up_to(16383), 800),
    "bus_watchdog": Register(98, 1, _up_to(127), signed=True),
    "goal_pwm": Register(100, 2, _within(885), signed=True),
    "goal_current": Register(102, 2, _within(2047), signed=True),
    "goal_velocity": Register(104, 4, _within(1023), signed=True),
    "profile_acceleration": Register(108, 4, _up_to(32767)),
    "profile_velocity": Register(112, 4, _up_to(32767)),
    "goal_position": Register(116, 4, _within(1_048_575), signed=True),
    "realtime_tick": Register(120, 2),
    "moving": Register(122, 1),
    "present_pwm": Register(124, 2, signed=True),
    "present_current": Register(126, 2, signed=True),
    "present_velocity": Register(128, 4, signed=True),
    "present_position": Register(132, 4, signed=True),
    "position_trajectory": Register(140, 4, signed=True),
    "input_voltage": Register(144, 2, factory=120),
    "temperature": Register(146, 1, factory=34),
} | {
    f"indirect_address_{i + 1}": Register(
        INDIRECT_ADDRESSES + 2 * i, 2, range(RAM_START, TABLE_BYTES), INDIRECT_DATA + i
    )
    for i in range(INDIRECT_COUNT)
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
    max_current: int | None = None
    """In units of 2.69 mA. None for a model that senses no current, and has no modes based on it."""

    @property
    def modes(self) -> tuple[int, ...]:
        return (1, 3, 4, 16) if self.max_current is None else (0, 1, 3, 4, 5, 16)


MODELS = {
    "XM430-W350": Model(1020, 4.8, 1193),
    "XM540-W270": Model(1120, 3.14, 2047),
    "XL430-W250": Model(1060, 6.4),
    "XC430-W150": Model(1070, 11.1),
}


class ControlTable:
    """A table is a motor's memory, by register name. What the motor senses is written to `memory` alone."""

    def __init__(self) -> None:
        self._values: dict[str, int] = {}
        self.memory = bytearray(TABLE_BYTES)
        self.restore_from(0)

    def __getitem__(self, name: str) -> int:
        return self._values[name]

    def __setitem__(self, name: str, value: int) -> None:
        register = REGISTERS[name]
        data = value.to_bytes(register.size, "little", signed=register.signed)
        self.memory[register.address : register.address + register.size] = data
        self._values[name] = value

    def restore_from(self, address: int) -> None:
        """Give the registers from this address on their factory values."""
        for name, register in REGISTERS.items():
            if register.address >= address:
                self[name] = register.factory

    def resolve(self, address: int) -> int:
        """Return the byte that an address stands for: itself, unless it is indirect data."""
        if address < INDIRECT_DATA:
            return address
        return self[f"indirect_address_{address - INDIRECT_DATA + 1}"]


@dataclass(frozen=True)
class Quirks:
    """Quirks are what motors do where their manual is silent. The defaults are the harder on a driver."""

    jumps_to_old_goal: bool = True
    """At torque-on the motor heads for the last goal written, rather than staying where it is."""
    silence_ends_sync_read: bool = True
    """The motors listed after a silent one wait for it, and never answer."""
    reboot_follows_secondary_id: bool = True
    watchdog_needs_own_id: bool = True
    """Only packets that address the motor feed its watchdog, rather than any packet on the bus."""
    reversal_negates_homing_offset: bool = True
    goal_limit_error: int = 4
    """The error code for a goal outside the position limits: 4 (data range) or 6 (data limit)."""
    boot_seconds: float = 0.9


QUIRKS = {
    "harsh": Quirks(),
    "lenient": Quirks(
        jumps_to_old_goal=False,
        silence_ends_sync_read=False,
        reboot_follows_secondary_id=False,
        watchdog_needs_own_id=False,
        reversal_negates_homing_offset=False,
        goal_limit_error=6,
        boot_seconds=0.1,
    ),
}
