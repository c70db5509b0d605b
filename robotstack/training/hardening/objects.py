"""This module finds the task's objects among the demonstrations' foreground, by their vivid colours."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robotstack.vision.images import box_sum, chroma

MAX_OBJECTS = 8
SMALLEST_OBJECT = 4  # pixels of the working size
_EPISODES_OF_A_TASK = 5  # with fewer, a thing that lay about by chance would pass for that task's object
_TINT_RADIUS = 0.2  # the distance between tints at which a colour is another


class TaskObject(NamedTuple):
    colour: Tensor
    """Its mean red, green and blue."""
    radius: float
    """Half the side of a square of its area, in pixels of the working size."""


def tint(images: Tensor) -> Tensor:
    """Return each channel's share of a pixel's brightness, which shade and exposure leave as it is."""
    return images / (images.sum(-3, keepdim=True) + 0.05)


def is_vivid(images: Tensor) -> Tensor:
    return chroma(images) > (0.45 * images.amax(-3)).clamp(min=0.15)


def has_colour(images: Tensor, colours: Tensor) -> Tensor:
    """Mark the pixels that have each of count x 3 `colours`, on an axis that replaces the channels'."""
    return purity(images, colours) > 0


def purity(images: Tensor, colours: Tensor) -> Tensor:
    """Grade those pixels: 1 is exactly the colour, and a print, which blends it with others, has far less."""
    gaps = tint(images).unsqueeze(-4) - tint(colours[..., None, None])
    apart = (gaps * gaps).sum(-3) / _TINT_RADIUS**2
    return (-4 * apart).exp() * ((apart < 1) & is_vivid(images).unsqueeze(-3))


def find_objects(starts: Tensor, masks: Tensor, tasks: Tensor | None = None) -> list[TaskObject]:
    """Return one for each vivid colour that the foreground shows in nearly every first frame of some task."""
    objects: list[TaskObject] = []
    of_tasks = [] if tasks is None else [tasks == each for each in tasks.unique()]
    groups = [slice(None), *(own for own in of_tasks if own.sum() >= _EPISODES_OF_A_TASK)]
    left = is_vivid(starts) & (masks[:, 0] > 0.7)
    while left.any() and len(objects) < MAX_OBJECTS:
        colours = starts.movedim(1, -1)[left]
        colours = colours[:: 1 + len(colours) // 1000]
        tints = tint(colours[..., None, None]).flatten(1)
        near = torch.cdist(tints, tints) < _TINT_RADIUS / 2
        colour = colours[near[near.sum(1).argmax()]].mean(0)
        pixels = left & has_colour(starts, colour[None])[:, 0]
        counts = pixels.sum((1, 2)).float()
        counts = next((counts[own] for own in groups if counts[own].quantile(0.2) >= SMALLEST_OBJECT), counts)
        if counts.quantile(0.2) < SMALLEST_OBJECT:
            break
        objects.append(TaskObject(colour, math.sqrt(counts.median()) / 2))
        left &= ~pixels
    return objects


def area_around(places: Tensor, episodes: int) -> Tensor:
    """Return a mask's convex hull, with a margin for where further episodes might have put the object."""
    pixels = torch.cartesian_prod(*map(torch.arange, places.shape)).float()
    angles = torch.arange(16) * math.pi / 8
    along = pixels @ torch.stack([angles.cos(), angles.sin()])
    farthest = along[places.flatten()].amax(0)
    width = (farthest + farthest.roll(8)).max()
    margin = 0.5 + (width + 0.1 * max(places.shape)) * 2 / episodes
    return (along <= farthest + margin).all(1).view(places.shape)


def is_sole(masks: Tensor, objects: Sequence[TaskObject]) -> bool:
    """Tell whether the first frames' masks, of all vivid objects, are one compact patch.

    A few may also show a stray thing of its colour, which a second object would do in most.
    """
    if len(objects) != 1:
        return False
    largest = box_sum(masks, reach(objects[0].radius) // 2 + 1).amax((1, 2, 3))
    return bool((largest >= 0.85 * masks.sum((1, 2, 3))).float().mean() >= 0.75)


def reach(radius: float) -> int:
    """Return how far an object's pixels may lie from one of them."""
    return math.ceil(2.5 * radius)
