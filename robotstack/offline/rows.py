"""This module chooses the rows that every run is scored on, and reads their observations."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from robotstack.core.robot import Observation
from robotstack.data.episode import Episode, episode_key, seen_rows
from robotstack.data.labels import sentence_of
from robotstack.evaluation.action_error import Targets, targets_of

_ROWS_AN_EPISODE = 4  # at the least; where the samples do not reach, some episodes are left out
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Rows:
    """Each sample is one row of one episode."""

    episodes: Sequence[Episode]
    cameras: tuple[str, ...]
    which: np.ndarray
    """Each sample's position among the episodes."""
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, samples: np.ndarray) -> "Rows":
        return replace(self, which=self.which[samples], rows=self.rows[samples])

    def targets(self, steps: int) -> Targets:
        ends = np.empty_like(self.rows)
        for position in np.unique(self.which):
            own = self.which == position
            ends[own] = _target_ends(self.episodes[position])[self.rows[own]]
        return targets_of(
            self.episodes, self.which, self.rows, self.rows[:, None] + np.arange(steps) < ends[:, None]
        )

    def observations(self) -> Iterator[Observation]:
        for position, row in zip(self.which.tolist(), self.rows.tolist(), strict=True):
            episode = self.episodes[position]
            images, state = {camera: episode.image(camera, row) for camera in self.cameras}, episode.state
            state, time = None if state is None else state[row], row / episode.rate_hz
            yield Observation(episode.qpos[row], images, time, state=state, task=sentence_of(episode))

    def like_moments(self, candidates: Collection[int]) -> "Rows | None":
        """Return, for each sample, a row of another episode at about the same pose and progress.

        Its frames are as real as the sample's own and show the arms in much the same place, so what they take
        from a policy is where this episode's objects lie. None means that there is no other episode.
        """
        distinct = {episode_key(self.episodes[position]): position for position in candidates}
        if len(distinct) < 2:
            return None
        which, rows = [], []
        for sample, (position, row) in enumerate(zip(self.which, self.rows, strict=True)):
            episode = self.episodes[position]
            own_key = episode_key(episode)
            others = [other for key, other in distinct.items() if key != own_key]
            which.append(others[sample % len(others)])
            other = self.episodes[which[-1]]
            seen, qpos = seen_rows(other, self.cameras), episode.qpos
            distance = np.abs(seen / len(other) - row / len(episode))
            if travel := np.ptp(qpos, axis=0).sum():
                distance += np.abs(other.qpos[seen] - qpos[row]).sum(1) / travel
            rows.append(seen[distance.argmin()])
        return replace(self, which=np.array(which), rows=np.array(rows))


def scorable_rows(episode: Episode, cameras: Sequence[str]) -> np.ndarray:
    """Return the rows that have these cameras' frames, and that no policy acted on."""
    rows = seen_rows(episode, cameras)
    return rows[_target_ends(episode)[rows] > 0]


def choose_rows(
    episodes: Sequence[Episode], positions: Sequence[int], cameras: tuple[str, ...], samples: int
) -> Rows:
    """Spread at most `samples` evenly over the episodes at these positions."""
    chosen = np.array(positions)[spread(len(positions), max(1, samples // _ROWS_AN_EPISODE))]
    rows = []
    for number, position in enumerate(chosen):
        own = scorable_rows(episodes[position], cameras)
        # Each episode begins at another phase, or few rows of many episodes would all show the same moments.
        rows.append(own[spread(len(own), samples // len(chosen), number * _GOLDEN_RATIO % 1)])
    return Rows(episodes, cameras, np.repeat(chosen, list(map(len, rows))), np.concatenate(rows))


def spread(total: int, most: int, phase: float = 0.0) -> np.ndarray:
    """Return at most `most` evenly spaced numbers below `total`. `phase` shifts them by a share of a gap."""
    return np.arange(total) if total <= most else ((np.arange(most) + phase) * total / most).astype(int)


def _target_ends(episode: Episode) -> np.ndarray:
    """Return, for each row, the row before which its chunk ends, or 0 where a policy acted."""
    if (operator := episode.intervention) is None:
        return np.full(len(episode), len(episode))
    ends = np.zeros(len(episode), np.int64)
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(operator)) + 1), len(episode)]):
        ends[start:end] = end if operator[start] else 0
    return ends
