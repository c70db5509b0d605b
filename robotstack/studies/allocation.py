"""This module shares a task's episodes among its conditions, by how the encoders differed in a pilot.

It is Neyman's allocation, which gives a weighted sum of differences its least variance. It looks only at
how often encoders disagree, and never at which one won, so it favours none.
"""

from collections.abc import Sequence

import numpy as np

from robotstack.reporting.measurements import group_by
from robotstack.studies.jobs import PolicyEntry, Results, headline

Allocation = dict[tuple[str, str, int | None], dict[str, int]]
"""Each condition's episodes, by a policy's `cell`."""


def allocate(policies: Sequence[PolicyEntry], results: Results) -> Allocation | None:
    """Return None until the pilot has finished."""
    allocation = {}
    for cell, own in group_by([entry for entry in policies if entry.pilot], "cell").items():
        if not all(job in results for entry in own for job in entry.evaluations.values()):
            return None
        first, seeds = own[0], group_by(own, "seed").values()
        assert first.pilot and first.episodes
        weights = first.weights(headline(own))
        needs = []
        for name in first.evaluations:
            scores = [[results[entry.evaluations[name]]["scores"] for entry in row] for row in seeds]
            needs.append(weights.get(name, min(weights.values())) * _disagreement(np.array(scores, float)))
        counts = _shared(np.array(needs), first.episodes * len(needs), first.pilot)
        allocation[cell] = dict(zip(first.evaluations, counts, strict=True))
    return allocation


def _disagreement(scores: np.ndarray) -> float:
    """Return the standard deviation between encoders on one start. `scores` is seeds x encoders x starts.

    It counts one more start, on which one encoder differs by half, since a small pilot may miss a rare case.
    """
    variances = np.nan_to_num(scores).var(1).ravel()
    return float(np.sqrt((variances.sum() + 0.25 / scores.shape[1]) / (len(variances) + 1)))


def _shared(needs: np.ndarray, total: int, least: int) -> list[int]:
    """Give each further episode to the condition in which it takes most off the variance."""
    counts = np.full(len(needs), least)
    for _ in range(total - counts.sum()):
        counts[np.argmax(needs**2 / (counts * (counts + 1)))] += 1
    return counts.tolist()
