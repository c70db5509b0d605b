"""This module checks a camera's frames against the joints, and the last one against the demonstrations'.

It works on thumbnails, so it needs no encoder, and is quick enough for the control loop. Frozen and jumping
views are told from an episode's own frames, so another table or other light raises no alarm.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SHAPE = 24, 32, 3
_SAMPLES = 3  # pixels to a side of each cell
_UNCHANGED = 3  # grey levels, by which no cell of a frozen view changes
_REPEATS = 2  # looks that may get the same frame again, from a slow camera
_LEAST_CHANGE = 0.02  # of the view's contrast, below which a change is noise
_REMEMBERED = 20  # changes, whose median is this episode's own noise
_ODD_CELLS, _NEAR = 4, 2  # in another scene so many cells are unlike all that are so near to them

Look = tuple[np.ndarray, np.ndarray]
"""A thumbnail, and the pose at which it was seen."""


def thumbnail(image: np.ndarray) -> np.ndarray:
    rows, columns = (
        ((np.arange(side * _SAMPLES) + 0.5) * own / (side * _SAMPLES)).astype(int)
        for side, own in zip(SHAPE[:2], image.shape, strict=False)
    )
    samples = image.take(rows, 0).take(columns, 1).reshape(SHAPE[0], _SAMPLES, SHAPE[1], _SAMPLES, 3)
    return (samples.sum(1, np.uint16).sum(2, np.uint16) // _SAMPLES**2).astype(np.uint8)


def as_seen(qpos: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """A camera sees where the joints are, and not where they were told to be."""
    return qpos if len(qpos) == len(pose) else pose


@dataclass(frozen=True)
class View:
    """This is what the demonstrations say of one camera."""

    weights: np.ndarray
    """From how far each value of the pose has moved, and a 1, these give how much the view changes."""
    firsts: np.ndarray
    lasts: np.ndarray
    """The thumbnails with which the demonstrations began, and ended."""

    @classmethod
    def of(cls, demonstrations: Sequence[Sequence[Look]]) -> Self:
        from scipy.optimize import nnls

        moves, changes = [np.zeros(len(demonstrations[0][0][1]) + 1)], [0.0]
        for looks in demonstrations:
            for (before, then), (after, now) in pairwise(looks):
                moves.append(np.append(np.abs(now - then), 1))
                changes.append(_change(before, after))
        firsts, lasts = (np.stack([looks[at][0] for looks in demonstrations]) for at in (0, -1))
        return cls(nnls(np.array(moves), np.array(changes), maxiter=10_000)[0], firsts, lasts)


class ViewCheck:
    """This checks one camera during one episode."""

    def __init__(self, view: View, arms: np.ndarray, left_out: int | None = None) -> None:
        """`arms` marks the values of a pose whose motion a camera should see."""
        self._view, self._arms = view, arms
        self._kept = np.arange(len(view.firsts)) != left_out
        self._last: Look | None = None  # at which the view last changed
        self._repeats = 0  # looks since then
        self._changes = deque[float](maxlen=_REMEMBERED)
        self.unfamiliar: float | None = None
        """How much the episode's first frame differed from the demonstrations' first ones."""

    def resume(self) -> None:
        """Much may have changed while nobody looked."""
        self._last, self._repeats = None, 0

    def look(self, small: np.ndarray, pose: np.ndarray) -> dict[str, float]:
        """Return how far the arms have moved in a frozen view, or how many times too much the view jumped."""
        if self.unfamiliar is None:
            self.unfamiliar = _novelty(small, self._view.firsts[self._kept])
        if self._last is None:
            self._last = small, pose
            return {}
        before, then = self._last
        if np.abs(small.astype(np.int16) - before).max() <= _UNCHANGED:
            self._repeats += 1
            return {"frozen": np.abs(pose - then)[self._arms].max(initial=0) * (self._repeats > _REPEATS)}
        self._last, self._repeats, change = (small, pose), 0, _change(before, small)
        expected = self._view.weights @ np.append(np.abs(pose - then), 1)
        noise = np.median(self._changes) if self._changes else np.inf
        self._changes.append(change)
        return {"jumped": change / (max(expected, noise) + _LEAST_CHANGE)}

    def unfinished(self, small: np.ndarray) -> float:
        """Return how much more a frame differs from the demonstrations' last ones than the first did."""
        return _novelty(small, self._view.lasts[self._kept]) - 2 * (self.unfamiliar or 0.0)


def _normalised(small: np.ndarray) -> np.ndarray:
    """A camera's exposure and white balance drift."""
    centred = small - small.mean((-3, -2), np.float32, keepdims=True)
    return centred / (np.abs(centred).mean((-3, -2, -1), keepdims=True) + 1)


def _change(before: np.ndarray, after: np.ndarray) -> float:
    """Return the median cell's change, which an arm or an object that passes leaves alone."""
    old, new = (each.reshape(-1, 3).astype(np.float32) + 1 for each in (before, after))
    exposure, contrast = np.median(new / old, axis=0), np.abs(new - new.mean(0)).mean() + 1
    return float(np.median(np.abs(new - exposure * old).mean(1)) / contrast)


def _novelty(small: np.ndarray, known: np.ndarray) -> float:
    """Return by how much the oddest few cells lie outside what is known of them and of their neighbours."""
    if not len(known):
        return np.inf
    seen, known = _normalised(small), _normalised(known)
    low, high = (
        extreme(sliding_window_view(padded, (2 * _NEAR + 1,) * 2, (0, 1)), (3, 4))
        for extreme in (np.min, np.max)
        for padded in [np.pad(extreme(known, 0), [(_NEAR, _NEAR), (_NEAR, _NEAR), (0, 0)], mode="edge")]
    )
    return float(np.sort(np.abs(seen - seen.clip(low, high)).max(2), axis=None)[-_ODD_CELLS])
