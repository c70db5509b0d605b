"""This module sets up a limp arm's motors, and aligns each shadow with its main motor."""

from collections.abc import Iterator

from robotstack.core.errors import RobotstackError
from robotstack.hardware import registers as reg
from robotstack.hardware.config import ArmConfig, Limits
from robotstack.hardware.dynamixel import settings
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.models import GRIPPER_ID

_MAX_GAP = 200  # ticks; more than this is a horn on the wrong tooth, which an offset should not hide
_BACKLASH = 6  # ticks by which two motors that are in line can differ, at about 3 each


def require_limp(bus: Bus, arm: ArmConfig) -> None:
    tables = settings.tables_or_diagnosis(bus)
    settings.check_models(bus, arm, tables)
    if any(table[reg.TORQUE] for motor, table in tables.items() if motor != GRIPPER_ID):
        raise RobotstackError(f"{bus.name} has torque, and would fall without it. Run `robotstack rig park`.")


def set_up(bus: Bus, arm: ArmConfig, limits: Limits) -> Iterator[str]:
    """Write every setting that is wrong, and yield each change in words."""
    bus.store(reg.TORQUE, {GRIPPER_ID: 0})
    for motor in arm.hardware.motors:
        table = bus.tables([motor.id])[motor.id]
        for register, value in settings.differing(table, settings.everything(motor, arm, limits)).items():
            bus.store(register, {motor.id: value})
            yield f"{bus.describe(motor.id)}: {register.name} was {table[register]}, and is now {value}."
    for shadow, gap in settings.shadow_gaps(bus, bus.tables()).items():
        if abs(gap) > _BACKLASH:
            _align(bus, shadow)
            yield f"{bus.describe(shadow)}: aligned, by {gap} ticks."


def gripper_angle(bus: Bus) -> float:
    return reg.to_radians(bus.tables([GRIPPER_ID])[GRIPPER_ID][reg.PRESENT_POSITION])


def _align(bus: Bus, shadow: int) -> None:
    def gap_with(offset: int) -> int:
        bus.store(reg.HOMING_OFFSET, {shadow: offset})
        return settings.shadow_gaps(bus, bus.tables())[shadow]

    before, gap = bus.tables([shadow])[shadow][reg.HOMING_OFFSET], gap_with(0)
    if abs(gap) <= _BACKLASH:
        return
    if abs(gap) <= _MAX_GAP:
        # Which way an offset moves a reversed motor's reading is not documented, so both are tried.
        left_over, offset = min((abs(gap_with(offset)), offset) for offset in (gap, -gap))
        if left_over <= max(_BACKLASH, abs(gap) / 2):
            gap_with(offset)
            return
    gap_with(before)
    raise RobotstackError(
        f"{bus.describe(shadow)} is {abs(gap) * reg.RADIANS_PER_TICK:.2f} rad off its main motor, "
        "and cannot be aligned. Fit its horn again, on the mark."
    )
