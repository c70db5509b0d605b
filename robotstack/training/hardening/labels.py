"""This module labels the demonstrations' foreground: what differs from the empty scene, and is a thing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy import ndimage
from torch import Tensor

from robotstack.training.hardening.objects import TaskObject, find_objects, has_colour
from robotstack.vision import empty_scene
from robotstack.vision.frame_sample import FrameSample
from robotstack.vision.images import dilate, erode, shrink, to_image

_SOME_EPISODES = 0.1
_MAIN_PART = 0.15  # of the largest
_CLEARLY = 1.5  # times the noise's tolerance, which glare and faint shadows seldom reach


@dataclass(frozen=True)
class LabelledFrames:
    """These frames share a background model. All have the working size, and the scene's exposure."""

    images: Tensor
    masks: Tensor
    """The share of each pixel that is foreground."""
    objects: Tensor
    """The share of each pixel that is one of the task's vivid objects."""
    scene: Tensor
    occupancy: Tensor
    swept: Tensor
    """1 wherever something moved during an episode."""

    def at(self, chosen: Tensor) -> "LabelledFrames":
        return replace(
            self, images=self.images[chosen], masks=self.masks[chosen], objects=self.objects[chosen]
        )

    def within(self, region: Tensor) -> "LabelledFrames":
        return replace(self, masks=self.masks * region, objects=self.objects * region)


def furniture_of(sample: FrameSample, scene: Tensor) -> Tensor:
    """Mark where a vivid thing at the frame's edge stands in some episodes. Its colour is no object's."""
    seen = [empty_scene.find_furniture(shrink(to_image(frame))) for frame in sample.frames[sample.starts]]
    often = torch.stack(seen).float().mean(0) > _SOME_EPISODES
    return dilate((often | empty_scene.find_furniture(shrink(scene)))[None].float(), 2) > 0


def objects_at_start(sample: FrameSample, scene: Tensor, furniture: Tensor) -> list[TaskObject]:
    images, differing, _ = _compared(sample.frames[sample.starts], scene, [])
    tasks = None if sample.tasks is None else sample.tasks[sample.starts]
    return find_objects(images, differing * ~furniture, tasks)


def label(
    sample: FrameSample, scene: Tensor, furniture: Tensor, objects: Sequence[TaskObject]
) -> LabelledFrames:
    """`sample` is lined up with the scene.

    Daylight, shadows and parallax also make a frame differ from the scene, in streaks that no segmenter can
    learn. A difference is therefore foreground only if it is solid, moves, or has an object's colour.
    """
    images, differing, vivid = _compared(sample.frames, scene, objects)
    small, vivid = shrink(scene), vivid * ~furniture
    tolerance = empty_scene.noise_tolerance(images, small)

    def differs(ours: Tensor, theirs: Tensor, least: float) -> Tensor:
        apart = (ours - theirs).abs().amax(1, keepdim=True) > least
        return (apart & ~empty_scene.only_light_differs(ours, theirs, tolerance)).float()

    masks, swept = torch.zeros_like(differing), torch.zeros_like(differing[0])
    for episode in sample.episodes.unique():
        own = sample.episodes == episode
        clip, first = images[own], images[own][0]
        moving = erode(differs(clip, first, tolerance).amax(0), 1)
        solid = erode(differs(clip, small, _CLEARLY * tolerance), 1) * ~furniture
        lit = empty_scene.only_light_differs(clip, small, tolerance)
        masks[own] = differing[own] * dilate(solid.maximum(moving), 3) * ~lit
        moved = differs(clip, first, _CLEARLY * tolerance).amax(0) * (masks[own] > 0.5).any(0)
        swept = swept.maximum(erode(moved, 1))
    # Parts of an arm have the colour of what is behind them.
    masks = masks.maximum(erode(erode(dilate((masks > 0.5).float(), 2), 2), 1))
    masks = masks.maximum(differing * (dilate(vivid, 1) > 0))
    return LabelledFrames(images, masks, vivid, small, empty_scene.occupancy(differing), _main_parts(swept))


def _main_parts(mask: Tensor) -> Tensor:
    """Drop the small patches apart from the rest, where only the arms' shadows have passed."""
    labels = torch.from_numpy(ndimage.label(dilate(mask, 2)[0].numpy())[0]).long()
    areas = labels.flatten().bincount(mask.flatten())
    return mask * (areas >= _MAIN_PART * areas.max())[labels]


def _compared(frames: Tensor, scene: Tensor, objects: Sequence[TaskObject]) -> tuple[Tensor, ...]:
    """Return the images, the share of each pixel that differs, and the share with an object's colour too."""
    some = empty_scene.at_exposure_of(scene, to_image(frames[:: max(1, len(frames) // 16)]))
    tolerance = empty_scene.noise_tolerance(some, scene)
    parts = []
    for part in frames.split(4):
        images = empty_scene.at_exposure_of(scene, to_image(part))
        masks = empty_scene.foreground_masks(images, scene, tolerance)
        vivid, where = torch.zeros_like(masks), masks[:, 0] > 0
        pixels = images.movedim(1, -1)[where].T[..., None]  # few, and so quick to test
        for thing in objects:
            vivid[:, 0][where] += has_colour(pixels, thing.colour[None]).flatten()
        parts.append(shrink(torch.cat([images, masks, vivid.clamp(max=1)], 1)))
    return torch.cat(parts).split([3, 1, 1], 1)
