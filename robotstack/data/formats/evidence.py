"""This module measures what an episode's own numbers say of its rate, and of its kind of action."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from robotstack.data.formats.presets import TIME_KEYS
from robotstack.data.formats.raw import RawEpisode, is_table

MIN_ROWS = 10
"""Fewer rows than this can resemble anything, so their motion is no ground for a refusal."""
RATE_TOLERANCE = 0.15
"""This tells 25 Hz from 30, and passes a recorder that runs a little slow."""
_RATES = (2, 500)  # Hz; only one of s, ms, us and ns puts a column of times in this range
_USUAL_RATES = np.array([5, 10, 15, 20, 25, 30, 50, 60, 100])
_SAMPLED_ROWS, _MAX_COLUMNS = 200, 128  # for comparing every action with every joint


class Clock(NamedTuple):
    """A clock is the array that holds each row's time."""

    key: str
    unit: float
    """In seconds."""
    gaps: np.ndarray
    """The seconds from each row to the next."""
    rate_hz: float

    @property
    def is_measured(self) -> bool:
        """Tell whether it says more than a row's number does. LeRobot's is that number over the rate."""
        return bool(np.ptp(self.gaps) * self.rate_hz > 0.01)


def find_clock(raw: RawEpisode, rows: int, patterns: Sequence[str] | None) -> Clock | None:
    """Look among the arrays that `patterns` name, or else among those with a usual name."""
    for key in (
        key for pattern in ((TIME_KEYS,) if patterns is None else patterns) for key in raw.find(pattern)
    ):
        array = raw.arrays[key]
        if not is_table(array) or math.prod(array.shape[1:]) != 1 or rows < 3 or abs(len(array) - rows) > 1:
            continue
        with suppress(ValueError):  # it was never filled
            gaps = np.diff(raw.detach(array)[:].ravel().astype(np.float64))
            if not (np.isfinite(gaps).all() and (usual := np.median(gaps)) > 0):
                continue
            # The mean is right where rows repeat a camera's time, and a stall must not count towards it.
            period = gaps[(gaps >= 0) & (gaps < 2.5 * usual)].mean()
            for unit in 1, 1e-3, 1e-6, 1e-9:
                if _RATES[0] <= (rate := 1 / (period * unit)) <= _RATES[1] or math.isclose(rate, _RATES[0]):
                    return Clock(key, unit, gaps * unit, _rounded(rate))
    return None


def rates_differ(one: float, other: float, tolerance: float = RATE_TOLERANCE) -> bool:
    return 1 - min(one, other) / max(one, other) > tolerance


def rate_from_velocities(qpos: np.ndarray, qvel: np.ndarray) -> float | None:
    """A velocity is the change in a row, times the rate. Return None unless the two clearly go together."""
    changes, speeds = np.diff(qpos, axis=0), (qvel[1:] + qvel[:-1]) / 2
    products, travels = (changes * speeds).sum(0), (changes**2).sum(0)
    if len(qpos) < 3 or products.sum() <= 0.9 * np.linalg.norm(changes) * np.linalg.norm(speeds):
        return None
    # A stiff joint has slowed down by the time that it is read, so the higher estimates are the truer ones.
    moving = travels > 0.01 * travels.max()
    rate = float(np.percentile(products[moving] / travels[moving], 75))
    return _rounded(rate) if _RATES[0] <= rate <= _RATES[1] else None  # or they have other units


def follows(actions: np.ndarray, qpos: np.ndarray) -> bool:
    """Tell whether actions lie near the joints, as targets do. Either may have more, such as a base's."""
    if (moving := np.count_nonzero(np.ptp(actions, axis=0))) and count_targets(actions, qpos) > moving / 2:
        return True
    # Joints that hardly move can only be compared where they lie.
    width = min(actions.shape[1], qpos.shape[1])
    if not width or abs(actions.shape[1] - qpos.shape[1]) > 3:
        return False
    gaps, sizes = np.abs(actions[:, :width] - qpos[:, :width]).mean(0), np.abs(qpos[:, :width]).mean(0)
    return bool(gaps.sum() < 0.5 * sizes.sum() or np.mean(gaps < 0.2 * sizes) > 0.5)


def count_targets(actions: np.ndarray, qpos: np.ndarray) -> int:
    """Count the actions that some joint, in whatever column, stays close to as it moves."""
    actions, qpos = _sample(actions), _sample(qpos)
    gaps = np.abs(actions[:, :, None] - qpos[:, None]).mean(0)
    return int((gaps < 0.35 * qpos.std(0) - 1e-9).any(1).sum())


def displaces(actions: np.ndarray, qpos: np.ndarray) -> bool:
    """Tell whether actions go with the joints' changes, or stay near zero while the joints do not."""
    if np.abs(actions).mean() < 0.25 * np.abs(qpos).mean():
        return True
    pushes, changes = _sample(actions[:-1]), _sample(np.diff(qpos, axis=0))
    pushes, changes = pushes - pushes.mean(0), changes - changes.mean(0)
    bounds = np.outer(np.linalg.norm(pushes, axis=0), np.linalg.norm(changes, axis=0))
    return bool((pushes.T @ changes > 0.8 * bounds + 1e-9).any(1).mean() > 0.5)


def _rounded(rate_hz: float) -> float:
    usual = _USUAL_RATES[np.abs(_USUAL_RATES - rate_hz).argmin()]
    return float(usual if abs(usual / rate_hz - 1) < 0.05 else round(rate_hz))


def _sample(values: np.ndarray) -> np.ndarray:
    return values[:: 1 + len(values) // _SAMPLED_ROWS, :_MAX_COLUMNS]
