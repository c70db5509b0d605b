"""This module says why a frame should not be acted on, and finds a covered lens and a person's arm."""

import math
from enum import Enum

import torch
from torch import Tensor, nn
from torch.nn import functional

from robotstack.core.robot import ImageSize
from robotstack.vision.images import dilate, known_true

_LIMB = 0.18  # of the image's longer side; clutter is shorter, or about as wide as it is long
_ANGLES = 12
_FILLED = 0.9  # of a line of that length


class Doubt(Enum):
    """Each value continues "The camera NAME ..."."""

    COVERED = "is covered, or sees nothing. Uncover it, and check the light"
    MOVED = (
        "has moved too far from where it stood in the demonstrations, or is covered. "
        "Put it back, so that it shows the view on the run's hardening.html"
    )
    LOST = (
        "shows no object where the demonstrations had one. "
        "Check that the task's objects are there, and in their usual area"
    )
    INTRUDER = (
        "sees something reach into the space that the arms sweep. Keep people and long things out of it"
    )


def contrast(frame: Tensor) -> Tensor:
    """Return how much a uint8 frame's brightness varies over large patches, which average noise out."""
    step = max(1, max(frame.shape) // 80)
    patches = functional.avg_pool2d(frame[::step, ::step].float().mean(2)[None], 4)
    return (patches - patches.mean()).abs().mean() / 255


class LimbDetector(nn.Module):
    """A limb is long, and is slender or comes from outside the view.

    Shape decides and not motion, since a hand may be held still.
    """

    def __init__(self, size: ImageSize) -> None:
        super().__init__()
        self._reach = min(
            max(4, round(_LIMB * max(size) / 4)), min(size) // 4
        )  # half its length, in pixels of half the size
        self.bars: Tensor = nn.Buffer(_bars(self._reach), persistent=False)

    def forward(self, things: Tensor, swept: Tensor) -> Tensor:
        """Tell whether a limb among `things` overlaps `swept`. Both are masks, 1 x height x width."""
        if known_true(((things & swept).sum() == 0) | (things.sum() < 4 * self._reach)):
            return torch.tensor(False)
        things, swept = ((functional.avg_pool2d(mask.float(), 2) >= 0.5).float() for mask in (things, swept))
        # Anything that the frame's edge cuts lengthwise looks slender, so the rim is left out.
        filled = functional.conv2d(things[None], self.bars[:_ANGLES], padding=1)[0]
        if known_true(filled.max() <= _FILLED):
            return torch.tensor(False)
        long = functional.pad(filled, [self._reach - 1] * 4) > _FILLED
        left, right = functional.conv2d(things[None], self.bars[_ANGLES:], padding=self._reach)[0].chunk(2)
        inside = functional.pad(torch.ones_like(things)[:, 1:-1, 1:-1], (1, 1, 1, 1))
        from_outside = _flood(things * (1 - inside), things, 2 * self._reach) > 0
        limb = (long & (from_outside | (left.maximum(right) < 0.3))).any(0, keepdim=True)
        return (_flood(limb * things, things, 3 * self._reach) * swept).sum() >= 1


def _bars(reach: int) -> Tensor:
    """Return kernels that average along a line at each angle, and then along its left and its right flank."""
    steps, angles = (
        torch.arange(-reach, reach + 1.0),
        torch.arange(_ANGLES)[:, None, None] * math.pi / _ANGLES,
    )
    along = steps * angles.cos() + steps[:, None] * angles.sin()
    across = steps[:, None] * angles.cos() - steps * angles.sin()
    lines = [
        (1 - (across - side * reach).abs()).clamp(min=0) * (along.abs() <= length * reach)
        for side, length in ((0, 1), (-0.7, 0.7), (0.7, 0.7))
    ]
    kernels = torch.cat(lines)[:, None]
    return kernels / kernels.sum((2, 3), keepdim=True)


def _flood(seeds: Tensor, within: Tensor, steps: int) -> Tensor:
    for _ in range(steps if not known_true(seeds.max() == 0) else 0):
        seeds = dilate(seeds, 1) * within
    return seeds
