"""This module ranks episodes by how unlike the rest they are: in pauses, jerks, length, pose and view."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from robotstack.data.episode import Episode
from robotstack.datatools.motion import is_gripper, moving_rows, poses, still_rows

MIN_EPISODES = 8  # fewer do not show what is usual
UNUSUAL_SPREADS = 3.0
OUTLIER_SPREADS = 5.0
_NEGLIGIBLE_JERK = 1e-3  # radians or metres a row, less than one tick of a motor


@dataclass(frozen=True)
class Outlier:
    """An outlier is the way in which one episode differs most from the rest."""

    file: str
    kind: str
    spreads: float
    """The robust z-score: the distance from the median of the episodes, in robust standard deviations."""
    reason: str
    row: int | None = None
    """The row to look at."""


@dataclass(frozen=True)
class _Measure:
    kind: str
    value: float
    min_std: float
    """A floor, so that a measure on which a scripted expert never varies makes no outliers of noise."""
    wording: str
    """A sentence with places for `value`, `usual` and their `ratio`."""
    row: int | None = None
    logarithmic: bool = False
    either_way: bool = False
    """Whether less than usual is odd too."""


def rank_episodes(episodes: Mapping[str, Episode], cameras: bool = True) -> list[Outlier]:
    """Rank every episode, the most unusual first, unless they are too few. Their signatures must agree."""
    if len(episodes) < MIN_EPISODES:
        return []
    measured = [list(_motion(episode)) for episode in episodes.values()]
    if cameras and next(iter(episodes.values())).cameras:
        from robotstack.datatools.camera_moves import camera_moves  # which needs torch

        for camera, moves in camera_moves(list(episodes.values())).items():
            for own, (distance, row, words) in zip(measured, moves, strict=True):
                wording = _literal(f"its camera {camera} {words}")
                own.append(_Measure("camera", distance, 0.002, wording, row))
    kinds, values = measured[0], np.array([[each.value for each in own] for own in measured])
    usual = np.median(values, axis=0)
    logarithmic = np.array([kind.logarithmic for kind in kinds])
    offsets = values - usual
    offsets[:, logarithmic] = np.log(values[:, logarithmic] / usual[logarithmic])
    std = np.maximum(1.4826 * np.median(np.abs(offsets), axis=0), [kind.min_std for kind in kinds])
    distances = np.where([kind.either_way for kind in kinds], np.abs(offsets), offsets) / std
    outliers = []
    for name, own, distance in zip(episodes, measured, distances, strict=True):
        worst, typical = own[distance.argmax()], usual[distance.argmax()]
        reason = worst.wording.format(value=worst.value, usual=typical, ratio=worst.value / (typical or 1))
        outliers.append(Outlier(name, worst.kind, round(float(distance.max()), 2), reason, worst.row))
    return sorted(outliers, key=lambda outlier: -outlier.spreads)


def unusual(ranking: list[Outlier]) -> list[Outlier]:
    return [outlier for outlier in ranking if outlier.spreads >= UNUSUAL_SPREADS]


def _motion(episode: Episode) -> Iterator[_Measure]:
    (pose, names), rate = poses(episode), episode.rate_hz
    wording = "its length in rows is {value:.0f}, where {usual:.0f} is usual"
    yield _Measure("length", len(episode), 0.08, wording, logarithmic=True, either_way=True)
    for joint, mean in zip(episode.joint_names, episode.qpos.mean(0), strict=True):
        wording = f"its mean {_literal(joint)} is {{value:.4g}}, where {{usual:.4g}} is usual"
        yield _Measure("pose", mean, 0.1, wording, either_way=True)
    moving = moving_rows(pose)
    wording = "it is idle for {value:.1f} s at its ends, where {usual:.1f} s is usual. `data trim` cuts that"
    yield _Measure("idle", (len(episode) - len(moving)) / rate, 0.3, wording)
    still = moving.start + np.flatnonzero(still_rows(pose, rate)[moving.start : moving.stop])
    longest = max(np.split(still, np.flatnonzero(np.diff(still) > 1) + 1), key=len)
    row = int(longest[0]) if len(longest) else None
    wording = "it pauses for {value:.1f} s in all, where {usual:.1f} s is usual"
    wording += f". The longest pause starts at {row / rate:.1f} s" if row is not None else ""
    yield _Measure("pause", len(still) / rate, 0.15, wording, row)
    # A jerk is a change of speed from one row to the next. A gripper may rightly snap shut.
    changes = np.zeros_like(pose)
    changes[1:-1] = np.abs(np.diff(pose, 2, axis=0)) * ~is_gripper(names)
    row, column = map(int, np.unravel_index(changes.argmax(), changes.shape))
    joint = _literal(names[column])
    wording = f"its {joint} jerks at {row / rate:.1f} s, {{ratio:.1f}} times as hard as usual"
    yield _Measure("jerk", changes.max() + _NEGLIGIBLE_JERK, 0.2, wording, row, logarithmic=True)
    typical = np.median(changes[moving or slice(None)].max(1)) + _NEGLIGIBLE_JERK
    wording = "it shakes {ratio:.1f} times as much as is usual"
    yield _Measure("shaking", float(typical), 0.15, wording, logarithmic=True)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
