"""This anytime-valid test ends a trial early, and eliminates encoders from a study.

The evidence that A beats B is the wealth of a gambler who starts with 1 and bets on A at each paired episode,
averaged over several sizes of stake. Unless A is better, the bets are at best fair, so the wealth ever
reaches 1 / x with a chance of x at most (Ville's inequality). Each ordered pair gets an equal share of
the error rate, so that all verdicts hold together.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import logsumexp

ERROR_RATE = 0.05
"""The chance of any false verdict, however many take part."""
_STAKES = np.array([0.15, 0.3, 0.45, 0.6, 0.75, 0.9])  # fractions of the wealth


@dataclass(frozen=True)
class Elimination:
    by: int
    """The index of the entrant that won."""
    looks: int
    """The number of looks that had been taken by then."""


def log_evidence(differences: np.ndarray, planned: int | None = None) -> np.ndarray:
    """Return the log e-value, after each look, against a mean of at most 0.

    `differences` is ... x looks x draws, from -1 to 1. NaN is a missing score, on which nothing is bet.
    With `planned`, the looks are a random sample of that many, and the mean is that of them all.
    """
    taken, differences = np.isfinite(differences).any(-1, keepdims=True), np.nan_to_num(differences)
    even = np.zeros(differences.shape[:-1])
    if planned:  # for the whole to come out even, the rest must make up for what has been seen
        means = differences.mean(-1)
        even = (means - means.cumsum(-1)) / (planned - np.arange(means.shape[-1]))
    even = even.clip(min=-0.999)[..., None]
    gains = taken * (differences - even) / (1 + even)
    wealth = np.stack([np.log1p(stake * gains).sum(-1).cumsum(-1) for stake in _STAKES])
    return logsumexp(wealth, axis=0) - np.log(len(_STAKES))


def log_threshold(entrants: int) -> float:
    """Return the evidence that makes a verdict, for any scores from 0 to 1 and any number of looks."""
    return float(np.log(entrants * (entrants - 1) / ERROR_RATE))


@cache
def exact_log_threshold(entrants: int, looks: int) -> float:
    """Return the lower threshold that is enough for single successes and failures, and so many looks.

    The worst case is two equal runs that differ on every start, whose paths are those of a fair coin.
    """
    wins, losses = np.ogrid[: looks + 1, : looks + 1]
    wealth = [wins * np.log1p(stake) + losses * np.log1p(-stake) for stake in _STAKES]
    evidence = logsumexp(wealth, axis=0) - np.log(len(_STAKES))

    def crossing_chance(threshold: float) -> float:
        alive = np.ones(1)  # by the number of wins
        for tosses in range(1, looks + 1):
            own = np.arange(tosses + 1)
            alive = np.convolve(alive, [0.5, 0.5]) * (evidence[own, tosses - own] < threshold)
        return 1 - alive.sum()

    low, high = 0.0, log_threshold(entrants)
    allowed = np.exp(-high)
    while high - low > 1e-4:
        middle = (low + high) / 2
        low, high = (low, middle) if crossing_chance(middle) <= allowed else (middle, high)
    return high + 1e-9  # so that rounding cannot tip a path that ends on it


def eliminations(
    scores: np.ndarray, threshold: float, *, planned: int | None = None, stops: list[int] | None = None
) -> dict[int, Elimination]:
    """Return the beaten entrants, by index. `scores` is entrants x looks x draws, and NaN where missing.

    One that is beaten leaves at the next of `stops`, by default at once. What it scored after is ignored.
    """
    differences = scores[:, None] - scores[None]
    evidence = np.maximum.accumulate(log_evidence(differences, planned), axis=-1)
    beaten: dict[int, Elimination] = {}
    for looks in range(1, scores.shape[1] + 1) if stops is None else stops:
        left = [index for index in range(len(scores)) if index not in beaten]
        among = evidence[..., looks - 1][np.ix_(left, left)]
        if among.max() < threshold:
            continue
        leader = np.nansum(differences[:, :, :looks][np.ix_(left, left)], (1, 2, 3)).argmax()
        for loser in np.flatnonzero(among.max(0) >= threshold):
            if loser != leader:  # so that someone is always left
                beaten[left[loser]] = Elimination(left[among[:, loser].argmax()], looks)
    return beaten
