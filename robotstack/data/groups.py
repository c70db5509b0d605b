"""This module tells whether a measure sets two groups of episodes clearly apart, by their own spread."""

from dataclasses import dataclass

import numpy as np

LEAST_GROUP = 4
_LEAST_SHARE = 0.15  # a smaller group is a few outliers, which the ranking finds
_APART = 4.0  # spreads. One group that is cut in two has halves about 3 apart


@dataclass(frozen=True)
class Split:
    first: np.ndarray
    """Whether each episode is in the first group."""
    second: np.ndarray
    """One that lacks the measure is in neither."""
    medians: tuple[float, float]


def split(
    values: np.ndarray, least: float, first: np.ndarray | None = None, *, steady: bool = False
) -> Split | None:
    """Return two groups whose values differ by `least`, and by far more than they vary within each.

    `first` gives the groups, as two folders do. Otherwise they are sought. NaN stands for unknown.
    A measure is `steady` if sound episodes vary in it by much less than `least`.
    """
    known, sought = ~np.isnan(values), first is None
    if first is None:
        ordered = np.sort(values[known])
        if (cut := _best_cut(ordered)) is None:
            return None
        first = values < ordered[cut]
        first = first if first[known][0] else ~first
    one, other = values[known & first], values[known & ~first]
    if (smaller := min(len(one), len(other))) < (LEAST_GROUP if sought else 2):
        return None
    distance = abs(np.median(one) - np.median(other))
    # Among few episodes, one of many widely spread values falls into two tight groups by chance.
    by_chance = 26 / np.sqrt(len(one) + len(other)) if sought else 20 / smaller
    spreads = max(_APART, 0 if steady else 2.5 + by_chance)
    if distance < max(least, spreads * np.hypot(_spread(one), _spread(other)) / np.sqrt(2)):
        return None
    return Split(known & first, known & ~first, (float(np.median(one)), float(np.median(other))))


def _spread(values: np.ndarray) -> float:
    """Estimate the standard deviation from the range, less an eighth of the values at each end."""
    ordered, cut = np.sort(values), len(values) // 8
    return float(ordered[-1 - cut] - ordered[cut]) / 2.3


def _best_cut(ordered: np.ndarray) -> int | None:
    """Return how many of the sorted values go in the lower group, by Otsu's method."""
    total = len(ordered)
    smallest = max(LEAST_GROUP, round(_LEAST_SHARE * total))
    if not len(counts := np.arange(smallest, total - smallest + 1)):
        return None
    # Clipped, so that a few far outliers do not draw the cut to themselves.
    sums = np.cumsum(ordered.clip(ordered[smallest // 2], ordered[-1 - smallest // 2]))
    distances = (sums[-1] - sums[counts - 1]) / (total - counts) - sums[counts - 1] / counts
    return int(counts[(counts * (total - counts) * distances**2).argmax()])
