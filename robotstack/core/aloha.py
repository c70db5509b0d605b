"""This module holds ALOHA's joint order, which the simulator, the rig and ALOHA's own files share."""

from collections.abc import Sequence

ARM_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
FINGER_TIPS = 0.15
"""Metres along a follower's gripper link, to the point between its finger tips."""


def joint_names(sides: Sequence[str] = ("left", "right")) -> tuple[str, ...]:
    return tuple(f"{side}_{joint}" for side in sides for joint in ARM_JOINTS)


def vector_names(width: int, kind: str) -> tuple[str, ...]:
    """Name the values of a vector from ALOHA's own tools, which store none. `kind` is `joint` or `action`."""
    arms, rest = divmod(width, len(ARM_JOINTS))
    if rest:
        return tuple(f"{kind}_{number}" for number in range(width))
    # Only of a pair is it known which arm is which.
    return joint_names() if arms == 2 else joint_names([f"arm{n + 1}" for n in range(arms)])
