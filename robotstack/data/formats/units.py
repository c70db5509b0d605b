"""This module turns another tool's numbers into ours: angles in radians, and ranges from 0 to 1."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Literal

import numpy as np

from robotstack.core.features import DEGREES, UNCHANGED, Readings
from robotstack.core.messages import RobotstackError, unknown_name

NORMALISED: Readings = (-100.0, 100.0)
"""A joint of LeRobot's with use_degrees=false, from one end of its calibrated travel to the other."""
_PERCENT: Readings = (0.0, 100.0)

POSITION = ".pos"
"""The suffix that LeRobot's drivers put after a joint's name."""
SO_JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
"""The joints of the SO-100, SO-101, Koch, OMX and LeKiwi, whose grippers all run from 0 to 100."""
_TURN = 4095  # the motor ticks that LeRobot counts as 360 degrees on those arms
_TICK_TOLERANCE = 2e-3  # float32 keeps a reading to about 2e-4 of a tick
MAX_RADIANS = 2.5 * np.pi  # a little over a whole turn

_GRIPPER = re.compile(r"grip|finger|jaw|claw|carriage|effector", re.IGNORECASE)
_HAND = re.compile("hand|thumb|pinky", re.IGNORECASE)
_OTHER_QUANTITIES = {
    *("x", "y", "z", "qx", "qy", "qz", "qw", "quat", "eef", "height", "width", "mm", "linear", "angular"),
    *("vel", "velocity", "speed", "vx", "vy", "vz", "effort", "torque", "force", "current", "rail", "slider"),
}


def angles(names: Sequence[str], others: Sequence[str] = ()) -> np.ndarray:
    """Return whether each column is an angle. `others` are the names or numbers of more that are not."""
    different = [
        bool(_GRIPPER.search(name) or _OTHER_QUANTITIES.intersection(re.findall("[a-z]+", name.lower())))
        for name in names
    ]
    return ~(np.array(different, bool) | named(names, others))


def grippers(names: Sequence[str]) -> np.ndarray:
    """Return whether each column is named as a gripper."""
    return np.array([bool(_GRIPPER.search(name)) for name in names], bool)


def hands(names: Sequence[str]) -> np.ndarray:
    """Return whether each column is named as a gripper, or as a joint of a hand."""
    return grippers(names) | np.array([bool(_HAND.search(name)) for name in names], bool)


def only_numbered(names: Sequence[str]) -> bool:
    """Tell whether the names leave it open which column is a gripper."""
    return bool(names) and names[-1][-1:].isdigit() and not grippers(names).any()


def named(names: Sequence[str], chosen: Sequence[str]) -> np.ndarray:
    """Return whether each column's name or number is among those chosen."""
    wanted = set(bare(chosen))
    return np.array([name in wanted or str(at) in wanted for at, name in enumerate(bare(names))], bool)


def require_known_angles(joints: Sequence[str], actions: Sequence[str], others: Sequence[str] | None) -> None:
    """Refuse to convert columns that are only numbered, since any of them may be a gripper."""
    known = (*joints, *actions, *map(str, range(max(len(joints), len(actions)))))
    for name in others or ():
        if name not in known and name.removesuffix(POSITION) not in known:
            raise unknown_name("column", name, dict.fromkeys([*joints, *actions]))
    for names in (joints, actions) if others is None else ():
        if only_numbered(names):
            raise RobotstackError(
                f"The joints' units are to change, but none of {', '.join(names)} is named as a gripper. If "
                f"the last is one, give --keep-units {len(names) - 1}, with the names or numbers of other "
                "columns that are not angles. If all are angles, give --keep-units none."
            )


