"""The filter's images are floats from 0 to 1, channels x height x width, with or without a batch."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.robot import ImageSize

WORKING_PIXELS = 120 * 160
"""About the size at which frames are registered and segmented, whatever the camera's own."""


def to_image(frames: np.ndarray | Tensor) -> Tensor:
    """Convert uint8 RGB with the channels last to floats with the channels first."""
    pixels = frames if isinstance(frames, Tensor) else torch.from_numpy(frames.copy())
    return pixels.movedim(-1, -3).contiguous().float().div_(255)


def to_frame(images: Tensor) -> Tensor:
    return torch.stack((images * 255).round_().clamp_(0, 255).to(torch.uint8).unbind(-3), -1)


def reduction(size: ImageSize) -> int:
    """Return how many of a frame's pixels, each way, make one of the working size."""
    return max(1, round((size[0] * size[1] / WORKING_PIXELS) ** 0.5))


def working_size(size: ImageSize) -> ImageSize:
    return size[0] // reduction(size), size[1] // reduction(size)


def shrink(images: Tensor) -> Tensor:
    """Shrink images to the working size."""
    size = (images.shape[-2], images.shape[-1])
    step = reduction(size)
    if size[0] % step or size[1] % step:
        return functional.adaptive_avg_pool2d(images, working_size(size))
    # The same mean, in a third of the time.
    rows = functools.reduce(torch.add, (images[..., first::step, :] for first in range(step)))
    return functools.reduce(torch.add, (rows[..., first::step] for first in range(step))) / step**2


def enlarge(images: Tensor, size: ImageSize) -> Tensor:
    """Enlarge a batch from the working size."""
    return functional.interpolate(images, size, mode="bilinear")


def box_blur(images: Tensor, radius: int) -> Tensor:
    return functional.avg_pool2d(images, 2 * radius + 1, 1, radius, count_include_pad=False)


def box_sum(masks: Tensor, radius: int) -> Tensor:
    """Sum over the square around each pixel, from a table of running sums."""
    side = 2 * radius + 1
    table = functional.pad(masks, (radius + 1, radius, radius + 1, radius)).cumsum(-2).cumsum(-1)
    rows = table[..., side:, :] - table[..., :-side, :]
    return rows[..., side:] - rows[..., :-side]


def dilate(masks: Tensor, radius: int) -> Tensor:
    """Take the maximum over a square, as maxima of shifted copies: pooling one channel is far slower."""
    for axis, padding in ((-1, (radius, radius)), (-2, (0, 0, radius, radius))):
        padded, side = functional.pad(masks, padding, value=-1e9), masks.shape[axis]
        shifted = (padded.narrow(axis, first, side) for first in range(2 * radius + 1))
        masks = functools.reduce(torch.maximum, shifted)
    return masks


def erode(masks: Tensor, radius: int) -> Tensor:
    return -dilate(-masks, radius)


def chroma(images: Tensor) -> Tensor:
    """Return how far from grey each pixel is, from 0 to 1, with no channel axis."""
    return images.amax(-3) - images.amin(-3)


def known_true(condition: Tensor) -> bool:
    """Tell whether work can be skipped. An exported graph cannot branch, and so does all of it."""
    return not torch.compiler.is_exporting() and bool(condition)
