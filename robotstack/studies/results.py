"""This module reads a study's results, and arranges their scores as matrices of seeds x tasks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from robotstack.core.files import read_jsonl
from robotstack.encoders.catalogue import catalogue
from robotstack.evaluation.results import read_outcomes
from robotstack.evaluation.shared_starts import Sample, start_effects
from robotstack.policies.runs import METRICS_FILE
from robotstack.reporting.measurements import group_by
from robotstack.reporting.run_history import RunHistory
from robotstack.studies.jobs import BEST_RETURN, PolicyEntry, Results, StudyFolder, episode_score
from robotstack.studies.race import eliminations, round_ends


@dataclass(frozen=True)
class PolicyScores(PolicyEntry):
    """This is a policy's entry, with the conditions in which it has been evaluated."""

    results: Results = field(default_factory=dict)
    """Each condition's result. An eliminated encoder has that of its last round."""
    scores: dict[str, float] = field(default_factory=dict)
    """Each condition's score, from 0 to 1."""
    starts: dict[str, np.ndarray] = field(default_factory=dict)
    """What each initial state adds to the error of each condition's score."""

    def score(self, measure: str) -> float:
        """Return the weighted mean over the measure's conditions, or NaN until all of them have a result."""
        weights = self.weights(measure)
        return fmean([self.scores.get(name, np.nan) for name in weights], list(weights.values()))


class StudyScores:
    def __init__(self, folder: StudyFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        self.by_job = folder.results(self.manifest.labels)
        entries = [entry for entry in self.manifest.policies if entry.evaluations]
        rounds = (job for entry in entries for own in entry.rounds.values() for job in own)
        self._rounds = folder.results(rounds)
        missing: dict[tuple[str, str], set[str]] = defaultdict(set)
        for entry in entries:
            missing[entry.variant, entry.encoder] |= set(entry.evaluations.values()).difference(self.by_job)
        decided = eliminations(entries, self._rounds)
        self.eliminated = {key: own for key, own in decided.items() if missing[key]}
        """The eliminations by variant and encoder, but for encoders that were evaluated in full later."""
        self.skipped = {job for key in self.eliminated for job in missing[key]}
        """The jobs that those encoders did not need."""
        self.families = {
            name: "ViT" if row.architecture.startswith(("vit", "deit")) else "ResNet"
            for name, row in catalogue().items()
            if row.architecture.startswith(("vit", "deit", "resnet"))
        }
        self.policies = [self._scored(entry) for entry in entries]

    def failures(self) -> list[tuple[str, str]]:
        """Return each failed job's label and reason. A round goes by the label of its whole evaluation."""
        labels = {job: label for job, label in self.manifest.labels.items() if job not in self.by_job}
        for policy in self.policies:
            for name, parts in policy.rounds.items():
                if label := labels.get(policy.evaluations[name]):
                    labels |= dict.fromkeys(parts, label)
        return [(label, reason) for job, label in labels.items() if (reason := self.folder.failure(job))]

    def history(self, entry: PolicyEntry) -> RunHistory:
        run = self.folder.place("runs", entry.job)
        return RunHistory(run, read_jsonl(run / METRICS_FILE))

    def _scored(self, entry: PolicyEntry) -> PolicyScores:
        policy, left = PolicyScores(**vars(entry)), self.eliminated.get((entry.variant, entry.encoder))
        for name, job in entry.evaluations.items():
            if left:
                job = entry.rounds[name][round_ends(left.planned).index(left.played)]
            if result := (self._rounds if left else self.by_job).get(job):
                # The variance over seeds already shows that over starts which no two seeds share.
                shared = np.zeros(0) if entry.own_starts else start_effects(self._episodes(result))
                policy.results[name], policy.starts[name] = result, shared
                rate, mean_return = result["score"]["rate"], result["score"].get("mean_return")
                if rate is not None:
                    policy.scores[name] = rate
                elif mean_return is not None:  # with neither, every episode was unstable
                    policy.scores[name] = mean_return / BEST_RETURN
                if result["family"]:
                    self.families[entry.encoder] = result["family"]
        return policy

    def _episodes(self, result: dict[str, Any]) -> np.ndarray:
        """Return each initial state's score, or NaN. The first release kept them only in the log."""
        played = result.get("scores", [])
        if "scores" not in result and "log" in result:
            outcomes = read_outcomes(self.folder.place("evaluations", result["log"]))
            count = result["score"]["episodes"] + result["score"].get("unstable", 0)
            played = [episode_score(outcomes[key]) for key in sorted(outcomes)[:count]]
        places = result.get("only") or list(range(len(played)))
        scores = np.full(max(places, default=-1) + 1, np.nan)
        scores[places] = np.array(played, float)
        return scores


def samples(policies: Sequence[PolicyScores], measure: str) -> dict[str, Sample]:
    """Return each encoder's scores. One that lacks a cell is left out, since tasks differ in difficulty."""
    found, having = {}, [policy for policy in policies if policy.weights(measure)]
    width = max((len(own) for policy in policies for own in policy.starts.values()), default=0)
    for encoder, own in group_by(having, "encoder").items():
        seeds = list(group_by(own, "seed").values())
        scores = np.array([[policy.score(measure) for policy in row] for row in seeds])
        if np.isnan(scores).any():
            continue
        starts = np.zeros((*scores.shape, width))
        for seed, task in np.ndindex(scores.shape):
            policy = seeds[seed][task]
            for name, weight in policy.weights(measure).items():
                starts[seed, task, : len(policy.starts[name])] += policy.starts[name] * weight
        found[encoder] = Sample(scores, starts)
    return found