def bare(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names as our robots have them."""
    return tuple(name.removesuffix(POSITION) for name in names)


def so_arms(names: Sequence[str]) -> list[range]:
    """Return the columns of each arm that has the SO-101's joints, under any prefix such as `left_`."""
    names, count = bare(names), len(SO_JOINTS)
    return [
        range(at, at + count)
        for at, name in enumerate(names)
        if names[at : at + count] == tuple(name.removesuffix(SO_JOINTS[0]) + joint for joint in SO_JOINTS)
    ]


def device_readings(
    names: Sequence[str],
    units: str | None,
    others: Sequence[str] = (),
    gripper_range: Readings | None = None,
    stored_names: Sequence[str] = (),
) -> dict[str, Readings]:
    """Return the readings of each column that changes. `stored_names` are those in the file."""
    joints = {"degrees": DEGREES, "normalised": NORMALISED}.get(units or "")
    found = dict.fromkeys(compress(names, angles(names, others)), joints) if joints else {}
    usual = {arm[-1] for arm in so_arms(names) or so_arms(stored_names)}
    for number, name in enumerate(names):
        if number in usual or _GRIPPER.search(name):
            found.pop(name, None)
            known = joints and (number in usual or joints == NORMALISED)
            if (gripper_range or known) and not named(names, others)[number]:
                found[name] = gripper_range or _PERCENT
    return found


def require_gripper_range(gripper_range: Readings | None) -> None:
    if gripper_range and not -math.inf < gripper_range[0] < gripper_range[1] < math.inf:
        raise RobotstackError("--gripper-range takes a lower and then a higher reading, as in 0 100.")


def unscaled_gripper(names: Sequence[str], values: np.ndarray) -> str | None:
    """Return the first gripper whose values, rows x columns, are far from our 0 to 1."""
    far = np.abs(values - 0.5).max(0) > 1.5
    return next((name for name, own in zip(names, far, strict=True) if own and _GRIPPER.search(name)), None)


def by_name(
    actions: Sequence[str], device_units: Sequence[Readings] | None, joints: Sequence[str] = ()
) -> dict[str, Readings]:
    """Return a spec's `device_units` by name, for the columns that change."""
    columns = (joints, actions) if len(joints) == len(actions) else (actions,)
    found = {name: own for names in columns for name, own in zip(names, device_units or (), strict=False)}
    return {name: own for name, own in found.items() if own != UNCHANGED}


def in_order(actions: Sequence[str], readings: Mapping[str, Readings]) -> tuple[Readings, ...]:
    """Return the readings as a spec's `device_units`."""
    return tuple(readings.get(name, UNCHANGED) for name in actions)


def describe(readings: Mapping[str, Readings]) -> str:
    changes = []
    for own in dict.fromkeys(readings.values()):
        change = "degrees become radians" if own == DEGREES else f"{own[0]:g} to {own[1]:g} becomes 0 to 1"
        changes.append(f"{change} in {', '.join(name for name in readings if readings[name] == own)}")
    return f"Units: {'; '.join(changes)}."


def zero_and_scale(names: Sequence[str], readings: Mapping[str, Readings]) -> tuple[np.ndarray, np.ndarray]:
    """Return a zero and a scale for each column, so that ours is (the device's - zero) * scale."""
    zero, one = np.array(in_order(names, readings)).reshape(-1, 2).T
    return zero, 1 / (one - zero)


def counted_in(names: Sequence[str], qpos: np.ndarray) -> Literal["degrees", "normalised"] | None:
    """Return the units of an SO arm's readings, which LeRobot does not store, if the readings show them.

    A motor reports whole ticks. Degrees count them from the middle of the travel, which may be half a tick,
    and a normalised joint spreads the travel's ticks over -100 to 100.
    """
    joints = [np.unique(qpos[:, column]) for arm in so_arms(names) for column in arm[:-1]]
    joints = [values[:: 1 + len(values) // 40] for values in joints]  # a sample tells as much as all
    # Whole numbers fit either scale, and a few others may do so by chance.
    if sum(np.count_nonzero(values % 1) for values in joints) <= 1.5 * len(joints):
        return None
    if all(_whole(values * 2 * _TURN / 360) for values in joints):
        return "degrees"
    travels = np.arange(1, _TURN + 1)
    fitting = [travels[_whole(np.outer(travels, values + 100) / 200)] for values in joints]
    if not all(map(len, fitting)) or max(np.abs(values).max() for values in joints) > 100:
        return None
    # Real joints have unrelated travels, whereas rounded or evenly spaced numbers share one.
    return "normalised" if math.lcm(*(int(own[0]) for own in fitting)) > _TURN**2 else None


def contradiction(
    names: Sequence[str], qpos: np.ndarray, units: str | None, others: Sequence[str] = ()
) -> str | None:
    """Return why these readings cannot be in the units that a user has given."""
    if units != "other" and (found := counted_in(names, qpos)) not in (None, units):
        return f"the steps between its readings show that it needs --units {found}, not {units}"
    if units == "normalised" and (most := np.abs(qpos[:, angles(names, others)]).max(initial=0)) > 101:
        return f"a joint reaches {most:.4g}, which a normalised one cannot. Try --units degrees"
    return None


def _whole(ticks: np.ndarray) -> np.ndarray:
    return (np.abs(ticks - np.rint(ticks)) < _TICK_TOLERANCE).all(-1)
