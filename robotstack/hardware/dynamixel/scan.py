"""Looks for motors that do not answer, at other baud rates and IDs. It only pings."""

from collections import Counter

from robotstack.core.errors import RobotstackError
from robotstack.hardware.dynamixel.bus import Bus, SilentMotors
from robotstack.hardware.dynamixel.port import BAUD_RATE
from robotstack.hardware.dynamixel.registers import Table
from robotstack.hardware.models import MOTOR_NAMES

_FACTORY_BAUD_RATE, _FACTORY_ID = 57_600, 1
_BAUD_RATES = (_FACTORY_BAUD_RATE, BAUD_RATE, 115_200, 2_000_000, 3_000_000, 4_000_000, 9600)


def tables_or_diagnosis(bus: Bus) -> dict[int, Table]:
    """Every motor's table. If some are silent, the error says where they were found, and the fix."""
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
