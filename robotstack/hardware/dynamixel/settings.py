"""This module says how an arm's motors must be set up, and diagnoses those that are not."""

from collections import Counter
from collections.abc import Iterator, Mapping

from robotstack.core.messages import RobotstackError
from robotstack.hardware import registers as reg
from robotstack.hardware.config import ArmConfig, Limits
from robotstack.hardware.dynamixel.bus import BAUD_RATE, Bus, SilentMotors
from robotstack.hardware.models import GRIPPER_ID, MODELS, MOTOR_NAMES, Motor, Role
from robotstack.hardware.registers import Register, Table

Tables = Mapping[int, Table]

SHADOW_TOLERANCE = 20
"""Ticks, or 1.8 degrees, between the two motors of a joint. Their backlash is about 3 each."""
CALIBRATE = "Park the arm, and run `robotstack rig calibrate`."

_FACTORY_BAUD_RATE, _FACTORY_ID = 57_600, 1
_BAUD_RATES = (_FACTORY_BAUD_RATE, BAUD_RATE, 115_200, 2_000_000, 3_000_000, 4_000_000, 9600)


def role_of(tables: Tables) -> Role | None:
    """Return what kind of arm has these motors."""
    for model in MODELS.values():
        if all(tables[motor.id][reg.MODEL] in motor.models for motor in model.motors):
            return model.role
    return None


def check_models(bus: Bus, arm: ArmConfig, tables: Tables) -> None:
    role = role_of(tables)
    if role not in (None, arm.role):
        raise RobotstackError(
            f"{bus.name} should be a {arm.role}, but the arm on {bus.path} is a {role}. "
            "The leader and the follower are swapped: exchange their ports in the rig file."
        )
    for motor in arm.hardware.motors:
        if (found := tables[motor.id][reg.MODEL]) not in motor.models:
            raise RobotstackError(
                f"{bus.describe(motor.id)} is the wrong motor: {MOTOR_NAMES.get(found, f'model {found}')}, "
                f"not {' or '.join(MOTOR_NAMES[number] for number in motor.models)}. "
                "Fit the right one, or correct the IDs in Dynamixel Wizard."
            )


def modes(motor: Motor, arm: ArmConfig, limits: Limits) -> dict[Register, int]:
    """Return what other software is apt to change, and every connection puts right if nothing can fall."""
    if motor.id == GRIPPER_ID and arm.role == "follower":
        current = round(limits.gripper_current / reg.CURRENT_UNIT)
        return {reg.CURRENT_LIMIT: current, reg.OPERATING_MODE: reg.CURRENT_BASED_POSITION_MODE}
    return {reg.OPERATING_MODE: reg.POSITION_MODE}


def wiring(motor: Motor) -> dict[Register, int]:
    """Return what follows from how the arm is built. Only `rig calibrate` writes it."""
    return {
        reg.DRIVE_MODE: int(motor.reverse),
        reg.SECONDARY_ID: motor.shadows or reg.NO_SECONDARY_ID,
        reg.MIN_POSITION: motor.ticks[0],
        reg.MAX_POSITION: motor.ticks[1],
    }


def differing(table: Table, wanted: Mapping[Register, int]) -> dict[Register, int]:
    def meaning(register: Register) -> int:
        if register is reg.DRIVE_MODE:  # the driver copes with its other bits
            return table[register] & reg.REVERSE_BIT
        if register is reg.SECONDARY_ID and table[register] > 252:
            return reg.NO_SECONDARY_ID
        return table[register]

    return {register: value for register, value in wanted.items() if meaning(register) != value}


def wrong_settings(bus: Bus, motor: int, table: Table, wanted: Mapping[Register, int]) -> Iterator[str]:
    for register, value in differing(table, wanted).items():
        yield f"{bus.describe(motor)} has {register.name} {table[register]}, not {value}. {CALIBRATE}"


def shadow_gaps(bus: Bus, tables: Tables) -> dict[int, int]:
    """Return, for each shadow, the ticks by which its main motor reads higher."""
    ticks = {motor: table[reg.PRESENT_POSITION] for motor, table in tables.items()}
    mains = {motor.id: motor.shadows for motor in bus.motors.values() if motor.shadows}
    return {shadow: reg.shortest_turn(ticks[main] - ticks[shadow]) for shadow, main in mains.items()}


def misaligned_shadows(bus: Bus, tables: Tables) -> Iterator[str]:
    for motor, gap in shadow_gaps(bus, tables).items():
        if abs(gap) > SHADOW_TOLERANCE:
            yield (
                f"{bus.describe(motor)} is {abs(gap) * reg.RADIANS_PER_TICK:.3f} rad out of line with its "
                f"main motor, so the two would fight. {CALIBRATE}"
            )


def hardware_error(bus: Bus, motor: int, table: Table) -> str:
    causes = [cause for bit, cause in reg.HARDWARE_ERRORS.items() if table[reg.HARDWARE_ERROR] & bit]
    state = "still holds" if table[reg.TORQUE] else "has shut down"
    fix = (
        "Repeat the command, which restarts it; if this recurs, lower limits.gripper_current."
        if motor == GRIPPER_ID
        else "Remove the cause, support the arm, and run `robotstack rig park --release` to restart it."
    )
    return f"{bus.describe(motor)} reports {' and '.join(causes) or 'a hardware error'}, and {state}. {fix}"


def everything(motor: Motor, arm: ArmConfig, limits: Limits) -> dict[Register, int]:
    """The factory's return delay does no harm but to the rate, so only check and calibrate mind it."""
    return modes(motor, arm, limits) | wiring(motor) | {reg.RETURN_DELAY: 0}


def tables_or_diagnosis(bus: Bus) -> dict[int, Table]:
    """Read every motor's table. If some are silent, ping other baud rates and IDs to explain the error."""
    try:
        return bus.tables()
    except SilentMotors as error:
        raise RobotstackError(_diagnosis(bus, error)) from error


def _diagnosis(bus: Bus, silence: SilentMotors) -> str:
    missing, strays = silence.motors, []
    for baud in _BAUD_RATES:
        answers = bus.ping_all(baud)
        counts = Counter(motor for motor, _ in answers)
        for motor, model in dict.fromkeys(answers):
            name = f"an {MOTOR_NAMES[model]}" if model in MOTOR_NAMES else f"a motor of model {model}"
            if baud == BAUD_RATE and counts[motor] > 1:
                strays.append(f"{name} shares the ID {motor} with another motor")
            elif (baud, motor) == (_FACTORY_BAUD_RATE, _FACTORY_ID):
                strays.append(f"{name} has the factory's settings, ID {motor} at {baud:,} baud")
            elif baud != BAUD_RATE or motor not in bus.motors:
                strays.append(f"{name} answers as ID {motor} at {baud:,} baud")
        if len(strays) >= len(missing):
            break
    if not strays:
        return f"{silence} A scan found nothing at any other baud rate or ID."
    wanted = ", ".join(f"ID {motor} for the {bus.motors[motor].joint}" for motor in missing)
    return (
        f"No answer from {', '.join(map(bus.describe, missing))}, but on that bus {'; '.join(strays)}. "
        f"With the arm at rest, use Dynamixel Wizard to set {wanted}, and {BAUD_RATE:,} baud. "
        "Then run `robotstack rig calibrate`."
    )
