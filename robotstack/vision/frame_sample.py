"""A sample of one camera's frames tells whether the camera is fixed, and what its background is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.data.episode import Episode, seen_rows
from robotstack.data.labels import task_numbers
from robotstack.vision import empty_scene
from robotstack.vision.images import dilate, erode, shrink, to_frame, to_image, working_size
from robotstack.vision.registration import Registration, edge_field, inverse, warp

_EPISODES = 100
_FRAMES = 500
STEADY_SHARE = 0.55  # of a fixed camera's pixels keep their colour through an episode, at least
_LASTING_SHARE = 0.2  # keep it from one episode to the next, or there is no background to tell the rest from
_LINED_UP = 0.9  # of the episodes, at least, or their edges say nothing about the camera
SAME_VIEW = 0.005  # of the image's longer side
_COMMON = 0.01  # the share of a typical frame that a colour must fill to be background


@dataclass(frozen=True)
class FrameSample:
    frames: Tensor
    """uint8, count x height x width x 3, in recorded order."""
    episodes: Tensor
    """For each frame, its episode's position in the dataset."""
    qpos: Tensor
    """Count x joints."""
    tasks: Tensor | None = None
    """For each frame, a number for its episode's task."""

    @classmethod
    def read(cls, dataset: Sequence[Episode], camera: str) -> "FrameSample":
        """Read each episode's first and last frame, and others at random."""
        random = np.random.default_rng(0)
        chosen = np.linspace(0, len(dataset) - 1, min(len(dataset), _EPISODES)).round().astype(int).tolist()
        frames, episodes, qpos = [], [], []
        for position in chosen:
            rows, joints = seen_rows(dataset[position], [camera]), dataset[position].qpos
            between = random.permutation(rows[1:-1])[: _FRAMES // len(chosen) - 2]
            for row in sorted({rows[0], *between, rows[-1]}):
                frames.append(dataset[position].image(camera, int(row)))
                episodes.append(position)
                qpos.append(joints[row])
        poses = torch.tensor(np.stack(qpos)).float()
        tasks = torch.tensor(task_numbers(dataset))[episodes]
        return cls(torch.from_numpy(np.stack(frames)), torch.tensor(episodes), poses, tasks)

    @property
    def starts(self) -> Tensor:
        """Mark the frames that begin an episode."""
        return self.episodes.diff(prepend=torch.tensor([-1])) != 0

    def at(self, chosen: Tensor | slice) -> "FrameSample":
        tasks = None if self.tasks is None else self.tasks[chosen]
        return FrameSample(self.frames[chosen], self.episodes[chosen], self.qpos[chosen], tasks)

    def of_episodes(self, positions: Sequence[int]) -> "FrameSample":
        return self.at(torch.isin(self.episodes, torch.tensor(positions)))

    def thinned(self, most: int) -> "FrameSample":
        return self.at(slice(None, None, math.ceil(len(self.frames) / most)))

    def as_if_fixed(self) -> "FixedView":
        """Return a view with which nothing is lined up."""
        count, size = len(self.frames), working_size((self.frames.shape[1], self.frames.shape[2]))
        return FixedView(torch.zeros(2, *size), torch.zeros(count, 8), torch.zeros(count))

    @cached_property
    def view(self) -> "FixedView | None":
        """Return the commonest view and each frame's motion from it, or None if the camera moves."""
        clips = [shrink(to_image(self.frames[self.episodes == each])) for each in self.episodes.unique()]
        if steady_share(clips) < STEADY_SHARE:
            return None
        edges = _commonest_view([edge_field(clip[:: 1 + len(clip) // 8]).mean(0) for clip in clips])
        registration = Registration(edges)
        found = [registration.align(image) for clip in clips for image in clip]
        motions = torch.stack([each.motion * ~each.failed for each in found])
        distances = torch.stack([each.distance * ~each.failed for each in found])
        lasts, ends = [clip[-1] for clip in clips], motions[self.starts.roll(-1)]
        as_they_are, lined_up = (
            steady_share([torch.stack(images)]) for images in (lasts, [*map(warp, lasts, ends)])
        )
        if max(as_they_are, lined_up) < _LASTING_SHARE:
            return None
        # Where furniture stands elsewhere in each episode, lining it up puts the rest out of line.
        if lined_up < as_they_are - 0.02 or np.mean([not each.failed for each in found]) < _LINED_UP:
            return self.as_if_fixed()
        return FixedView(edges, motions, distances)

    def lined_up(self, view: "FixedView") -> "FrameSample":
        """Return the frames as that view would show them."""
        frames = self.frames.clone() if view.distances.any() else self.frames
        for index in view.distances.nonzero()[:, 0]:
            frames[index] = to_frame(warp(to_image(frames[index]), view.motions[index]))
        return replace(self, frames=frames)


class FixedView(NamedTuple):
    edges: Tensor
    """Its mean edge field, which is all zero if frames cannot be lined up with it."""
    motions: Tensor
    distances: Tensor
    """These two are each frame's, as in an `Alignment`."""


def _commonest_view(fields: list[Tensor]) -> Tensor:
    """Return the mean of the episodes' edge fields, lined up with the episode that lies amid the others."""
    registration = Registration(fields[len(fields) // 2])
    motions = torch.stack([registration.align_edges(field).motion for field in fields])
    amid = int(torch.cdist(motions, motions).sum(1).argmin())
    if motions[amid].any():
        registration = Registration(fields[amid])
        motions = torch.stack([registration.align_edges(field).motion for field in fields])
    return torch.stack([*map(warp, fields, motions)]).mean(0)


def steady_share(clips: Sequence[Tensor]) -> float:
    """Return the share of the pixels that keep their colour through a typical episode."""
    shares = []
    for clip in clips[:: max(1, len(clips) // 10)]:
        images = torch.stack([image / empty_scene.exposure(image, clip[0]) for image in clip])
        median = images.median(0).values
        # Capped, since a moving view would pass for heavy noise.
        tolerance = min(empty_scene.noise_tolerance(images, median), 0.1)
        alike = (images - median).abs().amax(1) < tolerance
        shares.append((alike.float().mean(0) > 0.85).float().mean())
    return float(torch.stack(shares).median())


class KnownScene(nn.Module):
    """For a fixed camera, the background is what matches the empty scene."""

    def __init__(self, scene: Tensor, frames: Tensor, edges: Tensor | None = None) -> None:
        """`frames` show the scene's own view. With its `edges`, images may differ in view and exposure."""
        super().__init__()
        self._registration = None if edges is None else Registration(edges)
        self.scene: Tensor = nn.Buffer(scene)
        images = to_image(frames[:: max(1, len(frames) // 16)])
        self._tolerance = empty_scene.noise_tolerance(
            images if edges is None else empty_scene.at_exposure_of(scene, images), scene
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x 1 x height x width: 1 on the foreground."""
        scene = self.scene
        if self._registration:
            views = [warp(scene, inverse(self._registration.align(shrink(each)).motion)) for each in images]
            scene = torch.stack(views)
            images = torch.cat(
                [empty_scene.at_exposure_of(*pair) for pair in zip(views, images[:, None], strict=True)]
            )
        return empty_scene.foreground_masks(images, scene, self._tolerance)


class CommonColours(nn.Module):
    """For a moving camera, the background is what has a colour that fills much of most frames."""

    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        colours = [empty_scene.colour_numbers(shrink(to_image(frame[None]))).flatten() for frame in frames]
        shares = torch.stack([seen.bincount(minlength=empty_scene.LEVELS**3) / len(seen) for seen in colours])
        self.uncommon: Tensor = nn.Buffer((shares.median(0).values < _COMMON).float())

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x 1 x height x width: 1 on the foreground, less specks and thin lines."""
        return dilate(erode(self.uncommon[empty_scene.colour_numbers(images)], 1), 1)


def foreground_finder(sample: FrameSample) -> nn.Module:
    if sample.view is None or sample.view.distances.quantile(0.95) > SAME_VIEW:
        return CommonColours(sample.frames)
    return KnownScene(empty_scene.estimate_empty_scene(sample.frames), sample.frames)
