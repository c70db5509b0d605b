"""ALOHA's joint order, which the simulator, the rig and ALOHA's own files share."""

from collections.abc import Sequence

ARM_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")


def joint_names(sides: Sequence[str] = ("left", "right")) -> tuple[str, ...]:
    return tuple(f"{side}_{joint}" for side in sides for joint in ARM_JOINTS)
