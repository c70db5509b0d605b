"""This module eliminates an encoder from a study's evaluation once another is sure enough to end ahead.

Each policy rolls out each condition's initial states in a random order of its own, the same for every
encoder. The finished episodes are thus a random sample of the study, however they depend on each other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robotstack.core.stamps import digest
from robotstack.reporting.measurements import group_by
from robotstack.studies.jobs import PolicyEntry, Results, headline, with_most_demos

_FRACTIONS = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the episodes, after each round but the last


@dataclass(frozen=True)
class Elimination:
    by: str
    """The encoder that beat it."""
    played: int
    planned: int
    """The episodes that it had in each condition, and those that it would have had."""


def round_ends(episodes: int) -> list[int]:
    """Return how many episodes a condition has had after each round but the last, which takes the rest."""
    return sorted({math.ceil(episodes * fraction) for fraction in _FRACTIONS} - {episodes})


def episode_order(episodes: int, *cell: Any) -> list[int]:
    """Shuffle a cell's episodes by their hashes, which no library's version changes."""
    return sorted(range(episodes), key=lambda index: digest(*cell, index))


def eliminations(policies: Sequence[PolicyEntry], results: Results) -> dict[tuple[str, str], Elimination]:
    """Return the eliminations by variant and encoder. Only results decide, so resuming changes none."""
    from robotstack.evaluation import sequential  # scipy would slow --help

    found = {}
    for variant, own in group_by([entry for entry in policies if entry.rounds], "variant").items():
        by_encoder = group_by(own, "encoder")
        names, planned = list(by_encoder), own[0].episodes
        if len(names) > 1 and planned and (stops := round_ends(planned)):
            scores = np.stack([_weighted_scores(entries, results, stops) for entries in by_encoder.values()])
            threshold = sequential.log_threshold(len(names))
            beaten = sequential.eliminations(scores, threshold, planned=planned, stops=stops)
            for loser, end in beaten.items():
                found[variant, names[loser]] = Elimination(names[end.by], end.looks, planned)
    return found


def _weighted_scores(entries: Sequence[PolicyEntry], results: Results, stops: Sequence[int]) -> np.ndarray:
    """Return episodes x cells, weighted as in the ranking, with NaN from the first unfinished round on."""
    ranked = with_most_demos(entries)
    measure = headline(ranked)
    cells = [
        (entry.rounds[name], share) for entry in ranked for name, share in entry.weights(measure).items()
    ]
    scores = np.full((stops[-1], len(cells)), np.nan)
    for index, played in enumerate(stops):
        if not all(jobs[index] in results for jobs, _ in cells):
            break
        scores[:played] = np.array([results[jobs[index]]["scores"] for jobs, _ in cells], float).T
    weights = np.array([weight for _, weight in cells])
    return scores.clip(0, 1) * weights / weights.max()
