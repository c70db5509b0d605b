"""This module finds when an episode's robot moves, and when it stands still, in any units."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.formats import units

IDLE_TOLERANCE = 0.02
"""A distance in radians or metres. A hand that rests on a leader arm stays within it."""
_LARGEST_TREMOR = 0.06  # radians
_STILL_SPEED = 0.03  # radians or metres a second
_SMOOTHING = 0.3  # seconds, over which a hand's tremor averages out
_CATCH_UP_SECONDS, _CATCH_UP = 0.5, 0.2  # the second in radians


def unit_sizes(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return about how many of each column's units make a radian, so that one threshold suits them all.

    That is 1 for numbers that can be ours. An arm with larger ones is taken to be in degrees if they fit, and
    otherwise, as with motor ticks, its largest reading counts as half a turn.
    """
    reach, arm = np.abs(values).max(0), ~units.hands(names)
    foreign = reach > units.MAX_RADIANS
    sizes = np.where(foreign, reach / np.pi, 1.0)
    # A joint that stays near zero has the others' units, but a column of 0 to 1 may be an unnamed gripper.
    if 3 * (foreign & arm).sum() > arm.sum():
        largest = reach[arm].max()
        sizes[arm & (reach > 2)] = (
            np.degrees(1) if largest < np.degrees(units.MAX_RADIANS) else largest / np.pi
        )
    return sizes


def gripper_columns(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return whether each column may be a gripper or a finger, which may rightly snap shut or stop short.

    Where none is named so, that is the last, any that opens to 1, and any that is nearly always at an end.
    """
    if (named := units.hands(names)).any() or not len(names):
        return named
    low, high = values.min(0), values.max(0)
    at_an_end = np.minimum(values - low, high - values) < 0.02 * (high - low)
    opens_to_one = (low > -0.05) & (np.abs(high - 1) < 0.05)
    return (np.arange(len(names)) == len(names) - 1) | opens_to_one | (at_an_end.mean(0) > 0.9)


@dataclass(frozen=True)
class Motion:
    """A motion holds the joints and where the actions lead, which are all constant while the robot idles."""

    pose: np.ndarray
    """Rows x columns, each divided by its entry in `sizes`."""
    names: list[str]
    sizes: np.ndarray
    rate_hz: float

    @classmethod
    def of(cls, episode: Episode) -> "Motion":
        """Displacements and a base's speeds are summed over time."""
        qpos, action, rate = episode.qpos, episode.applied_action, episode.rate_hz
        names = [*episode.joint_names, *episode.action_names]
        sizes = [*unit_sizes(qpos, episode.joint_names), *unit_sizes(action, episode.action_names)]
        if not episode.absolute_actions:
            action = np.where(units.hands(episode.action_names), action, action.cumsum(0) / rate)
        parts = [qpos, action]
        if (base := episode.base_action) is not None:
            parts.append(base.cumsum(0) / rate)
            names, sizes = names + ["the base"] * base.shape[1], sizes + [1] * base.shape[1]
        return cls(np.hstack(parts) / sizes, names, np.array(sizes, float), rate)

    def moving_rows(self, tolerance: float | None = None) -> range:
        """Return the rows from the last in the first pose to the first in the final one, if it leaves them.

        A `tolerance` is in the episode's own units. By default it follows each column's units and noise.
        """
        near = self._tremor() if tolerance is None else tolerance / self.sizes
        pose, settled = self.pose, max(1, round(_CATCH_UP_SECONDS * self.rate_hz))

        def beyond(rows: np.ndarray, row: int, distance: float | np.ndarray) -> np.ndarray:
            return np.flatnonzero((np.abs(rows - pose[row]) > distance).any(1))

        # A follower may first catch up with its resting leader, which is no part of the demonstration.
        waits = len(pose) > 2 * settled and not len(beyond(pose[settled : 2 * settled], settled, near))
        start = settled if waits and not len(beyond(pose[:settled], settled, _CATCH_UP)) else 0
        left, not_arrived = start + beyond(pose[start:], start, near), beyond(pose, -1, near)
        if not (len(left) and len(not_arrived)):
            return range(0)
        first, last = sorted((int(left[0]) - 1, int(not_arrived[-1]) + 1))
        return range(first, last + 1)

    def _tremor(self) -> np.ndarray | float:
        if len(self.pose) < 3:
            return IDLE_TOLERANCE
        # Smooth motion hardly shows in second differences. For noise, this is six standard deviations.
        noise = 3.6 * np.median(np.abs(np.diff(self.pose, 2, axis=0)), axis=0)
        return noise.clip(IDLE_TOLERANCE, _LARGEST_TREMOR)

    def still_rows(self) -> np.ndarray:
        """Return, for each row, whether nothing moves around it."""
        from scipy.ndimage import uniform_filter1d  # which is slow to import

        smooth = self.pose
        for seconds in _SMOOTHING, _SMOOTHING / 2:
            smooth = uniform_filter1d(smooth, max(1, round(seconds * self.rate_hz)), axis=0, mode="nearest")
        speeds = np.abs(np.diff(smooth, axis=0, append=smooth[-1:])) * self.rate_hz
        return speeds.max(1, initial=0) < _STILL_SPEED


def motion_digest(episode: Episode) -> bytes:
    """Return a hash that is the same for episodes that are duplicates."""
    return hashlib.sha256(episode.action.tobytes() + episode.qpos.tobytes()).digest()
