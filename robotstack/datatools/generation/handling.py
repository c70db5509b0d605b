"""This module finds when each arm handles an object in a demonstration, and takes out its fumbles."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from robotstack.datatools.generation.kinematics import hand_poses
from robotstack.datatools.generation.track import Track

NEAR = 0.08
"""Metres from where a hand will touch, within which its way belongs to the object."""
MOVED = 0.03
"""Metres by which an object must move to count as moved."""
BRIEF = 15
"""Rows for which a contact may flicker, and which a brush in passing does not last."""
_SHUT = 0.3  # of a gripper's stroke, by which it must close and open again to count as a grasp


@dataclass(frozen=True)
class Handling:
    """An arm touches an object from the row `first` to the row `last`, and holds it or moves it."""

    arm: int
    item: int
    first: int
    last: int
    held: bool


def runs(flags: np.ndarray) -> list[tuple[int, int]]:
    """Return the first and the last row of each stretch of True, across brief gaps."""
    rows = np.flatnonzero(flags)
    parts = np.split(rows, np.flatnonzero(np.diff(rows) > BRIEF) + 1)
    return [(int(part[0]), int(part[-1])) for part in parts if len(part)]


def path_length(places: np.ndarray) -> np.ndarray:
    """From rows x coordinates, return the way so far at each row. A tremor adds little to it."""
    smooth = ndimage.gaussian_filter1d(places, 2, axis=0, mode="nearest")
    return np.append(0, (np.linalg.norm(np.diff(smooth, axis=0), axis=1) + 1e-6).cumsum())


def handlings(track: Track) -> list[Handling]:
    """Return them in the order of time. An arm handles one object at a time, and a hold comes first."""
    found = []
    for arm, item in np.ndindex(track.touches.shape[1:]):
        touches, places = track.touches[:, arm, item], track.objects[:, item, :3, 3]
        for first, last in runs(touches):
            held = (touches[first : last + 1] == 2).sum() >= BRIEF // 2
            moved = np.linalg.norm(places[first : last + 1] - places[first], axis=1).max() > MOVED
            if held or moved or not track.loose[item]:
                found.append(Handling(arm, item, first, last, bool(held)))
    kept: list[Handling] = []
    for each in sorted(found, key=lambda each: (not each.held, each.first - each.last)):
        others = [other for other in kept if other.arm == each.arm]
        if all(other.last < each.first or each.last < other.first for other in others):
            kept.append(each)
    return sorted(kept, key=lambda each: each.first)


def without_fumbles(track: Track, found: list[Handling]) -> tuple[Track, list[Handling]]:
    """Let each arm go straight to the grasp that held, past any at nothing and any that lost the object."""
    track, kept = replace(track, actions=track.actions.copy(), objects=track.objects.copy()), list(found)
    for grasp in reversed(found):
        if not grasp.held or grasp not in kept:
            continue
        earlier = [each for each in kept if each.first < grasp.first]
        lost: list[Handling] = []
        for each in reversed([each for each in earlier if grasp.arm == each.arm or grasp.item == each.item]):
            gained = _touched(track, grasp) & ~_touched(track, each)
            if (each.arm, each.item) != (grasp.arm, grasp.item) or gained.any():
                break
            lost.append(each)
        own = [each for each in earlier if each.arm == grasp.arm and each not in lost]
        if _skip_to(grasp, lost, own[-1].last + 1 if own else 0, track):
            kept = [each for each in kept if each not in lost]
    return track, kept


def _touched(track: Track, handling: Handling) -> np.ndarray:
    """Return the other objects that its object touches as it begins."""
    rows = slice(max(handling.first - BRIEF, 0), handling.first + 1)
    return track.contacts[rows, handling.item, :-1].sum(0) > 0


def _skip_to(grasp: Handling, lost: list[Handling], since: int, track: Track) -> bool:
    """Change the track so that the first approach after the row `since` ends where the last one begins."""
    rows = slice(since, grasp.first + 1)
    actions, objects = track.actions[rows, grasp.arm], track.objects[rows, grasp.item]
    tips, grip = hand_poses(actions[:, :6], grasp.arm)[:, :3, 3], actions[:, 6]
    offsets = tips - objects[:, :3, 3]
    distances = np.linalg.norm(offsets - offsets[-1], axis=1)
    widest = np.minimum(np.maximum.accumulate(grip), np.maximum.accumulate(grip[::-1])[::-1])
    fumbled = (widest - grip > _SHUT) & (distances < NEAR)
    for each in lost:
        fumbled[each.first - since : each.last - since + 1] = True
    if not fumbled.any() or fumbled[-1]:
        return False
    first, last = np.flatnonzero(fumbled)[[0, -1]]
    again = last + int(np.argmax((distances.clip(max=NEAR) / NEAR + 3 * grip)[last:]))  # clear, and open
    unlike = np.linalg.norm(offsets - offsets[again], axis=1) + NEAR * np.abs(grip - grip[again])
    leave = int(unlike[: first + 1].argmin())
    way = path_length(tips[: leave + 1])
    actions[: leave + 1] += (way / max(way[-1], 1e-9))[:, None] * (actions[again] - actions[leave])
    actions[leave:again], objects[:again] = actions[again], objects[again]
    return True
