"""This module tells background from foreground, with no green screen. Images are floats from 0 to 1."""

import torch
from torch import Tensor, nn

from robotstack.vision.empty_scene import (
    LEVELS,
    colour_numbers,
    estimate_empty_scene,
    foreground_masks,
    noise_tolerance,
)
from robotstack.vision.frame_sample import FrameSample
from robotstack.vision.images import dilate, shrink, to_image

_COMMON = 0.01  # the share of a typical frame that a colour must fill to be background


class KnownScene(nn.Module):
    """For a fixed camera, the background is what matches the empty scene."""

    scene: Tensor

    def __init__(self, scene: Tensor, frames: Tensor) -> None:
        super().__init__()
        self.register_buffer("scene", scene)
        self._tolerance = noise_tolerance(to_image(frames[:: max(1, len(frames) // 16)]), scene)

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x 1 x height x width: 1 on the foreground."""
        return foreground_masks(images, self.scene, self._tolerance)


class CommonColours(nn.Module):
    """For a moving camera, the background is what has a colour that fills much of most frames."""

    uncommon: Tensor

    def __init__(self, frames: Tensor) -> None:
        super().__init__()
        colours = [colour_numbers(shrink(to_image(frame[None]))).flatten() for frame in frames]
        shares = torch.stack([seen.bincount(minlength=LEVELS**3) / len(seen) for seen in colours])
        self.register_buffer("uncommon", (shares.median(0).values < _COMMON).float())

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x 1 x height x width: 1 on the foreground, less specks and thin lines."""
        return dilate(-dilate(-self.uncommon[colour_numbers(images)], 1), 1)


def foreground_finder(sample: FrameSample) -> nn.Module:
    view = sample.fixed_view()
    if len(view) < len(sample.episodes.unique()):
        return CommonColours(sample.frames)
    return KnownScene(estimate_empty_scene(sample.frames), sample.frames)
