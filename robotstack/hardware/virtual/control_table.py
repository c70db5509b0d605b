"""This module describes the Dynamixel X series: its models, and those registers that the driver uses."""

from dataclasses import dataclass

RAM_START, TABLE_BYTES = 64, 147
BAUD_RATES = (9600, 57_600, 115_200, 1_000_000, 2_000_000, 3_000_000, 4_000_000)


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
