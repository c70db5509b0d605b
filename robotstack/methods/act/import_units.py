"""Gives an imported policy our names and units.

A network sees only normalised numbers, so converting its statistics converts all that goes in and comes out.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from robotstack.core.errors import RobotstackError, unknown_name
from robotstack.core.progress import notify
from robotstack.data.formats import units
from robotstack.data.formats.mapping import Units
from robotstack.policies.info import PolicyInfo

_SO_NAMES = {
    6: units.SO_JOINTS,
    12: tuple(f"{side}_{joint}" for side in ("left", "right") for joint in units.SO_JOINTS),
}
_LEROBOT_RATE_HZ = 30.0  # lerobot-record's default


def in_our_units(
    info: PolicyInfo,
    statistics: dict[str, np.ndarray],
    extremes: np.ndarray,
    lerobot: bool,
    given: Units | None,
    names: Sequence[str],
    gripper_range: units.Readings | None,
    rate: float | None,
) -> tuple[PolicyInfo, dict[str, np.ndarray]]:
    """`extremes` are rows of real readings, if it has any. The arguments from `given` on are the user's."""
    if given not in (None, *get_args(Units)):
        raise unknown_name("unit", str(given), get_args(Units))
    units.require_gripper_range(gripper_range)
    usual = _SO_NAMES.get(len(info.joint_names), ()) if lerobot else ()
    if names:
        info = _renamed(info, units.bare(names))
    unit = given or units.counted_in(names or usual, extremes)
    converts = unit in ("degrees", "normalised")
    if converts and usual and not names:
        info = _renamed(info, usual)
    elif converts and not names and info.joint_names[-1][-1].isdigit():
        raise RobotstackError(f"--units {unit} must know which joints are grippers. Give --joint-names.")
    if unit and (problem := units.contradiction(info.joint_names, extremes, unit)):
        raise RobotstackError(f"The checkpoint is not in these units: {problem}.")

    readings = units.device_readings(info.joint_names, unit, (), gripper_range)
    if readings and info.action_names[: len(info.joint_names)] != info.joint_names:
        raise RobotstackError("Its actions are not one for each joint, so give --units other.")
    statistics = dict(statistics)
    for vector, own in ("qpos", info.joint_names), ("action", info.action_names):
        mean, std = statistics[f"{vector}_mean"], statistics[f"{vector}_std"]
        # A mobile base's speeds may have been left out of the names.
        zero, scale = units.zero_and_scale((*own, *[""] * (len(mean) - len(own))), readings)
        statistics[f"{vector}_mean"] = ((mean - zero) * scale).astype(np.float32)
        statistics[f"{vector}_std"] = (std * scale).astype(np.float32)
    if unit != "other" and (lerobot or unit):
        _require_ours(info.joint_names, statistics["qpos_mean"], statistics["qpos_std"], bool(gripper_range))
    if readings:
        notify(units.describe(readings))
    if lerobot and not rate and units.so_arms(info.joint_names):
        info = replace(info, rate_hz=_LEROBOT_RATE_HZ)
    return replace(
        info, device_units=units.in_order(info.action_names, readings) if readings else None
    ), statistics


def _renamed(info: PolicyInfo, names: tuple[str, ...]) -> PolicyInfo:
    count = len(info.joint_names)
    if not len(set(names)) == len(names) == count:
        raise RobotstackError(f"--joint-names must give {count} different names.")
    # More actions may follow those of the joints, such as a base's.
    actions = names + info.action_names[count:] if len(info.action_names) >= count else info.action_names
    return replace(info, joint_names=names, action_names=actions)


def _require_ours(names: tuple[str, ...], mean: np.ndarray, std: np.ndarray, has_range: bool) -> None:
    usual = np.array([mean - std, mean + std])
    if (most := np.abs(usual[:, units.angles(names)]).max(initial=0)) > units.MAX_RADIANS:
        raise RobotstackError(
            f"The checkpoint's joints reach {most:.3g}, too much for radians, and it does not show what they "
            "are. Give --units degrees if LeRobot recorded with use_degrees=true, --units normalised if "
            "with use_degrees=false, or --units other to leave the numbers as they are."
        )
    if not has_range and (gripper := units.unscaled_gripper(names, usual)):
        raise RobotstackError(
            f"The checkpoint's {gripper} does not run from 0 to 1, as ours do. Give the readings at its two "
            "ends, as in --gripper-range 0 100."
        )
