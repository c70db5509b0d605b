"""This module cuts a demonstration into segments, each fixed to an object, and gives it an even pace.

A segment surrounds a moment of contact: a hand takes an object, or brings it to another or to the other
hand. Between its segments an arm is free, and takes up the difference to a new scene.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy import ndimage

from robotstack.datatools.generation.handling import (
    BRIEF,
    MOVED,
    NEAR,
    Handling,
    handlings,
    path_length,
    runs,
    without_fumbles,
)
from robotstack.datatools.generation.kinematics import hand_poses
from robotstack.datatools.generation.track import Track
from robotstack.hardware.config import SIDES

Turns = Literal["needed", "symmetric", "exact"]

ROW, KEY = 0.02, 0.1
"""Seconds from one row to the next, and from one of a plan's keys to the next."""
REST = 1.0
"""Seconds for which a generated episode holds its last pose, so that a policy learns to stay there."""
_CLEAR = 0.05  # metres by which a hand moves on after a contact, before it is free
_BESIDE = 0.2  # metres along the table, within which a thing may have been put down because of another
_ASIDE, _PRESSED = 0.025, 0.0035  # metres: the most by which a grasp is centred, and each arm's extra push
_FALL = 50  # rows in which a thing that is let go lands
_SMALL = 0.04  # metres of radius, up to which closing fingers can turn a square object to fit them
# The pace, when an arm is free and in a segment: m/s of the finger tips, and rad/s of the fastest joint.
_TIP_SPEEDS, _JOINT_SPEEDS = np.array([0.25, 0.09]), np.array([1.0, 0.6])
_GRIP_SPEED, _ROLLING = 1.5, 0.05  # strokes a second, and m/s of an object that nothing holds
_TIME_SHARE, _MAX_HURRY = 0.8, 1.5  # of an episode, which leaves a policy time; and times the pace


@dataclass(frozen=True)
class Reading:
    """A demonstration leaves these open, so they are tried. The defaults are the likeliest."""

    turns: Turns = "needed"
    """`symmetric` turns the hand with an object, less what its shape makes alike. `needed` also leaves a
    small square one to the fingers, since a camera can hardly see its turn. `exact` follows every turn."""
    beside: int = 0
    """A thing that is put down on the table belongs with the nearest object, or the next, or none."""
    tidied: bool = True
    """Whether waits and fumbles are taken out, grasps are centred, and joined parts are pressed home."""


@dataclass(frozen=True)
class Segment:
    """Its times are rows of the demonstration at first, and keys in a plan."""

    start: int
    first: int
    """The contact begins here, so that the objects' poses no longer say where the hand should go."""
    last: int
    stop: int
    target: int | None
    """The object to which it is fixed, or None for the table."""
    held: int | None = None
    """The object in the hand. It, and not the hand, then follows the demonstration."""
    steered: int | None = None
    """An object that was on the table or in both hands since the last segment, so its way mattered."""
    joins: int | None = None
    """An object that the other arm brings to meet the held one."""


@dataclass(frozen=True)
class Plan:
    track: Track
    """With a row for each key."""
    hands: np.ndarray
    """Keys x arms x 4 x 4: the poses that are asked for in the segments."""
    segments: tuple[tuple[Segment, ...], ...]
    """Each arm's."""
    holds_at_end: tuple[bool, ...]

    @property
    def involved(self) -> list[str]:
        """Return the objects to which some segment is fixed."""
        targets = {each.target for own in self.segments for each in own}
        return [name for at, name in enumerate(self.track.names) if at in targets]

    def describe(self) -> list[str]:
        """Say what each arm that handles something does."""

        def words(segment: Segment) -> str:
            item = segment.joins if segment.target is None else segment.target
            target = "a fixed place" if item is None else self.track.names[item]
            if segment.held is None:
                return f"goes to {target}"
            return f"brings {self.track.names[segment.held]} to {target}"

        arms = zip(SIDES, self.segments, strict=True)
        return [f"The {side} arm {', then '.join(map(words, own))}." for side, own in arms if own]


