"""This module finds where the object began in a run's demonstrations, to hold its rollouts against.

A simulator tells. On a real robot, the object is what differs between the episodes' first frames.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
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

Key = TypeVar("Key")

_WIDTH = 160  # pixels, to about which frames are reduced before they are compared
_GROUP = 3  # frames, of which the median shows the scene without its object
_STANDS_OUT, _LEAST_CHANGE = 2.0, 3.0  # times the frame's 95th percentile, and grey levels


@dataclass(frozen=True)
class Coverage:
    """These are the demonstrations' starts, by name: in metres, or in the pixels of a camera."""

    starts: Mapping[str, Point]
    in_pixels: bool = False

    def nearest(self, start: Point | None) -> tuple[str, float] | None:
        """Return the name of the demonstration that began nearest, and how far away."""
        if start is None or not self.starts:
            return None
        name = min(self.starts, key=lambda name: math.dist(self.starts[name], start))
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
    moving = tuple(name for name in recorded if name in known and known[name].kind == "placement")
    return env.replace(shifts=moving, protocol=spec.protocol)


def simulated_coverage(demonstrations: Mapping[str, Episode], env: EnvConfig, pool: Pool) -> Coverage:
    scenes = {name: scene for name, each in demonstrations.items() if (scene := scene_of(each, env))}
    jobs = (partial(_start, scene, demonstrations[name].info.seed) for name, scene in scenes.items())
    return Coverage({name: start for name, start in zip(scenes, pool.run(jobs), strict=True) if start})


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
        self.places = self._locate(self._photos)
        """The column and row of the object in each placement in which it stands out."""
        self.coverage = Coverage(self._locate(self._firsts), in_pixels=True)

    def nearest(self, placement: int) -> str | None:
        """Return the demonstration whose object lay nearest or else, whose first frame is most alike."""
        if found := self.coverage.nearest(self.places.get(placement)):
            return found[0]
        if (photo := self._photos.get(placement)) is None:
            return None
        return min(self._firsts, key=lambda name: np.square(self._firsts[name] - photo).sum(), default=None)

    def _reduced(self, frame: np.ndarray) -> np.ndarray:
        """Return it small, and at one mean brightness, since a lab's light changes between episodes."""
        small = np.asarray(Image.fromarray(frame).reduce(self._step), np.float32)
        return small * 128 / max(small.mean(), 1)

    def _locate(self, frames: Mapping[Key, np.ndarray]) -> dict[Key, Point]:
        """Each frame is compared with its own group, since the table may have changed in between."""
        from scipy import ndimage

        group = (
            [*frames.values()] if len(frames) >= _GROUP else [*self._photos.values(), *self._firsts.values()]
        )
        if len(group) < _GROUP:
            return {}
        usual, places = np.median(group, 0), {}
        # A colour that the usual scene has a pixel away is no change, so a camera that creeps shows no edges.
        low, high = ndimage.minimum_filter(usual, (3, 3, 1)), ndimage.maximum_filter(usual, (3, 3, 1))
        for key, frame in frames.items():
            change = ndimage.gaussian_filter(np.abs(frame - frame.clip(low, high)).max(2), 2)
            peak = np.unravel_index(change.argmax(), change.shape)
            if change[peak] >= max(_STANDS_OUT * np.percentile(change, 95), _LEAST_CHANGE):
                blobs = ndimage.label(change > change[peak] / 2)[0]
                row, column = (
                    np.add(ndimage.center_of_mass(change, blobs, blobs[peak]), 0.5) * self._step
                ).tolist()
                places[key] = round(column - 0.5, 1), round(row - 0.5, 1)
        return places
