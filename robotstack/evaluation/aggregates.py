"""This module aggregates a matrix of scores, runs x tasks, after Agarwal et al. 2021."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from robotstack.evaluation.statistics import Interval

MIN_RUNS = 3
"""With fewer runs, resampling says nothing about another seed, and no interval is given."""
DRAWS = 50_000

Statistic = Callable[..., np.ndarray]
"""A statistic takes one or two arrays of scores, ... x runs x tasks, and removes their last two axes."""


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None = None
    """The 95% interval."""


@dataclass(frozen=True)
class Correlation:
    pearson: float
    spearman: float

    @property
    def r2(self) -> float:
        return self.pearson**2


def iqm(scores: np.ndarray) -> np.ndarray:
    return stats.trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=(-2, -1))


def median(scores: np.ndarray) -> np.ndarray:
    """Return the median of the tasks' means."""
    return np.median(scores.mean(axis=-2), axis=-1)


AGGREGATES: dict[str, Statistic] = {"IQM": iqm, "mean": mean, "median": median}


def improvement(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return the chance that a run of ours beats one of theirs on a random task. A tie counts half."""
    return (1 + np.sign(ours[..., :, None, :] - theirs[..., None, :, :]).mean(axis=(-3, -2, -1))) / 2


def share_above(threshold: float) -> Statistic:
    """Return the statistic that gives one point of a performance profile."""
    return lambda scores: mean(scores > threshold)


def estimate(statistic: Statistic, *scores: np.ndarray, draws: int = DRAWS, level: float = 0.95) -> Estimate:
    """Estimate a statistic, with a percentile bootstrap that is stratified by task.

    There is no interval for too few runs, or for runs so alike that it would have no width.
    """
    value, tasks = float(statistic(*scores)), scores[0].shape[1]
    if min(map(len, scores)) < MIN_RUNS:
        return Estimate(value)

    def of_columns(*columns: np.ndarray, axis: int) -> np.ndarray:
        matrices = (np.stack(columns[first : first + tasks], -1) for first in range(0, len(columns), tasks))
        return statistic(*matrices)

    low, high = stats.bootstrap(
        [column for matrix in scores for column in matrix.T],
        of_columns,
        n_resamples=draws,
        batch=1000,
        confidence_level=level,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, (float(low), float(high)) if high - low > 1e-12 else None)


def burns_interval(means: Sequence[float]) -> Interval | None:
    """Return 1.96 standard errors to either side, as Burns does. With few seeds that is well under 95%."""
    if len(means) < MIN_RUNS or not np.ptp(means):
        return None
    half = 1.96 * stats.sem(means)
    return float(np.mean(means) - half), float(np.mean(means) + half)


def paired_p_value(ours: np.ndarray, theirs: np.ndarray, draws: int = 9999) -> float:
    """Return how often swapping the two within each task and seed gives so large a difference of means.

    Unlike the bootstrap, this holds for any number of runs.
    """
    if ours.size < 2:
        return 1.0
    differences = [(ours - theirs).ravel()]
    test = stats.permutation_test(differences, np.mean, permutation_type="samples", n_resamples=draws, rng=0)
    return float(test.pvalue)


def correlation(x: Sequence[float], y: Sequence[float]) -> Correlation | None:
    """Return None for fewer than three points, or if either variable never changes."""
    if len(x) < 3 or not np.ptp(x) or not np.ptp(y):
        return None
    return Correlation(float(stats.pearsonr(x, y).statistic), float(stats.spearmanr(x, y).statistic))