def make_plan(track: Track, reading: Reading, episode_steps: int) -> Plan:
    found = handlings(track)
    if reading.tidied:
        track, found = without_fumbles(track, found)
    actions = ndimage.gaussian_filter1d(track.actions, 2.5, axis=0, mode="nearest")  # without the tremor
    tips = np.stack([hand_poses(actions[:, arm, :6], arm)[:, :3, 3] for arm in range(2)], 1)
    segments = [_segments(track, found, arm, tips[:, arm], reading) for arm in range(2)]
    seconds = _durations(track, actions, tips, segments) if reading.tidied else np.full(len(actions), ROW)
    seconds /= np.clip(seconds.sum() / (_TIME_SHARE * episode_steps * ROW), 1, _MAX_HURRY)
    clock = (seconds.cumsum() - seconds[0]) / KEY
    at = np.interp(np.arange(np.ceil(clock[-1]) + 1), clock, np.arange(len(clock)))
    rows, before = at.round().astype(int), at.astype(int).clip(max=len(clock) - 2)
    keyed = actions[before] + (at - before)[:, None, None] * (actions[before + 1] - actions[before])
    hands = np.stack([hand_poses(keyed[:, arm, :6], arm) for arm in range(2)], 1)
    for own in (each for each in found if each.held and reading.tidied):
        aside = ndimage.gaussian_filter1d(_centring(track, own, segments[own.arm]), 3, mode="nearest")
        hands[:, own.arm, :3, 3] += aside[rows, None] * hands[:, own.arm, :3, 1]
        hands[:, own.arm, :3, 3] += _pressing(track, own, segments[own.arm])[rows]

    def in_keys(each: Segment) -> Segment:
        start, first, last, stop = clock[[each.start, each.first, each.last, each.stop]].round().astype(int)
        return replace(each, start=start, first=first, last=last, stop=stop)

    periods = np.full_like(track.periods, 2 * np.pi) if reading.turns == "exact" else track.periods.copy()
    if reading.turns == "needed":
        periods[(periods <= np.pi / 2) & (track.radii < _SMALL)[:, None]] = 0
    columns = {name: getattr(track, name)[rows] for name in ("hands", "objects", "touches", "contacts")}
    return Plan(
        replace(track, periods=periods, actions=keyed, **columns),
        hands,
        tuple(tuple(map(in_keys, own)) for own in segments),
        tuple(bool(track.touches[-BRIEF:, arm].any()) for arm in range(2)),
    )


def _segments(
    track: Track, found: list[Handling], arm: int, tips: np.ndarray, reading: Reading
) -> list[Segment]:
    """Widen an arm's contacts by the way to and from each, leaving it some free way between them."""
    segments = [each for own in found if own.arm == arm for each in _contacts(track, own, found, reading)]
    way = path_length(tips)
    lasts, firsts = [0, *(each.last for each in segments)], [*(each.first for each in segments), len(way) - 1]
    for index, each in enumerate(segments):
        before, after = np.arange(lasts[index], each.first + 1), np.arange(each.last, firsts[index + 1] + 1)
        far = np.linalg.norm(tips[before] - tips[each.first], axis=1) > NEAR
        far |= way[before] < np.interp(0.55, (0, 1), way[before[[0, -1]]])
        clear = np.linalg.norm(tips[after] - tips[each.last], axis=1) > _CLEAR
        if index + 1 < len(segments):
            clear |= way[after] > np.interp(0.25, (0, 1), way[after[[0, -1]]])
        start, stop = before[far].max(initial=before[0]), after[clear].min(initial=after[-1])
        segments[index] = replace(each, start=int(start), stop=int(stop))
    return segments


def _contacts(track: Track, own: Handling, found: list[Handling], reading: Reading) -> list[Segment]:
    """Return the bare segments of one handling: the taking, and each meeting with a hand or an object."""
    places, others = track.objects[:, :, :3, 3], [each for each in found if each.arm != own.arm]
    travel = places[own.first : own.last + 1, own.item] - places[own.first, own.item]
    moved = own.first + np.flatnonzero(np.linalg.norm(travel, axis=1) > MOVED)

    def meeting(first: int, last: int, item: int | None) -> Segment:
        """Two arms that carry things to each other meet where they did in the demonstration."""
        carriers = (each for each in others if each.item == item and each.first <= first <= each.last)
        gone = (places[first, each.item] - places[each.first, each.item] for each in carriers)
        target, joins = (None, item) if any(np.linalg.norm(way) > MOVED for way in gone) else (item, None)
        first, last = min(first, own.last), min(last, own.last)
        return Segment(first, first, last, last, target, own.item if own.held else None, joins=joins)

    meetings: list[Segment] = []
    if len(moved) and track.loose[own.item]:
        meetings += [
            meeting(first, last, item)
            for item in range(len(track.names))
            for first, last in runs(track.contacts[:, own.item, item])
            if moved[0] < first <= own.last + _FALL and (last - first >= BRIEF or last >= own.last)
        ]
        meetings += [
            meeting(each.first, own.last if each.last > own.last + BRIEF else each.first, None)
            for each in others
            if each.item == own.item and moved[0] < each.first <= own.last
        ]
        ends_bare = all(each.last < own.last for each in meetings)
        if ends_bare and (meetings or np.linalg.norm(travel[-1, :2]) > _CLEAR):
            distances = np.linalg.norm(places[own.last, :, :2] - places[own.last, own.item, :2], axis=1)
            near = [int(at) for at in distances.argsort() if at != own.item and distances[at] < _BESIDE]
            meetings.append(meeting(own.last, own.last, next(iter(near[reading.beside :]), None)))
    # Of the meetings that overlap, the one with the largest object counts: a bin, not a thing in it.
    meetings.sort(key=lambda each: np.inf if each.target is None else track.radii[each.target], reverse=True)
    segments = [Segment(own.first, own.first, own.first if meetings else own.last, own.last, own.item)]
    for each in meetings:
        if all(other.last < each.first or each.last < other.first for other in segments):
            segments.append(each)
    segments.sort(key=lambda each: each.first)
    bound = track.contacts[:, own.item].any(1) | (track.touches[:, 1 - own.arm, own.item] > 0)
    steps = np.diff(path_length(places[:, own.item]), prepend=0)
    for index, (earlier, each) in enumerate(pairwise(segments), 1):
        rows = slice(earlier.last, each.first)
        if steps[rows] @ bound[rows] > steps[rows].sum() / 2:
            segments[index] = replace(each, steered=own.item)
    return segments


