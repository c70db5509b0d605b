"""This module gives openpi's ALOHA servers their camera names, image layout, grippers and start pose."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from robotstack.core.aloha import joint_names
from robotstack.core.messages import RobotstackError, warn
from robotstack.core.robot import RobotSpec
from robotstack.hardware.gripper import Gripper, Linkage
from robotstack.policies.info import PolicyInfo

CAMERAS = {"cam_high": "top", "cam_left_wrist": "left_wrist", "cam_right_wrist": "right_wrist"}
"""openpi's names, and ours. Its models ignore a fourth camera, cam_low."""
INFO = PolicyInfo({}, joint_names(), joint_names(), rate_hz=50.0)
"""What is known of openpi's policy before a robot has supplied the cameras."""
SIDE = 224

# openpi's gripper numbers are those of the first ALOHA's code, whichever gripper a robot has. Its server
# turns a state into the horn's angle by that linkage, and the horn's angle into an action.
_LINKAGE = Linkage(horn=0.022, rod=0.036)
_FINGER_AT_0, _FINGER_AT_1 = 0.01844, 0.058  # metres, for a state
_HORN_AT_0, _HORN_AT_1 = -0.6213, 1.491  # radians, for an action
_GRIPPER_COLUMNS = (6, 13)
_START_TOLERANCE = 0.02  # radians
_OPEN = 0.85
"""The least action of a gripper that starts open. openpi opens an ALOHA 2's horn to 0.87 of its travel."""


def choose_cameras(spec: RobotSpec, chosen: Mapping[str, str]) -> dict[str, str]:
    """Return the robot's camera for each of openpi's that is sent. `chosen` are those that the user named."""
    spec.check_cameras(chosen.values())
    cameras = {}
    for theirs, ours in CAMERAS.items():
        own = [name for name in (theirs, ours) if name in spec.default_cameras]
        if theirs in chosen or own:
            cameras[theirs] = chosen.get(theirs) or own[0]
    if "cam_high" not in cameras:
        raise RobotstackError(
            f"openpi needs an overhead camera, and {spec.name} has none called top or cam_high. "
            f"Add ?cam_high=NAME to the address, with one of: {', '.join(spec.cameras) or '(none)'}."
        )
    return cameras


def require_openpis_grippers(spec: RobotSpec) -> None:
    """Refuse a robot whose grippers cannot be converted, unless they are openpi's, as a simulator's are."""
    if spec.calibration or spec.gripper_action not in (None, "horn"):
        raise RobotstackError(
            f"{spec.name}'s gripper numbers are its own, and it gave no `grippers` by which to convert them "
            "to openpi's. In Python, pass a rig's to `Server.on`. For a model that was tuned on this robot's "
            "own data, add grippers=raw to the address."
        )


def state_for_openpi(qpos: np.ndarray, grippers: Sequence[Gripper]) -> np.ndarray:
    """Return the state from which the server works out each horn's real angle."""
    state = np.array(qpos)
    for column, gripper in zip(_GRIPPER_COLUMNS, grippers, strict=False):
        finger = _LINKAGE.finger(gripper.measured_angle(state[column]))
        state[column] = (finger - _FINGER_AT_0) / (_FINGER_AT_1 - _FINGER_AT_0)
    return state


def actions_from_openpi(chunk: np.ndarray, grippers: Sequence[Gripper]) -> np.ndarray:
    """Return the rig's actions for the same horn angles, or for the nearest in their calibrated ranges."""
    actions = chunk.astype(np.float64)
    for column, gripper in zip(_GRIPPER_COLUMNS, grippers, strict=False):
        angles = _HORN_AT_0 + actions[:, column] * (_HORN_AT_1 - _HORN_AT_0)
        actions[:, column] = [gripper.action(angle) for angle in angles]
    return actions


def require_start(reset_pose: object, start_action: ArrayLike | None, opened: bool, address: str) -> None:
    """Refuse a real robot that starts elsewhere than openpi's own client would put it for this server.

    That client also opens the grippers, as they are at the start of openpi's data. `opened` asks for that.
    """
    start = None if start_action is None else np.reshape(start_action, (2, 7))
    too_closed = opened and (start is None or bool((start[:, 6] < _OPEN).any()))
    pose = _read_pose(reset_pose, address)
    if pose is None:  # so it is none of the released models, and how its data began is unknown
        if too_closed:
            warn(
                f"{address} names no start pose. openpi's own data starts with open grippers; if this "
                "model's does too, set start_gripper = 1.0 in the rig file."
            )
        return
    if start is None or too_closed or np.abs(start[:, :6] - pose).max() > _START_TOLERANCE:
        lines = f"start = {pose.round(4).tolist()}" + ("\nstart_gripper = 1.0" if opened else "")
        raise RobotstackError(
            f"The policy at {address} starts from another pose than this robot does. Set this at the top of "
            f"the rig file, or give a robot of your own that start_action:\n{lines}"
        )


def _read_pose(reset_pose: object, address: str) -> np.ndarray | None:
    """openpi's client gives the first six values to both arms."""
    try:
        pose = np.array(() if reset_pose is None else reset_pose, np.float64)
    except (TypeError, ValueError):
        pose = np.array(np.nan)
    if not pose.size:
        return None
    if pose.ndim != 1 or len(pose) < 6 or not np.isfinite(pose).all():
        raise RobotstackError(
            f"{address} gives a reset_pose that is not an arm's six angles. Correct its policy_metadata."
        )
    return pose[:6]


def letterbox(image: np.ndarray) -> np.ndarray:
    """Height x width x 3 becomes 3 x 224 x 224: scaled to fit, and centred on black."""
    scale = max(image.shape[:2]) / SIDE
    height, width = (max(1, int(side / scale)) for side in image.shape[:2])
    scaled = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    square = np.zeros((3, SIDE, SIDE), np.uint8)
    square[:, top : top + height, left : left + width] = np.moveaxis(np.asarray(scaled), 2, 0)
    return square
