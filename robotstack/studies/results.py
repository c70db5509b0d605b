"""A study's results as matrices of scores, seeds x tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from robotstack.encoders.catalogue import catalogue
from robotstack.reporting.measurements import IN_DOMAIN, SHIFTED, group_by
from robotstack.sim.shifts import UNSHIFTED
from robotstack.studies.jobs import PolicyEntry, StudyFolder

_BEST_RETURN = 1000  # of dm-control's tasks, which have no success


@dataclass(frozen=True)
class PolicyScores:
    entry: PolicyEntry
    scores: dict[str, float]
    """From 0 to 1, for the conditions that have been evaluated."""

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
        self.families = {
            name: "ViT" if row.architecture.startswith(("vit", "deit")) else "ResNet"
            for name, row in catalogue().items()
            if row.architecture.startswith(("vit", "deit", "resnet"))
        }
        self.policies = [self._scored(entry) for entry in self.manifest.policies if entry.evaluations]

    def failures(self) -> list[tuple[str, str]]:
        unfinished = (job for job in self.manifest.labels if job not in self.by_job)
        return [
            (self.manifest.labels[job], reason) for job in unfinished if (reason := self.folder.failure(job))
        ]

    def _scored(self, entry: PolicyEntry) -> PolicyScores:
        scores = {}
        for name, job in entry.evaluations.items():
            if result := self.by_job.get(job):
                rate, mean_return = result["score"]["rate"], result["score"].get("mean_return")
                if rate is not None:
                    scores[name] = rate
                elif mean_return is not None:  # with neither, every episode was unstable
                    scores[name] = mean_return / _BEST_RETURN
                if result["family"]:
                    self.families[entry.encoder] = result["family"]
        return PolicyScores(entry, scores)


def with_most_demos(policies: Sequence[PolicyScores]) -> list[PolicyScores]:
    tasks = group_by(policies, "entry.task")
    most = {task: max(policy.entry.demos or 0 for policy in own) for task, own in tasks.items()}
    return [policy for policy in policies if (policy.entry.demos or 0) == most[policy.entry.task]]


def matrices(policies: Sequence[PolicyScores], measure: str) -> dict[str, np.ndarray]:
    """By encoder, seeds x tasks. One with a cell missing is left out: tasks differ in difficulty."""
    found = {}
    having = (policy for policy in policies if policy.conditions(measure))
    for encoder, own in group_by(having, "entry.encoder").items():
        seeds = group_by(own, "entry.seed").values()
        scores = np.array([[policy.score(measure) for policy in row] for row in seeds])
        if not np.isnan(scores).any():
            found[encoder] = scores
    return found