def _centring(track: Track, own: Handling, segments: list[Segment]) -> np.ndarray:
    """Return, for each row, the metres along the fingers' stroke that put a grasp's place between them.

    A finger that brushes the object on its way in succeeds only by luck, and leaves a policy no room to err.
    """
    touches = track.touches[own.first : own.last + 1, :, own.item]
    pinched = own.first + np.flatnonzero(touches[:, own.arm] == 2)
    alone = pinched[touches[pinched - own.first, 1 - own.arm] == 0]
    settled = int(np.median(alone if len(alone) else pinched))
    hands, objects = track.hands[:, own.arm], track.objects[:, own.item]
    place = np.linalg.solve(objects[settled], hands[settled, :, 3])  # in the object's frame
    rows = np.arange(len(hands))
    seen = np.linalg.inv(hands[rows.clip(max=pinched[0])]) @ objects[rows.clip(max=own.first)] @ place
    taking, *later = (each for each in segments if each.first >= own.first)
    times = taking.start, (taking.start + own.first) / 2, taking.stop, later[0].start if later else np.inf
    return np.interp(rows, times, (0, 1, 1, 0)) * seen[:, 1].clip(-_ASIDE, _ASIDE)


def _pressing(track: Track, own: Handling, segments: list[Segment]) -> np.ndarray:
    """Return rows x 3 of the metres by which a hand pushes what it holds further into what that joins.

    A demonstrator stops once two parts are together. A policy's two grasps may both be a little short.
    It keeps pushing until it takes something else, since easing off would draw the parts apart again.
    """
    joining = (each for each in segments if each.joins is not None and own.first <= each.first <= own.last)
    if (segment := next(joining, None)) is None:
        return np.zeros((len(track.actions), 3))
    apart = track.objects[:, own.item, :3, 3] - track.objects[:, segment.joins, :3, 3]
    deepest = segment.first + np.linalg.norm(apart[segment.first : segment.last + 1], axis=1).argmin()
    ways = apart[deepest] - apart[: deepest + 1]
    began = np.flatnonzero(np.linalg.norm(ways, axis=1) > MOVED).max(initial=0)
    shares = np.interp(np.arange(len(apart)), (began, deepest), (0, _PRESSED))
    shares[min((each.start for each in segments if each.first > own.last), default=len(shares)) :] = 0
    return shares[:, None] * ways[began] / max(np.linalg.norm(ways[began]), MOVED)


def _durations(
    track: Track, actions: np.ndarray, tips: np.ndarray, segments: list[list[Segment]]
) -> np.ndarray:
    """Return the seconds that each row takes at an even pace. A wait takes none, unless things settle."""
    careful, at_contact = np.zeros((2, len(actions), 2), int)
    for arm, own in enumerate(segments):
        for each in own:
            careful[each.start : each.stop + 1, arm] = 1
            for row in each.first, each.last:
                at_contact[max(row - _FALL, 0) : row + _FALL, arm] = 1
    steps = np.abs(np.gradient(actions, axis=0))
    by_tips = np.linalg.norm(np.gradient(tips, axis=0), axis=2) / _TIP_SPEEDS[careful]
    by_joints = np.maximum(steps[..., :6].max(2) / _JOINT_SPEEDS[careful], steps[..., 6] / _GRIP_SPEED)
    # The arm must have arrived before the fingers close, and they must hold before it moves on.
    gripping = ndimage.maximum_filter1d(steps[..., 6] / ROW > _GRIP_SPEED / 4, 2 * BRIEF, axis=0)
    speeds = np.linalg.norm(np.gradient(track.objects[:, :, :3, 3], axis=0), axis=2) / ROW
    rolling = (speeds > _ROLLING) & ~ndimage.maximum_filter1d(track.touches.any(1), BRIEF, axis=0)
    settling = (gripping & (at_contact > 0)).any(1) | rolling.any(1)
    seconds = np.maximum(np.maximum(by_tips, by_joints).max(1), ROW * settling)
    return ndimage.gaussian_filter1d(seconds, 2, mode="nearest") + 1e-6
