"""This module finds where the object began in a run's demonstrations, to hold its rollouts against.

A simulator tells. On a real robot, the object is what differs between the episodes' first frames.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
from PIL import Image

from robotstack.core.capabilities import offered
from robotstack.core.messages import RobotstackError, only_progress
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode, seen_rows
from robotstack.evaluation.episodes import Point, TracksProgress, object_start
from robotstack.policies.runs import Checkpoint, data_folders
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Pool, Request
from robotstack.sim.catalogue import available_shifts
from robotstack.sim.shifts import find_shift

Key = TypeVar("Key")

_WIDTH = 160  # pixels, to about which frames are reduced before they are compared
_GROUP = 3  # frames, of which the median shows the scene without its object
_STANDS_OUT, _NOISE = 3.0, 1.0  # times the frame's 90th percentile of change, and grey levels
_SPREADS = 3.0  # median distances from the middle of all starts, within which one is usual
_COLOUR = np.array([[1, 0.5], [-1, 0.5], [0, -1]], np.float32)  # from RGB, as the next is
_BRIGHTNESS = np.full((3, 1), 1 / 3, np.float32)
_STILL = 0.005  # radians, below which a difference in reach says nothing
_RESTLESS, _HANDS = 0.05, 2  # radians by which first poses differ, in more joints than two grippers are
_CHECKED, _UNEXPLAINED = 8, 0.5  # demonstrations, and the share of the variance of some joint's reach


@dataclass(frozen=True)
class Coverage:
    """These are the demonstrations' starts, by name: in metres, or in the pixels of a camera."""

    starts: Mapping[str, Point]
    in_pixels: bool = False
    tasks: Mapping[str, str] = field(default_factory=dict)
    """The sentence of each demonstration that has one."""

    def nearest(self, start: Point | None, task: str | None = None) -> tuple[str, float] | None:
        """Return the demonstration that began nearest, and how far away. It is of this task if any is."""
        if start is None or not self.starts:
            return None
        name = min(
            _of_task(self.starts, self.tasks, task), key=lambda name: math.dist(self.starts[name], start)
        )
        return name, math.dist(self.starts[name], start)

    def in_words(self, distance: float) -> str:
        return f"{distance:.0f} pixels" if self.in_pixels else f"{100 * distance:.1f} cm"

    def widest_gaps(self, candidates: Mapping[Key, Point | None], count: int) -> list[Key]:
        """Choose one by one the start that is farthest from every demonstration and every earlier choice."""
        covered, left, chosen = list(self.starts.values()), dict(candidates), list[Key]()

        def gap(key: Key) -> float:
            return min(map(partial(math.dist, start), covered), default=0) if (start := left[key]) else 0

        while left and len(chosen) < count:
            chosen.append(max(left, key=gap))
            covered += filter(None, [left.pop(chosen[-1])])
        return chosen


def _of_task(names: Collection[str], tasks: Mapping[str, str], task: str | None) -> Collection[str]:
    return [name for name in names if task and tasks.get(name) == task] or names


def _tasks(demonstrations: Mapping[str, Episode]) -> dict[str, str]:
    return {name: each.info.task for name, each in demonstrations.items() if each.info.task}


def demonstrations_of(checkpoint: Checkpoint) -> dict[str, Episode]:
    """Return those that it learned from and that are still there, by their folder's name and their own."""
    found, seeds = {}, set(checkpoint.info.training_seeds)
    for folder in data_folders(checkpoint):
        with suppress(RobotstackError), only_progress():
            for each in open_dataset(folder):
                if not each.flaw and each.intervention is None and each.info.seed in {*seeds, None}:
                    name = f"{folder.name}/{each.name}"
                    found[f"{folder}/{each.name}" if name in found else name] = each
    return found


def scene_of(episode: Episode, env: EnvConfig) -> EnvConfig | None:
    """Return a scene like `env` in which its seed gives its start. It has none if it is of another robot."""
    spec, known = episode.info.spec, available_shifts(env.task)
    if not (spec and spec.simulated and spec.name == env.task) or episode.info.seed is None:
        return None
    recorded = (episode.info.scene or {}).get("shifts", ())
    moving = []
    for name in recorded:
        with suppress(RobotstackError):  # a plug-in's shift that is not loaded
            moving += [name] * (find_shift(known, name).kind == "placement")
    return env.replace(shifts=moving, protocol=spec.protocol)


def simulated_coverage(demonstrations: Mapping[str, Episode], env: EnvConfig, pool: Pool) -> Coverage:
    scenes = {name: scene for name, each in demonstrations.items() if (scene := scene_of(each, env))}
    jobs = (partial(_start, scene, demonstrations[name].info.seed) for name, scene in scenes.items())
    starts = {name: start for name, start in zip(scenes, pool.run(jobs), strict=True) if start}
    return Coverage(starts, tasks=_tasks(demonstrations))


def _start(scene: EnvConfig, seed: int | None, robots: EnvCache, request: Request) -> Point | None:
    if not offered(robots[scene], TracksProgress):
        return None
    robots[scene].reset(seed)
    return object_start(robots[scene])


