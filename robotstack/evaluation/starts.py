"""This module finds where the object began in a run's demonstrations, to hold its rollouts against.

A simulator tells. On a real robot, the object is what differs between the episodes' first frames.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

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


def seen_coverage(demonstrations: Mapping[str, Episode], camera: str, size: Collection[int]) -> Coverage:
    """Only demonstrations whose camera has this height and width are looked at."""
    firsts = {
        name: _reduced(each.image(camera, int(rows[0])))
        for name, each in demonstrations.items()
        if each.image_sizes.get(camera) == size and len(rows := seen_rows(each, [camera]))
    }
    places = _locate(list(firsts.values()), max(size))
    return Coverage({name: place for name, place in zip(firsts, places, strict=True) if place}, True)


def locate_objects(frames: Sequence[np.ndarray]) -> list[Point | None]:
    """Return the column and row at which each frame differs most from the others, if it clearly does.

    The frames are of one scene and one camera. It takes three of them to tell which one differs.
    """
    return _locate([_reduced(frame) for frame in frames], max(frames[0].shape[:2]) if frames else 0)


def _reduced(frame: np.ndarray) -> np.ndarray:
    """Return it small, and at a mean brightness of 128, since a lab's light changes between episodes."""
    step = _step(max(frame.shape[:2]))
    rows, columns = (side // step for side in frame.shape[:2])
    small = frame[: rows * step, : columns * step].reshape(rows, step, columns, step, 3).mean((1, 3))
    return (small * 128 / max(small.mean(), 1)).astype(np.float32)


def _step(side: int) -> int:
    return max(1, side // _WIDTH)


def _locate(reduced: Sequence[np.ndarray], side: int) -> list[Point | None]:
    from scipy import ndimage

    if len(reduced) < 3:
        return [None] * len(reduced)
    usual, step, places = np.median(reduced, 0), _step(side), list[Point | None]()
    # A colour that the usual scene has a pixel away is no change, so a camera that creeps shows no edges.
    low, high = (extreme(usual, (3, 3, 1)) for extreme in (ndimage.minimum_filter, ndimage.maximum_filter))
    for frame in reduced:
        change = ndimage.gaussian_filter(np.abs(frame - frame.clip(low, high)).max(2), 2)
        peak = np.unravel_index(change.argmax(), change.shape)
        if change[peak] < max(_STANDS_OUT * np.percentile(change, 95), _LEAST_CHANGE):
            places.append(None)
            continue
        blobs = ndimage.label(change > change[peak] / 2)[0]
        row, column = ndimage.center_of_mass(change, blobs, blobs[peak])
        places.append((round((column + 0.5) * step - 0.5, 1), round((row + 0.5) * step - 0.5, 1)))
    return places
