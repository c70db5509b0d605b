"""Which rows are learned from, how far their targets reach, and how often each is drawn."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from robotstack.data.episode import Episode
from robotstack.training.config import LEAD_IN, OPERATOR_SHARE


@dataclass(frozen=True)
class Sampling:
    folders: tuple[Path, ...] = ()
    """The folder of each episode. Only `weights` need them."""
    weights: Mapping[Path, float] = field(default_factory=dict)
    """In proportion to each folder's share of the draws. With none, all folders are one pool of rows."""
    operator_share: float | None = None
    lead_in: float | None = None

    def target_ends(self, episode: Episode) -> np.ndarray:
        """For each row, the row before which its chunk of targets ends, or 0 if it is left out.

        A chunk ends where the controller changes, and before the rows that led to a failure: the policy's
        last ones before a take-over, and all since it last got control in an episode that failed.
        """
        rows, operator = len(episode), episode.intervention
        if operator is None:
            return np.full(rows, rows)
        lead_in = round((LEAD_IN if self.lead_in is None else self.lead_in) * episode.rate_hz)
        ends = np.zeros(rows, np.int64)
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(operator)) + 1), rows]):
            if not operator[start] and end < rows:
                end = max(start, end - lead_in)
            elif not operator[start] and episode.info.success is False:
                end = start
            ends[start:end] = end
        return ends

    def chances(self, episodes: np.ndarray, operator: np.ndarray) -> np.ndarray | None:
        """For samples, given each one's episode and whether it is a correction. None if all are alike."""
        if not self.weights and not operator.any():
            return None
        pools = [
            (np.array([own == folder for own in self.folders])[episodes], weight)
            for folder, weight in self.weights.items()
        ]
        chances = np.zeros(len(episodes))
        for pool, weight in pools or [(np.ones(len(episodes), bool), 1.0)]:
            if pool.any():
                chances[pool] = weight * self._within_pool(operator[pool])
        return chances / chances.sum()

    def _within_pool(self, operator: np.ndarray) -> np.ndarray:
        corrections, others = operator.sum(), (~operator).sum()
        if not (corrections and others):
            return np.full(len(operator), 1 / len(operator))
        share = self.operator_share or max(OPERATOR_SHARE, corrections / len(operator))
        return np.where(operator, share / corrections, (1 - share) / others)
