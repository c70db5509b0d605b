"""Tells the columns that hold angles from those that a change of units must leave alone."""

import re
from collections.abc import Sequence

import numpy as np

from robotstack.core.errors import RobotstackError, unknown_name

_GRIPPER = re.compile(r"grip|finger|jaw|claw|carriage|effector", re.IGNORECASE)
_OTHER_QUANTITIES = {
    *("x", "y", "z", "qx", "qy", "qz", "qw", "quat", "eef", "height", "width", "mm", "linear", "angular"),
    *("vel", "velocity", "speed", "vx", "vy", "vz", "effort", "torque", "force", "current", "rail", "slider"),
}


def angles(names: Sequence[str], others: Sequence[str] = ()) -> np.ndarray:
    """For each column, whether it is an angle. `others` are names or numbers of more columns that are not."""
    return np.array(
        [
            not (
                _GRIPPER.search(name)
                or _OTHER_QUANTITIES.intersection(re.findall("[a-z]+", name.lower()))
                or {name, str(number)}.intersection(others)
            )
            for number, name in enumerate(names)
        ],
        bool,
    )


def require_known_angles(joints: Sequence[str], actions: Sequence[str], others: Sequence[str] | None) -> None:
    """Refuse to convert columns that are only numbered, since any of them may be a gripper."""
    for name in others or ():
        if name not in (*joints, *actions, *map(str, range(max(len(joints), len(actions))))):
            raise unknown_name("column", name, dict.fromkeys([*joints, *actions]))
    for names in (joints, actions) if others is None else ():
        if names and names[-1][-1:].isdigit() and not any(map(_GRIPPER.search, names)):
            raise RobotstackError(
                f"Degrees are to become radians, but none of {', '.join(names)} is named as a gripper. If "
                f"the last is one, give --keep-units {len(names) - 1}, with the names or numbers of other "
                "columns that are not angles. If all are angles, give --keep-units none."
            )
