"""These rules overrule the segmenter by the objects' colour, size and number, which it can only estimate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from robotstack.training.hardening.objects import SMALLEST_OBJECT, reach
from robotstack.training.hardening.reading import Reading
from robotstack.vision.images import box_sum, chroma, dilate, known_true

_CLEAR_CHROMA = 0.12
_PURE = 0.35  # the mean purity of a patch that is surely the object
_FAINTEST_OBJECT = 1.5  # pixels; with fewer of its colour in view, one of another colour may stand in


class Layers(NamedTuple):
    """Each is 1 x height x width."""

    foreground: Tensor
    """The share of each pixel that is to be kept."""
    clutter: Tensor
    stand_in: Tensor
    """The share of each pixel that is the object in another colour."""
    sole: Tensor
    """1 on a sole object, where it had to be told from look-alikes."""


class ObjectRules(NamedTuple):
    colours: Tensor
    radii: list[float]
    """These two are those of the task's vivid objects."""
    sole: bool
    """Whether each episode began with exactly one object."""

    def apply(
        self, seen: Reading, clutter: Tensor, things: Tensor, area: Tensor, same_surface: Tensor
    ) -> Layers:
        """`things` marks what is foreign and no surface. `area` is where the first object may lie."""
        foreground = (0.5 + seen.found.foreground / 3).clamp(0, 1)
        stand_in = sole = torch.zeros_like(foreground)
        cluttered = clutter.sum() > 0
        if not known_true(~cluttered):  # a speck that is kept amid clutter is a print on it
            kept, around = box_sum(torch.cat([foreground, clutter.float()]), 3).split(1)
            foreground = foreground * ~((kept < 2 * SMALLEST_OBJECT) & (around > 24) & cluttered)
        absent = seen.coloured.sum() < _FAINTEST_OBJECT
        if self.sole and not known_true(~absent):
            # At the start the robot is part of the scene. Later, only colour tells the object from an arm.
            possible = seen.at_start | _of_another_hue(seen, self.colours[0])
            candidates = (things | (foreground > 0.5) | (seen.differs & same_surface)) & possible
            difference = (seen.image / seen.exposure - seen.scene).abs().amax(0, keepdim=True)
            share = _stand_in(candidates, difference * possible, area, self.radii[0]) * absent
            # Beside other coloured things it may be a glimpse of one, while an arm hides the object itself.
            sure = seen.at_start | ((candidates & (dilate(share, 1) == 0)).sum() < SMALLEST_OBJECT)
            stand_in, foreground = share * sure, foreground.maximum(dilate(share, 1) * ~sure)
        if self.radii and not known_true(~cluttered):
            foreground = foreground.maximum(_lone_objects(seen.coloured, clutter, self.radii) * cluttered)
        chooses = seen.at_start | cluttered | ~same_surface
        if self.sole and not known_true(~chooses):
            pixels = seen.coloured & (foreground > 0)
            scores = box_sum(seen.purity * seen.found.foreground.clamp(min=0.1), 1)
            near = _around_best(scores, reach(self.radii[0]) - 1)
            # While an arm hides the object, the best may be a look-alike, which must not pass for it.
            sure = (seen.purity * near).sum() > _PURE * (seen.coloured & near).sum()
            sole = (pixels & near & chooses & sure).float()
            # The others are look-alikes, which go with their rims.
            extra = (box_sum((pixels & ~near).float(), 3) > 0) & ~near & chooses
            foreground = foreground.maximum(sole) * ~extra
            clutter = clutter | extra
        return Layers(foreground, clutter & (foreground < 1), stand_in, sole)


def _of_another_hue(seen: Reading, colour: Tensor) -> Tensor:
    """A glimpse of the object between two fingers is too mixed to have its colour, but keeps its hue."""
    ours, theirs = seen.image - seen.image.mean(0), (colour - colour.mean())[:, None, None]
    same_hue = functional.cosine_similarity(ours, theirs, 0) > 0.9
    return (chroma(seen.image) - chroma(seen.scene) > _CLEAR_CHROMA) & ~same_hue


def _stand_in(things: Tensor, difference: Tensor, area: Tensor, radius: float) -> Tensor:
    """Return the share of each pixel that is the thing in `area` most like the object in size, if any is.

    `things` is a mask, and `difference` is each pixel's from the empty scene. All are 1 x height x width.
    """
    inner = math.ceil(1.3 * radius)
    near, wider = (box_sum(things.float(), half) for half in (inner, inner + 2))
    size = near / (2 * radius) ** 2
    fits = area & (size > 0.3) & (size < 2.5) & (wider - near <= 0.1 * near)
    scores = torch.where(fits, 3 - size.clamp(min=0.1).log().abs(), 0)
    own = difference * (_around_best(scores, inner + 1) & (scores.max() > 0)) * dilate(things.float(), 1)
    return (1.7 * own / own.max().clamp(min=0.01) - 0.2).clamp(0, 1)


def _lone_objects(coloured: Tensor, clutter: Tensor, radii: Sequence[float]) -> Tensor:
    """Return 1 on each patch that mostly has an object's colour, and is no larger than the object."""
    patches = []
    for own, radius in zip(coloured.split(1), radii, strict=True):
        others = clutter & (dilate(own.float(), 1) == 0)
        size, attached = box_sum(torch.cat([own, others]).float(), reach(radius)).split(1)
        fits = (size > radius**2 / 2) & (attached < size) & (size + attached < 1.25 * (2 * radius + 1) ** 2)
        patches.append(own & (box_sum((own & ~fits).float(), reach(radius)) == 0))
    return dilate(torch.cat(patches).float().amax(0, keepdim=True), 1)


def _around_best(scores: Tensor, radius: int) -> Tensor:
    """Mark the square around the best pixel of 1 x height x width."""
    best, (height, width) = scores.argmax(), scores.shape[1:]
    rows, columns = (torch.arange(height) - best // width).abs(), (torch.arange(width) - best % width).abs()
    return ((rows <= radius)[:, None] & (columns <= radius))[None]
