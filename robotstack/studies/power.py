"""This module finds the smallest difference between two encoders that a study's design can detect."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

import scipy

from robotstack.reporting.measurements import group_by
from robotstack.studies.jobs import headline
from robotstack.studies.plan import Plan

POWER = 0.8
# These assumptions about the scores go with a success rate of one half, which is the noisiest.
_SEED_STD = 0.10  # the standard deviation of a policy's true rate, between training seeds
_CONDITION_CORRELATION = 0.3  # of one policy's outcomes from one initial state, between conditions
_SEED_CORRELATION = 0.05  # the same between two seeds of one encoder, beyond what every encoder shares
_FEWEST_POLICIES = 6  # with fewer, no permutation test reaches p < 0.05: 2 / 2**5 is above it
_USEFUL = 0.4  # a study that can tell no smaller difference is too small
_ENOUGH_SEEDS = 30


@dataclass(frozen=True)
class Design:
    name: str
    seeds: int
    tasks: int
    conditions: float
    """The number of conditions of equal weight that the score that ranks is worth."""
    episodes: float
    own_starts: bool = False

    def detectable(self) -> float:
        """Return the difference of mean scores that is found four times in five, or infinity."""
        policies = self.seeds * self.tasks
        if policies < _FEWEST_POLICIES:
            return math.inf
        found = self.reach(0.975) + self.reach(POWER)
        if policies == _FEWEST_POLICIES:  # every one of the pairs must then go the same way
            found = max(found, scipy.stats.norm.ppf(POWER ** (1 / policies)) * math.sqrt(self._variance))
        return float(found)

    def reach(self, quantile: float) -> float:
        """Return this quantile of the error of a difference. At 0.975 it is half of the 95% interval."""
        shared = 0 if self.own_starts else 2 * 0.25 / self.episodes * _SEED_CORRELATION
        error = math.sqrt((self._variance / self.seeds + shared) / self.tasks)
        return float(scipy.stats.t.ppf(quantile, self.tasks * max(1, self.seeds - 1))) * error

    @property
    def _variance(self) -> float:
        """Return that of the difference between two policies of one seed and task."""
        correlation = 0 if self.own_starts else _CONDITION_CORRELATION
        kept = correlation + (1 - correlation) / self.conditions
        return 2 * (_SEED_STD**2 + 0.25 / self.episodes * kept)

    @property
    def too_small(self) -> bool:
        return self.detectable() > _USEFUL

    def __str__(self) -> str:
        size = f"seeds {self.seeds}, tasks {self.tasks}, episodes {self.episodes:g}"
        found = self.detectable()
        if found > 1:
            text = f"no difference between two encoders, however large, can be told from chance ({size})"
        else:
            text = f"the smallest difference that it can detect is about {found * 100:.0f} points ({size})"
        if not self.too_small:
            return (
                f"{self.name}: {text}. Its interval would be {self.reach(0.975) * 100:.0f} points either way."
            )
        verdict = f"{self.name} is too small to decide: {text}."
        for seeds in range(self.seeds, _ENOUGH_SEEDS):
            if not (larger := replace(self, seeds=seeds)).too_small:
                return f"{verdict} {seeds} seeds would detect {larger.detectable() * 100:.0f} points."
        return f"{verdict} Add seeds and episodes."


def designs(plan: Plan) -> list[Design]:
    """Return the design of each ranking that has something to compare."""
    entries, found = [entry for entry in plan.policies.values() if entry.evaluations], []
    for variant, own in group_by(entries, "plain_variant").items():
        if len({(entry.encoder, entry.treatment) for entry in own}) > 1:
            shifted = [entry for entry in own if entry.kinds] or own
            episodes, measure = round(fmean(entry.episodes or 0 for entry in shifted)), headline(own)
            conditions = fmean(
                1 / sum(share**2 for share in entry.weights(measure).values()) for entry in shifted
            )
            tasks = len(group_by(shifted, "task"))
            own_starts = all(entry.own_starts for entry in shifted)
            found.append(Design(variant, len(plan.study.seeds), tasks, conditions, episodes, own_starts))
    return found
