"""This module ranks episodes by how unlike the rest they are: in pauses, jerks, length, pose and view."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.motion import Motion, gripper_columns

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


@dataclass(frozen=True, slots=True)
class Measure:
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


def rank_episodes(episodes: Mapping[str, Sequence[Measure]]) -> list[Outlier]:
    """Rank every episode, the most unusual first, unless they are too few. All need the same measures."""
    if len(episodes) < MIN_EPISODES:
        return []
    measured = list(episodes.values())
    kinds, values = measured[0], np.array([[each.value for each in own] for own in measured])
    usual = np.median(values, axis=0)
    logarithmic = np.array([kind.logarithmic for kind in kinds])
    offsets = values - usual
    offsets[:, logarithmic] = np.log(values[:, logarithmic] / usual[logarithmic])
    floors = np.median([[each.min_std for each in own] for own in measured], axis=0)
    std = np.maximum(1.4826 * np.median(np.abs(offsets), axis=0), floors)
    distances = np.where([kind.either_way for kind in kinds], np.abs(offsets), offsets) / std
    outliers = []
    for name, own, distance in zip(episodes, measured, distances, strict=True):
        worst, typical = own[distance.argmax()], usual[distance.argmax()]
        reason = worst.wording.format(value=worst.value, usual=typical, ratio=worst.value / (typical or 1))
        outliers.append(Outlier(name, worst.kind, round(float(distance.max()), 2), reason, worst.row))
    return sorted(outliers, key=lambda outlier: -outlier.spreads)


def unusual(ranking: list[Outlier]) -> list[Outlier]:
    return [outlier for outlier in ranking if outlier.spreads >= UNUSUAL_SPREADS]


def motion_measures(episode: Episode) -> Iterator[Measure]:
    motion, qpos = Motion.of(episode), episode.qpos
    pose, rate, moving = motion.pose, motion.rate_hz, motion.moving_rows()
    wording = "its length in rows is {value:.0f}, where {usual:.0f} is usual"
    yield Measure("length", len(episode), 0.08, wording, logarithmic=True, either_way=True)
    grippers = gripper_columns(qpos, episode.joint_names)
    for joint, mean, size, gripper in zip(
        episode.joint_names, qpos.mean(0), motion.sizes, grippers, strict=False
    ):
        # One string serves all episodes. A finger that is not used rests anywhere.
        wording = sys.intern(f"its mean {literal(joint)} is {{value:.4g}}, where {{usual:.4g}} is usual")
        yield Measure("pose", float(mean), float(size) * (0.15 if gripper else 0.1), wording, either_way=True)
    wording = "it is idle for {value:.1f} s at its ends, where {usual:.1f} s is usual. `data trim` cuts that"
    yield Measure("idle", (len(episode) - len(moving)) / rate, 0.3, wording)
    still = moving.start + np.flatnonzero(motion.still_rows()[moving.start : moving.stop])
    longest = max(np.split(still, np.flatnonzero(np.diff(still) > 1) + 1), key=len)
    row = int(longest[0]) if len(longest) else None
    wording = "it pauses for {value:.1f} s in all, where {usual:.1f} s is usual"
    wording += f". The longest pause starts at {row / rate:.1f} s" if row is not None else ""
    yield Measure("pause", len(still) / rate, 0.15, wording, row)
    # A jerk is a change of speed from one row to the next. A gripper may rightly snap shut.
    changes = np.zeros_like(pose)
    snapping = np.r_[grippers, gripper_columns(episode.applied_action, episode.action_names)]
    changes[1:-1] = np.abs(np.diff(pose, 2, axis=0)) * ~np.pad(snapping, (0, pose.shape[1] - len(snapping)))
    row, column = map(int, np.unravel_index(changes.argmax(), changes.shape))
    joint = literal(motion.names[column])
    wording = f"its {joint} jerks at {row / rate:.1f} s, {{ratio:.1f}} times as hard as usual"
    yield Measure("jerk", changes.max() + _NEGLIGIBLE_JERK, 0.2, wording, row, logarithmic=True)
    typical = np.median(changes[moving or slice(None)].max(1)) + _NEGLIGIBLE_JERK
    wording = "it shakes {ratio:.1f} times as much as is usual"
    yield Measure("shaking", float(typical), 0.15, wording, logarithmic=True)


def literal(text: str) -> str:
    """Return text that stays as it is in a measure's wording."""
    return text.replace("{", "{{").replace("}", "}}")
