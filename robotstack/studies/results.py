"""A study's results as matrices of scores, seeds x tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from robotstack.core.loop import Outcome
from robotstack.encoders.catalogue import catalogue
from robotstack.evaluation.results import read_outcomes
from robotstack.evaluation.shared_starts import Sample, start_effects
from robotstack.reporting.measurements import IN_DOMAIN, SHIFTED, group_by
from robotstack.sim.shifts import UNSHIFTED
from robotstack.studies.jobs import PolicyEntry, StudyFolder
from robotstack.studies.race import exits

_BEST_RETURN = 1000  # of dm-control's tasks, which have no success


@dataclass(frozen=True)
class PolicyScores:
    entry: PolicyEntry
    scores: dict[str, float]
    """From 0 to 1, for the conditions that have been evaluated."""
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By condition. That of its last round, where the encoder left a race."""
    starts: dict[str, np.ndarray] = field(default_factory=dict)
    """By condition, what each start adds to the score's error."""

    def conditions(self, measure: str) -> list[str]:
        """`measure` is `unshifted`, `shifted`, a kind of shift, or one shift."""
        if measure == IN_DOMAIN:
            return [UNSHIFTED]
        return [name for name, kind in self.entry.kinds.items() if measure in (SHIFTED, kind, name)]

    def score(self, measure: str) -> float:
        """The plain mean over the measure's conditions; NaN until all of them have a result."""
        return fmean(self.scores.get(name, np.nan) for name in self.conditions(measure))


class StudyScores:
    def __init__(self, folder: StudyFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        self.by_job: dict[str, dict[str, Any]] = {
            job: result for job in self.manifest.labels if (result := folder.result(job)) is not None
        }
        entries = [entry for entry in self.manifest.policies if entry.evaluations]
        rounds = [job for entry in entries for jobs in entry.rounds.values() for job in jobs]
        self._parts = {job: result for job in rounds if (result := folder.result(job))}
        unfinished = {
            (entry.variant, entry.encoder)
            for entry in entries
            if not all(job in self.by_job for job in entry.evaluations.values())
        }
        self.exits = {key: own for key, own in exits(entries, self._parts).items() if key in unfinished}
        """Of the encoders that left a race, by variant and encoder."""
        self.spared = {
            job
            for entry in entries
            if (entry.variant, entry.encoder) in self.exits
            for job in entry.evaluations.values()
        } - self.by_job.keys()
        """The jobs that they did not need."""
        self.families = {
            name: "ViT" if row.architecture.startswith(("vit", "deit")) else "ResNet"
            for name, row in catalogue().items()
            if row.architecture.startswith(("vit", "deit", "resnet"))
        }
        self.policies = [self._scored(entry) for entry in entries]

    def failures(self) -> list[tuple[str, str]]:
        labels = self.manifest.labels
        rounds = {
            part: labels[job]
            for policy in self.policies
            for name, job in policy.entry.evaluations.items()
            for part in policy.entry.rounds.get(name, ())
            if job not in self.by_job
        }
        unfinished = {job: label for job, label in (labels | rounds).items() if job not in self.by_job}
        return [(label, reason) for job, label in unfinished.items() if (reason := self.folder.failure(job))]

    def _scored(self, entry: PolicyEntry) -> PolicyScores:
        scores, results, starts = {}, {}, {}
        left = self.exits.get((entry.variant, entry.encoder))
        for name, job in entry.evaluations.items():
            if result := self._parts.get(entry.rounds[name][left.round]) if left else self.by_job.get(job):
                results[name], starts[name] = result, start_effects(self._episodes(result))
                rate, mean_return = result["score"]["rate"], result["score"].get("mean_return")
                if rate is not None:
                    scores[name] = rate
                elif mean_return is not None:  # with neither, every episode was unstable
                    scores[name] = mean_return / _BEST_RETURN
                if result["family"]:
                    self.families[entry.encoder] = result["family"]
        return PolicyScores(entry, scores, results, starts)

    def _episodes(self, result: dict[str, Any]) -> np.ndarray:
        """Each start's score, or NaN. A result from before they were stored has them in its log."""
        played = result.get("scores", [])
        if "scores" not in result and "log" in result:
            outcomes = read_outcomes(self.folder.place("evaluations", result["log"]))
            count = result["score"]["episodes"] + result["score"].get("unstable", 0)
            played = [episode_score(outcomes[key]) for key in sorted(outcomes)[:count]]
        places = result.get("only") or list(range(len(played)))
        scores = np.full(max(places, default=-1) + 1, np.nan)
        scores[places] = np.array(played, float)
        return scores


def episode_score(outcome: Outcome) -> float | None:
    if outcome.unstable:
        return None
    return (outcome.total_reward or 0.0) / _BEST_RETURN if outcome.success is None else float(outcome.success)


def with_most_demos(policies: Sequence[PolicyScores]) -> list[PolicyScores]:
    tasks = group_by(policies, "entry.task")
    most = {task: max(policy.entry.demos or 0 for policy in own) for task, own in tasks.items()}
    return [policy for policy in policies if (policy.entry.demos or 0) == most[policy.entry.task]]


def matrices(policies: Sequence[PolicyScores], measure: str) -> dict[str, np.ndarray]:
    """By encoder, seeds x tasks. One with a cell missing is left out: tasks differ in difficulty."""
    found = {}
    for encoder, seeds in _arranged(policies, measure).items():
        scores = np.array([[policy.score(measure) for policy in row] for row in seeds])
        if not np.isnan(scores).any():
            found[encoder] = scores
    return found


def samples(policies: Sequence[PolicyScores], measure: str) -> dict[str, Sample]:
    """The `matrices`, with the luck of their starts."""
    found, arranged = {}, _arranged(policies, measure)
    width = max((len(own) for policy in policies for own in policy.starts.values()), default=0)
    for encoder, scores in matrices(policies, measure).items():
        starts = np.zeros((*scores.shape, width))
        for seed, task in np.ndindex(scores.shape):
            policy = arranged[encoder][seed][task]
            names = policy.conditions(measure)
            for name in names:
                starts[seed, task, : len(policy.starts[name])] += policy.starts[name] / len(names)
        found[encoder] = Sample(scores, starts)
    return found


def _arranged(policies: Sequence[PolicyScores], measure: str) -> dict[str, list[list[PolicyScores]]]:
    """Those that have the measure, by encoder and then by seed."""
    having = group_by((policy for policy in policies if policy.conditions(measure)), "entry.encoder")
    return {encoder: list(group_by(own, "entry.seed").values()) for encoder, own in having.items()}
