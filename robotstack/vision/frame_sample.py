"""A sample of one camera's frames tells whether the camera is fixed, and what its background is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.data.episode import Episode, seen_rows
from robotstack.vision import empty_scene
from robotstack.vision.images import dilate, shrink, to_image
from robotstack.vision.registration import MIN_MATCH, Registration, edge_field

_EPISODES = 100
_FRAMES = 500
STEADY_SHARE = 0.65  # of a fixed camera's pixels keep their colour through an episode, at least
_LASTING_SHARE = 0.5  # of them keep it from one episode to the next
_LEAST_LASTING_SHARE = 0.25  # with less, there is no background to tell the rest from
_COMMON_VIEW = 0.4  # of the episodes; after one bump, about half of them or more still share a view
_VIEW_CHANGES = 0.2  # of the episodes may enter or leave that view, which allows for a few misjudged ones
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
    rearranged: bool = False
    """Much of the scene stands elsewhere in each episode, so its edges say nothing about the camera."""

    @classmethod
    def read(cls, dataset: Sequence[Episode], camera: str) -> "FrameSample":
        """Read each episode's first frame, and others at random."""
        random = np.random.default_rng(0)
        chosen = np.linspace(0, len(dataset) - 1, min(len(dataset), _EPISODES)).round().astype(int).tolist()
        frames, episodes, qpos = [], [], []
        for position in chosen:
            rows, joints = seen_rows(dataset[position], [camera]), dataset[position].qpos
            for row in [*rows[:1], *sorted(random.permutation(rows[1:])[: _FRAMES // len(chosen) - 1])]:
                frames.append(dataset[position].image(camera, int(row)))
                episodes.append(position)
                qpos.append(joints[row])
        poses = torch.tensor(np.stack(qpos)).float()
        return cls(torch.from_numpy(np.stack(frames)), torch.tensor(episodes), poses)

    @property
    def starts(self) -> Tensor:
        """Mark the frames that begin an episode."""
        return self.episodes.diff(prepend=torch.tensor([-1])) != 0

    def of_episodes(self, positions: Sequence[int]) -> "FrameSample":
        chosen = torch.isin(self.episodes, torch.tensor(positions))
        return FrameSample(self.frames[chosen], self.episodes[chosen], self.qpos[chosen])

    def fixed_view(self) -> list[int]:
        """Return the episodes that share the commonest view, or none if the camera has no fixed view."""
        positions, clips = self.episodes.unique().tolist(), self._clips
        if not self._steady:
            return []
        edges = [edge_field(clip[::2]).mean(0) for clip in clips]
        shared: list[int] = []
        # In the mean of many episodes the objects fade out, and one third at least has no bump in it.
        for third in reversed(np.array_split(np.arange(len(clips)), min(3, len(clips)))):
            registration = Registration(torch.stack([edges[index] for index in third]).mean(0))
            found = [registration.align(clip[0]) for clip in clips]
            unmoved = [each.match >= MIN_MATCH and each.distance < SAME_VIEW for each in found]
            same = [position for position, stays in zip(positions, unmoved, strict=True) if stays]
            shared = max(shared, same, key=len)
            if len(shared) > len(positions) / 2:
                break
        # A bump lasts. A view that comes and goes from one episode to the next is that of a changing scene.
        changes = np.count_nonzero(np.diff(np.isin(positions, shared)))
        if len(shared) < _COMMON_VIEW * len(positions) or changes > max(4, _VIEW_CHANGES * len(positions)):
            return []
        # Furniture that stands elsewhere in each episode leaves no empty scene either. Where it stands is
        # what the policy has to see, and lining the frames up would hide that.
        across = torch.stack([clips[positions.index(position)][-1] for position in shared])
        return shared if steady_share([across]) >= _LASTING_SHARE else []

    def stands_still(self) -> bool:
        """Tell whether the camera stands still, even if much of the scene is placed anew each time."""
        across = torch.stack([clip[-1] for clip in self._clips])
        return self._steady and steady_share([across]) >= _LEAST_LASTING_SHARE

    @cached_property
    def _steady(self) -> bool:
        return steady_share(self._clips) >= STEADY_SHARE

    @cached_property
    def _clips(self) -> list[Tensor]:
        """Return each episode's frames, at the working size."""
        return [shrink(to_image(self.frames[self.episodes == each])) for each in self.episodes.unique()]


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

    def __init__(self, scene: Tensor, frames: Tensor) -> None:
        super().__init__()
        self.scene: Tensor = nn.Buffer(scene)
        self._tolerance = empty_scene.noise_tolerance(to_image(frames[:: max(1, len(frames) // 16)]), scene)

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x 1 x height x width: 1 on the foreground."""
        return empty_scene.foreground_masks(images, self.scene, self._tolerance)


class CommonColours(nn.Module):
    """For a moving camera, the background is what has a colour that fills much of most frames."""

    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        colours = [empty_scene.colour_numbers(shrink(to_image(frame[None]))).flatten() for frame in frames]
        shares = torch.stack([seen.bincount(minlength=empty_scene.LEVELS**3) / len(seen) for seen in colours])
        self.uncommon: Tensor = nn.Buffer((shares.median(0).values < _COMMON).float())

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x 1 x height x width: 1 on the foreground, less specks and thin lines."""
        return dilate(-dilate(-self.uncommon[empty_scene.colour_numbers(images)], 1), 1)


def foreground_finder(sample: FrameSample) -> nn.Module:
    if len(sample.fixed_view()) < len(sample.episodes.unique()):
        return CommonColours(sample.frames)
    return KnownScene(empty_scene.estimate_empty_scene(sample.frames), sample.frames)
