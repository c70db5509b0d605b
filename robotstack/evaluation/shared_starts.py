"""These estimates allow for the variance over initial states ("starts"), which all training seeds share.

Because every policy plays the same ones, that variance does not average out over seeds.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from robotstack.evaluation import aggregates
from robotstack.evaluation.aggregates import MIN_RUNS, Estimate, Statistic


@dataclass(frozen=True)
class Sample:
    scores: np.ndarray
    """The mean scores, seeds x tasks."""
    starts: np.ndarray
    """Seeds x tasks x starts: what each start adds to a score's error. The squares sum to its variance."""

    @classmethod
    def of(cls, episodes: np.ndarray) -> Self:
        """Make a sample of scores that are seeds x tasks x conditions x starts."""
        return cls(np.nanmean(episodes, -1).mean(-1), start_effects(episodes).mean(-2))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, seeds: slice) -> "Sample":
        return Sample(self.scores[seeds], self.starts[seeds])

    def __sub__(self, other: "Sample") -> "Sample":
        width = max(self.starts.shape[-1], other.starts.shape[-1])
        return Sample(self.scores - other.scores, self.widened(width).starts - other.widened(width).starts)

    def widened(self, starts: int) -> "Sample":
        """Pad the sample with starts that it did not play."""
        return Sample(self.scores, np.pad(self.starts, [(0, 0), (0, 0), (0, starts - self.starts.shape[-1])]))

    @property
    def value(self) -> float:
        return float(self.scores.mean())

    def shared(self) -> np.ndarray:
        """Return the effects that all seeds have in common, tasks x starts.

        They are shrunk by the part that is each seed's own, which the variance over seeds shows already.
        """
        common = self.starts.mean(0)
        if len(self) == 1 or not (total := (common.sum(0) ** 2).sum()):
            return common
        own = self.starts.var(0, ddof=1).sum() / len(self)
        return common * np.sqrt(max(0, 1 - own / total))

    def error(self) -> tuple[float, float]:
        """Return the standard error of the mean over new seeds and new starts, and its degrees of freedom."""
        seeds, tasks = self.scores.shape
        by_task = self.scores.var(0, ddof=1) / seeds / tasks**2 if seeds > 1 else np.zeros(1)
        by_start = (self.shared().mean(0) ** 2).sum()
        variance = float(by_task.sum() + by_start)
        if variance < 1e-20:
            return 0.0, 1.0
        starts = self.starts.shape[-1]
        noise = (by_task**2).sum() / max(1, seeds - 1) + by_start**2 / max(1, starts - 1)
        return variance**0.5, variance**2 / noise  # Satterthwaite's


def start_effects(episodes: np.ndarray) -> np.ndarray:
    """Compute a `Sample`'s `starts` from scores along the last axis. NaN is a start that was not played."""
    count = np.isfinite(episodes).sum(-1, keepdims=True)
    mean = np.nansum(episodes, -1, keepdims=True) / count.clip(min=1)
    return np.nan_to_num(episodes - mean) / np.sqrt((count * (count - 1)).clip(min=1))


def mean_estimate(sample: Sample) -> Estimate:
    """Estimate the mean with Student's interval, unless the seeds are too few or the scores all alike."""
    error, freedom = sample.error()
    if len(sample) < MIN_RUNS or not error:
        return Estimate(sample.value)
    half = float(stats.t.ppf(0.975, freedom)) * error
    return Estimate(sample.value, (sample.value - half, sample.value + half))


def estimate(statistic: Statistic, *samples: Sample, draws: int = aggregates.DRAWS) -> Estimate:
    """Estimate any statistic by resampling the seeds, and adding the starts' noise to each draw."""
    if statistic is aggregates.mean:
        return mean_estimate(*samples)
    scores = [sample.scores for sample in samples]
    seeds, tasks = scores[0].shape
    if seeds < MIN_RUNS:
        return Estimate(float(statistic(*scores)))
    width = max(sample.starts.shape[-1] for sample in samples)
    random, shared = np.random.default_rng(0), [sample.widened(width).shared() for sample in samples]

    def with_other_starts(*resampled: np.ndarray) -> np.ndarray:
        if resampled[0].ndim == 2:  # the scores themselves
            return statistic(*resampled)
        noise = random.standard_normal((len(resampled[0]), 1, width))
        noisy = ((own + noise @ effects.T).clip(0, 1) for own, effects in zip(resampled, shared, strict=True))
        return statistic(*noisy)

    # Resampling few seeds understates their variance, which wider percentiles make up for.
    reach = np.sqrt(seeds / (seeds - 1)) * stats.t.ppf(0.975, tasks * (seeds - 1))
    level = float(2 * stats.norm.cdf(reach) - 1)
    return aggregates.estimate(with_other_starts, *scores, draws=draws, level=level)


def p_value(ours: Sample, theirs: Sample, draws: int = 9999) -> float:
    """Return the larger p of a permutation test over tasks and seeds, and a t-test that counts the starts.

    The first holds for any number of seeds, but takes luck with the starts for skill.
    """
    difference = ours - theirs
    error, freedom = difference.error()
    student = float(2 * stats.t.sf(abs(difference.value) / error, freedom)) if error else 0.0
    return max(student, aggregates.paired_p_value(ours.scores, theirs.scores, draws))
