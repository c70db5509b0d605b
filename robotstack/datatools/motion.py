"""This module finds when an episode's robot moves, and when it stands still."""

import hashlib

import numpy as np

from robotstack.data.episode import Episode

IDLE_TOLERANCE = 0.02
"""A distance in radians or metres. A hand that rests on a leader arm stays within it."""
_STILL_SPEED = 0.03  # radians or metres a second
_SMOOTHING = 0.3  # seconds, over which a hand's tremor averages out


def poses(episode: Episode) -> tuple[np.ndarray, list[str]]:
    """Return rows x values that are all constant while the robot is idle, and their names.

    These are the joints, and where the actions lead. Displacements and a base's speeds are summed over time.
    """
    action, names = episode.applied_action, list(episode.action_names)
    if not episode.absolute_actions:
        action = np.where(is_gripper(names), action, action.cumsum(0) / episode.rate_hz)
    parts = [episode.qpos, action]
    if (base := episode.base_action) is not None:
        parts.append(base.cumsum(0) / episode.rate_hz)
        names += ["the base"] * base.shape[1]
    return np.hstack(parts), [*episode.joint_names, *names]


def is_gripper(names: list[str] | tuple[str, ...]) -> np.ndarray:
    return np.array(["gripper" in name for name in names], bool)


def moving_rows(pose: np.ndarray, tolerance: float = IDLE_TOLERANCE) -> range:
    """Return the rows from the last in the first pose to the first in the final one, if it leaves them."""
    left, not_arrived = (np.flatnonzero((np.abs(pose - pose[end]) > tolerance).any(1)) for end in (0, -1))
    if not (len(left) and len(not_arrived)):
        return range(0)
    first, last = sorted((int(left[0]) - 1, int(not_arrived[-1]) + 1))
    return range(first, last + 1)


def still_rows(pose: np.ndarray, rate_hz: float) -> np.ndarray:
    """Return, for each row, whether nothing moves around it."""
    from scipy.ndimage import uniform_filter1d  # which is slow to import

    smooth = uniform_filter1d(pose, max(1, round(_SMOOTHING * rate_hz)), axis=0, mode="nearest")
    smooth = uniform_filter1d(smooth, max(1, round(_SMOOTHING * rate_hz / 2)), axis=0, mode="nearest")
    speeds = np.abs(np.diff(smooth, axis=0, append=smooth[-1:])) * rate_hz
    return speeds.max(1, initial=0) < _STILL_SPEED


def motion_digest(episode: Episode) -> bytes:
    """Return a hash that is the same for episodes that are duplicates."""
    return hashlib.sha256(episode.action.tobytes() + episode.qpos.tobytes()).digest()
