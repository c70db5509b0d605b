"""This module moves between an arm's joints and its hand's pose. A pose is a 4 x 4 matrix, in the world."""

import numpy as np
from scipy.spatial.transform import Rotation

from robotstack.core.aloha import FINGER_TIPS
from robotstack.hardware.geometry import AXES, HAND, link_frames
from robotstack.hardware.models import MODELS

BASES = ((-0.469, 0.5, 0.0), 0.0), ((0.469, 0.5, 0.0), np.pi)
"""The place and the yaw of the left and the right arm, in every scene of the simulated ALOHA."""
_WEIGHTS = np.repeat([1.0, 0.15], 3)  # of the errors in position and in rotation: metres a radian
_PULL = 0.01**2 * np.eye(6)  # of each joint's distance from the demonstration's, in (metres a radian) squared
_MAX_STEP, _TOLERANCE, _ITERATIONS = 0.3, 1e-3, 20
_LOW, _HIGH = np.array(MODELS["vx300s"].low), np.array(MODELS["vx300s"].high)


def pose_of(rotation: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Join ... x 3 x 3 and ... x 3."""
    pose = np.zeros((*position.shape[:-1], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation, position, 1
    return pose


def hand_poses(joints: np.ndarray, arm: int) -> np.ndarray:
    """From rows x 6, return the poses of the point between the finger tips."""
    rotations, origins = link_frames(joints, *BASES[arm])
    return pose_of(rotations[:, HAND], origins[:, HAND] + FINGER_TIPS * rotations[:, HAND, :, 0])


def between(start: np.ndarray, end: np.ndarray, share: float) -> np.ndarray:
    turn = Rotation.from_matrix(end[:3, :3] @ start[:3, :3].T) ** share
    return pose_of(turn.as_matrix() @ start[:3, :3], start[:3, 3] + share * (end[:3, 3] - start[:3, 3]))


def solve(target: np.ndarray, arm: int, shown: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the joints that reach the pose, and by how many metres they miss it.

    They are drawn towards those that were `shown`. With a straight wrist, the exact solution would
    otherwise spin the forearm by half a turn for a degree of the hand.
    """
    joints = guess
    for _ in range(_ITERATIONS):
        rotations, origins = (each[0] for each in link_frames(joints[None], *BASES[arm]))
        tips = origins[HAND] + FINGER_TIPS * rotations[HAND, :, 0]
        axes = np.einsum("jab,jb->ja", rotations[1:], AXES)
        slope = _WEIGHTS * np.hstack([np.cross(axes, tips - origins[1:]), axes])  # joints x 6
        turn = _rotation_vector(target[:3, :3] @ rotations[HAND].T)
        error = np.concatenate([target[:3, 3] - tips, turn])
        wanted = slope @ (_WEIGHTS * error) + _PULL @ (shown - joints)
        change = np.linalg.solve(slope @ slope.T + _PULL, wanted)
        largest = np.abs(change).max()
        joints = np.clip(joints + change * _MAX_STEP / max(largest, _MAX_STEP), _LOW, _HIGH)
        if largest < _TOLERANCE:
            break
    return joints, float(np.linalg.norm(error[:3]))


def _rotation_vector(rotation: np.ndarray) -> np.ndarray:
    """SciPy's checks its input, which takes longer than the rest of an iteration."""
    sines = (rotation - rotation.T)[(2, 0, 1), (1, 2, 0)] / 2
    sine = np.linalg.norm(sines) + 1e-12
    return sines / sine * np.arctan2(sine, (np.trace(rotation) - 1) / 2)


def nearest_alike(pose: np.ndarray, wanted: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return an object's pose, turned by its symmetries to lie as nearly like `wanted` as it can.

    `periods` are the radians about its own x, y and z after which it is the same again, or 0 for any.
    """
    rotation = pose[:3, :3]
    for axis in 2, 0, 1, 2:
        i, j = (axis + 1) % 3, (axis + 2) % 3
        left = rotation.T @ wanted[:3, :3]
        angle = np.arctan2(left[j, i] - left[i, j], left[i, i] + left[j, j])
        angle = round(angle / periods[axis]) * periods[axis] if periods[axis] else angle
        turn = np.eye(3)
        turn[[i, j, j, i], [i, j, i, j]] = np.cos(angle), np.cos(angle), np.sin(angle), -np.sin(angle)
        rotation = rotation @ turn
    return pose_of(rotation, pose[:3, 3])
