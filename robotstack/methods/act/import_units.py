"""This module gives an imported policy our names and units.

A network sees only normalised numbers, so converting its statistics converts all that goes in and comes out.
"""

from dataclasses import replace

import numpy as np

from robotstack.core.aloha import ARM_JOINTS, vector_names
from robotstack.core.files import versions
from robotstack.core.messages import RobotstackError, notify
from robotstack.data.formats import units
from robotstack.data.formats.presets import ALOHA_RATE_HZ
from robotstack.methods.act.import_config import ImportConfig
from robotstack.policies.info import PolicyInfo

_SO_NAMES = {
    6: units.SO_JOINTS,
    12: tuple(f"{side}_{joint}" for side in ("left", "right") for joint in units.SO_JOINTS),
}
_LEROBOT_RATE_HZ = 30.0  # lerobot-record's default
_ARM_ACTIONS, _BASE_ACTIONS = 14, ("base_linear_velocity", "base_angular_velocity")  # Mobile ALOHA's


def describe_policy(
    config: ImportConfig, statistics: dict[str, np.ndarray], extremes: np.ndarray, lerobot: bool
) -> PolicyInfo:
    """Convert `statistics` to our units, in place, and return the policy's info.

    `extremes` are rows of real joint readings, if the checkpoint has any.
    """
    info = PolicyInfo(
        dict.fromkeys(config.cameras, config.image_size),
        joint_names=vector_names(len(statistics["qpos_mean"]), "joint"),
        action_names=_action_names(statistics, config.drop_base),
        versions=versions("torch", "timm"),
    )
    names, gripper_range = config.joint_names, config.gripper_range
    units.require_gripper_range(gripper_range)
    usual = _SO_NAMES.get(len(info.joint_names), ()) if lerobot else ()
    if names:
        info = _renamed(info, units.bare(names))
    unit = config.units or units.counted_in(names or usual, extremes)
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
    usual_rate = _LEROBOT_RATE_HZ if lerobot and units.so_arms(info.joint_names) else ALOHA_RATE_HZ
    return replace(
        info,
        rate_hz=config.rate or usual_rate,
        device_units=units.in_order(info.action_names, readings) if readings else None,
        gripper_action=config.gripper_action or (None if lerobot else _usual_gripper_action(info)),
    )


def _action_names(statistics: dict[str, np.ndarray], drop_base: bool) -> tuple[str, ...]:
    joints, actions = len(statistics["qpos_mean"]), len(statistics["action_mean"])
    names = vector_names(actions, "action")
    if (joints, actions) == (_ARM_ACTIONS, _ARM_ACTIONS + len(_BASE_ACTIONS)):
        names = vector_names(_ARM_ACTIONS, "action")
        # ACT++ pads episodes that have no base with zeros, and raises a standard deviation to 0.01.
        mean, std = statistics["action_mean"][_ARM_ACTIONS:], statistics["action_std"][_ARM_ACTIONS:]
        if not mean.any() and std.max() < 0.0101:
            notify("Left out: the last two actions, a mobile base's, which were always 0 in training.")
        elif drop_base:
            notify("Left out: the last two actions, which drove a mobile base.")
        else:
            names += _BASE_ACTIONS
            notify(
                "The last two actions drive a mobile base. For a robot without one, import with --drop-base."
            )
    elif drop_base:
        raise RobotstackError(
            f"--drop-base is for Mobile ALOHA's 14 joints and 16 actions, and this policy has {joints} and "
            f"{actions}. Leave it out."
        )
    return names


def _usual_gripper_action(info: PolicyInfo) -> str | None:
    """The files do not say. On a real ALOHA it is `horn`, and a simulator takes any."""
    if not info.joint_names[0].endswith(f"_{ARM_JOINTS[0]}"):
        return None
    notify(
        "A gripper's action is taken to be that of ALOHA's own recorder, `horn`. If the episodes came from a "
        "simulator or robotstack, give --gripper-action opening; if from Trossen's ALOHA 2 code, trossen."
    )
    return "horn"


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
