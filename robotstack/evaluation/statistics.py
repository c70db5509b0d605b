"""Scores over episodes, with their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from robotstack.core.loop import Outcome

Interval = tuple[float, float]


@dataclass(frozen=True)
class Score:
    """None stands for what the task does not define."""

    episodes: int
    successes: int | None
    rate: float | None
    """From 0 to 1, under the protocol's own success rule."""
    ci95: Interval | None
    strict_successes: int | None
    strict_rate: float | None
    mean_return: float | None
    return_ci95: Interval | None

    @property
    def value(self) -> float:
        """What ranks policies: the success rate or, in a task without one, the mean return."""
        return self.mean_return or 0.0 if self.rate is None else self.rate

    def __str__(self) -> str:
        if self.rate is None or self.ci95 is None:
            return f"mean return {self.mean_return:.1f} over {self.episodes} episodes"
        low, high = self.ci95
        strict = "" if self.strict_successes is None else f", {self.strict_successes} strictly"
        interval = f"95% interval {low:.0%} to {high:.0%}"
        return f"{self.successes}/{self.episodes} = {self.rate:.0%} ({interval}){strict}"


def wilson_interval(successes: int, episodes: int) -> Interval:
    from scipy.stats import binomtest

    low, high = binomtest(successes, episodes).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's interval of the mean; None for a single value."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def score(outcomes: Sequence[Outcome]) -> Score:
    count = len(outcomes)
    successes = _total([outcome.success for outcome in outcomes])
    strict = _total([outcome.strict_success for outcome in outcomes])
    returns = [outcome.total_reward for outcome in outcomes if outcome.total_reward is not None]
    return Score(
        episodes=count,
        successes=successes,
        rate=None if successes is None else successes / count,
        ci95=None if successes is None else wilson_interval(successes, count),
        strict_successes=strict,
        strict_rate=None if strict is None else strict / count,
        mean_return=fmean(returns) if returns else None,
        return_ci95=mean_interval(returns),
    )


def _total(flags: Sequence[bool | None]) -> int | None:
    return None if None in flags else sum(map(bool, flags))