class SeenStarts:
    """This finds the object in one camera's photos of placements, and in the demonstrations' first frames."""

    def __init__(
        self, photos: Mapping[int, np.ndarray], demonstrations: Mapping[str, Episode], camera: str | None
    ) -> None:
        size = next((photo.shape[:2] for photo in photos.values()), (0, 0))
        self._step = max(1, max(size) // _WIDTH)
        self._photos = {at: self._reduced(photo) for at, photo in photos.items() if photo.shape[:2] == size}
        self._firsts = {
            name: self._reduced(each.image(camera, int(rows[0])))
            for name, each in demonstrations.items()
            if camera and each.image_sizes.get(camera) == size and len(rows := seen_rows(each, [camera]))
        }
        self.places: dict[int, Point] = {}
        """The column and row of the object in each placement in which it stands out."""
        self.coverage = Coverage({}, tasks=_tasks(demonstrations))
        # Arms, shadows and the edges of a view that creeps mostly differ in brightness, so colour goes first.
        poses = [demonstrations[name].qpos[0] for name in self._firsts]
        restless = bool(poses) and (np.std(poses, 0) > _RESTLESS).sum() > _HANDS
        for channels in [_COLOUR] if restless else [_COLOUR, _BRIGHTNESS]:
            places, starts = self._locate(self._photos, channels), self._locate(self._firsts, channels)
            found = len(places) + len(starts) > (len(self._photos) + len(self._firsts)) / 2
            if found and _explain_the_motion(starts, demonstrations):
                self.places, self.coverage = places, Coverage(starts, True, self.coverage.tasks)
                break

    def nearest(self, placement: int, task: str | None = None) -> str | None:
        """Return the demonstration whose object lay nearest or else, whose first frame is most alike."""
        if found := self.coverage.nearest(self.places.get(placement), task):
            return found[0]
        if (photo := self._photos.get(placement)) is None:
            return None
        names = _of_task(self._firsts, self.coverage.tasks, task)
        return min(names, key=lambda name: np.square(self._firsts[name] - photo).sum(), default=None)

    def _reduced(self, frame: np.ndarray) -> np.ndarray:
        """Return it small, and at one mean brightness, since a lab's light changes between episodes."""
        small = np.asarray(Image.fromarray(frame).reduce(self._step), np.float32)
        return small * 128 / max(small.mean(), 1)

    def _locate(self, frames: Mapping[Key, np.ndarray], channels: np.ndarray) -> dict[Key, Point]:
        """Each frame is compared with its own group, since the table may have changed in between."""
        from scipy import ndimage

        group = [*frames.values()]  # these come first
        if len(group) < _GROUP:
            group += (self._firsts if frames is self._photos else self._photos).values()
        if len(group) < _GROUP:
            return {}
        seen, places = np.array(group) @ channels, {}
        # What the usual scene has a pixel away is no change, so a camera that creeps shows few edges.
        usual = np.median(seen, 0)
        low, high = ndimage.minimum_filter(usual, (3, 3, 1)), ndimage.maximum_filter(usual, (3, 3, 1))
        changes = ndimage.gaussian_filter(np.linalg.norm(seen - seen.clip(low, high), axis=3), (0, 2, 2))
        # Clutter that shifts about does so in most frames, and an object is in one place in few.
        changes /= ndimage.maximum_filter(np.median(changes, 0), 5) + _NOISE
        # An object mostly lies where it does in the other frames, so it is looked for there first.
        peaks = np.transpose(np.unravel_index(changes.reshape(len(group), -1).argmax(1), usual.shape[:2]))
        centre, pixels = np.median(peaks, 0), np.indices(usual.shape[:2]).transpose(1, 2, 0)
        radius = _SPREADS * np.median(np.linalg.norm(peaks - centre, axis=1))
        near = np.linalg.norm(pixels - centre, axis=2) <= radius
        for key, change in zip(frames, changes, strict=False):
            least = _STANDS_OUT * max(np.percentile(change, 90), 1)
            looked_at = change * near if (change * near).max() >= least else change
            if change[peak := np.unravel_index(looked_at.argmax(), change.shape)] >= least:
                blobs = ndimage.label(change > change[peak] / 2)[0]
                middle = ndimage.center_of_mass(change, blobs, blobs[peak])
                row, column = (self._step * (at + 0.5) - 0.5 for at in middle)
                places[key] = round(float(column), 1), round(float(row), 1)
        return places


def _explain_the_motion(starts: Mapping[str, Point], demonstrations: Mapping[str, Episode]) -> bool:
    """Return whether the arms' reach follows these places, as it does an object's. Too few are trusted."""
    if len(starts) < _CHECKED:
        return True
    actions = (demonstrations[name].applied_action for name in starts)
    reach = np.array([[*each.min(0), *each.max(0)] for each in actions])
    inputs = np.pad(list(starts.values()), ((0, 0), (0, 1)), constant_values=1)
    left = (reach - inputs @ np.linalg.lstsq(inputs, reach)[0]).var(0, ddof=3)
    return bool((left + _STILL**2 < _UNEXPLAINED * reach.var(0, ddof=1)).any())
