"""What openpi's ALOHA servers expect: their camera names, their image layout and their grippers."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from robotstack.core.aloha import joint_names
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.policies.info import PolicyInfo

CAMERAS = {"cam_high": "top", "cam_left_wrist": "left_wrist", "cam_right_wrist": "right_wrist"}
"""openpi's names, and ours. Its models ignore a fourth camera, cam_low."""
INFO = PolicyInfo({}, joint_names(), joint_names(), rate_hz=50.0)
"""Before a robot has supplied the cameras."""
SIDE = 224


def choose_cameras(spec: RobotSpec, chosen: Mapping[str, str]) -> dict[str, str]:
    """For each of openpi's cameras that is sent, the robot's. `chosen` are those that the user named."""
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


def require_aloha(spec: RobotSpec, address: str) -> None:
    """The server converts the joints' signs and the grippers itself, so ours must be the stock ALOHA's."""
    INFO.require_fit(spec, f"{address} is taken for one of openpi's ALOHA servers, which")
    if not spec.absolute_actions:
        raise RobotstackError(f"openpi's actions are joint targets, and {spec.name} takes displacements.")
    if spec.gripper_action not in (None, "horn"):
        raise RobotstackError(
            f"openpi's gripper actions are shares of the horn's travel, and {spec.name} has gripper_action = "
            f'"{spec.gripper_action}". Set gripper_action = "horn" in the rig file.'
        )


def letterbox(image: np.ndarray) -> np.ndarray:
    """Height x width x 3 becomes 3 x 224 x 224: scaled to fit, and centred on black."""
    scale = max(image.shape[:2]) / SIDE
    height, width = (max(1, int(side / scale)) for side in image.shape[:2])
    scaled = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    square = np.zeros((3, SIDE, SIDE), np.uint8)
    square[:, top : top + height, left : left + width] = np.moveaxis(np.asarray(scaled), 2, 0)
    return square
