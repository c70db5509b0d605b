"""A small U-Net finds the robot and the task's objects, and gives them back their usual colours."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Segmentation(NamedTuple):
    """Each is batch x channels x height x width."""

    logits: Tensor
    """Positive where the demonstrations would show something other than the empty scene."""
    gain: Tensor
    offset: Tensor

    @property
    def mask(self) -> Tensor:
        """Return 0 to 1, and exactly 0 wherever foreground is unlikely, so the background stays clean."""
        return (0.5 + self.logits / 3).clamp(0, 1)

    def restored(self, images: Tensor, empty_scene: Tensor) -> Tensor:
        """Return the foreground as the demonstrations' light would show it."""
        return empty_scene + self.gain * (images - empty_scene) + self.offset


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_layer(7, 16, stride=2), _layer(16, 16))
        self.coarse = nn.Sequential(
            _layer(16, 32, stride=2), _layer(32, 32), _layer(32, 32), nn.Conv2d(32, 16, 1)
        )
        # Each position predicts its 2 x 2 pixels.
        self.head = nn.Sequential(_layer(16, 24), nn.Conv2d(24, 5 * 4, 1), nn.PixelShuffle(2))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, empty_scene: Tensor, occupancy: Tensor) -> Segmentation:
        """`occupancy` says how often the demonstrations had foreground near each pixel, from 0 to 1."""
        height, width = images.shape[2:]
        inputs = torch.cat([2 * images - 1, 2 * (images - empty_scene).abs(), occupancy], 1)
        if width % 4 or height % 4:
            inputs = functional.pad(inputs, (0, -width % 4, 0, -height % 4), mode="replicate")
        fine = self.fine(inputs.contiguous(memory_format=torch.channels_last))
        outputs = self.head(fine + functional.interpolate(self.coarse(fine), scale_factor=2.0))
        logits, gain, offset = outputs[..., :height, :width].contiguous().split([1, 1, 3], 1)
        return Segmentation(3 * logits, 2 * gain.sigmoid(), 0.25 * offset)


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
