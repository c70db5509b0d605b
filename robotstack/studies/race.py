"""Evaluation in rounds, which an encoder leaves once another is sure enough to end ahead of it.

Each policy plays each condition's starts in a random order of its own, the same for every encoder. What has
been played is thus a random sample of the whole study, however the episodes depend on each other.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robotstack.evaluation.sequential import defeats, log_threshold
from robotstack.reporting.measurements import group_by
from robotstack.sim.shifts import UNSHIFTED
from robotstack.studies.jobs import PolicyEntry, digest

_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the episodes, by the end of each round but the last
Results = Mapping[str, Mapping[str, Any]]
"""By job."""


@dataclass(frozen=True)
class Exit:
    by: str
    """The encoder that beat it."""
    round: int
    """The last that it played, from 0."""
    played: int
    planned: int
    """Episodes in each condition."""


def round_ends(episodes: int) -> list[int]:
    """How many episodes a condition has had after each round, but for the last, which plays the rest."""
    return sorted({math.ceil(episodes * share) for share in _SHARES} - {episodes})


def playing_order(episodes: int, *cell: Any) -> list[int]:
    """By hashes, which no library's version changes."""
    return sorted(range(episodes), key=lambda index: digest(*cell, index))


def exits(policies: Sequence[PolicyEntry], results: Results) -> dict[tuple[str, str], Exit]:
    """By variant and encoder. The rounds' results alone decide, so a resumed race goes the same way."""
    found = {}
    for variant, own in group_by([entry for entry in policies if entry.rounds], "variant").items():
        by_encoder = group_by(own, "encoder")
        names, planned = list(by_encoder), own[0].episodes
        if len(names) > 1 and planned and round_ends(planned):
            stops = round_ends(planned)
            scores = np.stack([_played(entries, results, stops) for entries in by_encoder.values()])
            threshold = log_threshold(len(names))
            for loser, defeat in defeats(scores, threshold, planned=planned, stops=stops).items():
                found[variant, names[loser]] = Exit(
                    names[defeat.by], stops.index(defeat.looks), defeat.looks, planned
                )
    return found


def _played(entries: Sequence[PolicyEntry], results: Results, stops: Sequence[int]) -> np.ndarray:
    """Looks x cells, weighted as in the score that ranks. NaN from the first round that lacks a result."""
    most = {task: max(entry.demos or 0 for entry in own) for task, own in group_by(entries, "task").items()}
    ranked = [entry for entry in entries if (entry.demos or 0) == most[entry.task]]
    ranked = [entry for entry in ranked if entry.kinds] or ranked
    cells = [
        (entry.rounds[name], 1 / (len(entry.kinds) or 1))
        for entry in ranked
        for name in entry.kinds or [UNSHIFTED]
    ]
    scores = np.full((stops[-1], len(cells)), np.nan)
    for index, played in enumerate(stops):
        if not all(jobs[index] in results for jobs, _ in cells):
            break
        scores[:played] = np.array([results[jobs[index]]["scores"] for jobs, _ in cells], float).T
    weights = np.array([weight for _, weight in cells])
    return scores.clip(0, 1) * weights / weights.max()
