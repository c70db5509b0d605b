"""This module finds the smallest difference between two encoders that a study's design can detect."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

import scipy

from robotstack.reporting.measurements import group_by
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
    """The number of conditions in the score that ranks."""
    episodes: float

    def detectable(self) -> float:
        """Return the difference of mean scores that is found four times in five, or infinity."""
        policies = self.seeds * self.tasks
        if policies < _FEWEST_POLICIES:
            return math.inf
        by_episode = 0.25 / self.episodes
        kept = _CONDITION_CORRELATION + (1 - _CONDITION_CORRELATION) / self.conditions
        own = 2 * (_SEED_STD**2 + by_episode * kept)
        error = math.sqrt(own / policies + 2 * by_episode * _SEED_CORRELATION / self.tasks)
        freedom = self.tasks * max(1, self.seeds - 1)
        found = (scipy.stats.t.ppf(0.975, freedom) + scipy.stats.t.ppf(POWER, freedom)) * error
        if policies == _FEWEST_POLICIES:  # every one of the pairs must then go the same way
            found = max(found, scipy.stats.norm.ppf(POWER ** (1 / policies)) * math.sqrt(own))
        return float(found)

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
            return f"{self.name}: {text}."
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
            jobs = (plan.jobs[job] for entry in shifted for job in entry.evaluations.values())
            episodes = round(fmean(job.settings["episodes"] for job in jobs))
            conditions = fmean(len(entry.kinds) or 1 for entry in shifted)
            tasks = len(group_by(shifted, "task"))
            found.append(Design(variant, len(plan.study.seeds), tasks, conditions, episodes))
    return found
