"""This module brings demonstrations to their common pace, by dynamic time warping.

A person does each step sooner in one episode and later in the next. A network that cannot tell which blurs
them, and so lifts an object while its gripper is still closing.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

_PERIOD, _MAX_POINTS = 0.1, 400  # seconds between the points that are aligned, unless there would be more
_SMOOTHING = 0.14  # seconds
_DETOUR = 0.4  # the cost of a point at which only one of two episodes moves on
_SHORTEST, _LONGEST = 0.02, 2.0  # of a row's own duration
_FAST = 95  # the percentile of the speeds that no slower motion is hurried past


def row_durations(actions: Sequence[np.ndarray], rate_hz: float) -> list[np.ndarray]:
    """Return how many steps each row of these joint targets would take at the episodes' mean pace.

    A wait that all episodes share stays, and one episode's own all but goes.
    """
    stride = max(round(_PERIOD * rate_hz), math.ceil(max(map(len, actions)) / _MAX_POINTS), 1)
    scale = np.concatenate(actions).std(0).max()
    if len(actions) < 2 or min(map(len, actions)) <= 2 * stride or not scale:
        return [np.ones(len(each)) for each in actions]
    sigma = _SMOOTHING * rate_hz
    poses = [gaussian_filter1d(each / scale, sigma, axis=0, mode="nearest") for each in actions]
    velocities = [np.gradient(each, axis=0) * rate_hz for each in poses]
    # Poses differ with the objects' places, so they count for less than the motion does.
    points = [np.hstack([pose / 2, own])[::stride] for pose, own in zip(poses, velocities, strict=True)]
    reference = sorted(points, key=len)[len(points) // 2]
    for _ in range(2):  # the second time, against the mean of the aligned episodes
        paths = [_align(each, reference) for each in points]
        matches = [_mean_by(path[:, 1], path[:, 0]) for path in paths]
        reference = np.mean([own[at.round().astype(int)] for own, at in zip(points, matches, strict=True)], 0)
    common = np.mean(matches, 0) * stride  # the mean row at which each point of the reference is reached
    speeds = [np.abs(each).max(1) for each in velocities]
    fast, durations = max(np.percentile(np.concatenate(speeds), _FAST), 1e-9), []
    for path, speed in zip(paths, speeds, strict=True):
        taken = np.diff(_mean_by(path[:, 0], common[path[:, 1]])) / stride
        rows = np.minimum(np.arange(len(speed)) // stride, len(taken) - 1)
        smooth = gaussian_filter1d(taken[rows], sigma, mode="nearest")
        durations.append(smooth.clip((speed / fast).clip(_SHORTEST, 1), _LONGEST))
    return durations


def _align(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the cheapest path of index pairs, from the last points of both back to the first."""
    distances = cdist(one, other, "cityblock")
    costs = np.full((len(one) + 1, len(other) + 1), np.inf)
    costs[0, 0] = 0
    for row, own in enumerate(distances):
        entered = own + np.minimum(costs[row, :-1], costs[row, 1:] + _DETOUR)
        along = np.cumsum(own + _DETOUR)
        costs[row + 1, 1:] = along + np.minimum.accumulate(entered - along)
    path, (row, column) = [], distances.shape
    while row and column:
        path.append((row - 1, column - 1))
        both, up, left = costs[row - 1, column - 1] - _DETOUR, costs[row - 1, column], costs[row, column - 1]
        least = min(both, up, left)
        row, column = row - int(least in (both, up)), column - int(least == both or least != up)
    return np.array(path)


def _mean_by(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values) / np.bincount(groups)
