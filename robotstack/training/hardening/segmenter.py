"""The segmenter is a small U-Net, which tells what the demonstrations showed from what is foreign."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

_OUTPUTS = (1, 1, 3, 1, 1)  # channels of each of a segmentation's fields


class Segmentation(NamedTuple):
    """Each is batch x channels x height x width. All but `gain` and `offset` are logits."""

    foreground: Tensor
    """The robot and the objects: whatever the demonstrations showed in front of the empty scene."""
    gain: Tensor
    offset: Tensor
    """With `gain`, this restores the foreground to how the demonstrations' light would show it."""
    foreign: Tensor
    """What they never showed: another surface, or a thing."""
    thing: Tensor
    """Clutter and people, but no surface."""


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_layer(7, 16, stride=2), _layer(16, 16))
        self.coarse = nn.Sequential(
            _layer(16, 32, stride=2), _layer(32, 32), _layer(32, 32), nn.Conv2d(32, 16, 1)
        )
        # Each position predicts its 2 x 2 pixels.
        self.head = nn.Sequential(_layer(16, 24), nn.Conv2d(24, sum(_OUTPUTS) * 4, 1), nn.PixelShuffle(2))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, empty_scene: Tensor, occupancy: Tensor) -> Segmentation:
        """`occupancy` says how often the demonstrations had foreground near each pixel, from 0 to 1."""
        height, width = images.shape[2:]
        inputs = torch.cat([2 * images - 1, 2 * (images - empty_scene).abs(), occupancy], 1)
        if width % 4 or height % 4:
            inputs = functional.pad(inputs, (0, -width % 4, 0, -height % 4), mode="replicate")
        fine = self.fine(inputs.contiguous(memory_format=torch.channels_last))
        outputs = self.head(fine + functional.interpolate(self.coarse(fine), scale_factor=2.0))
        kept, gain, offset, *others = outputs[..., :height, :width].float().contiguous().split(_OUTPUTS, 1)
        return Segmentation(3 * kept, 2 * gain.sigmoid(), 0.25 * offset, *(3 * each for each in others))

    def fused(self) -> "Segmenter":
        """Return a quicker copy for predicting, with each batch norm folded into its convolution."""
        fused = copy.deepcopy(self).eval().requires_grad_(False)
        for layer in list(fused.modules()):
            match list(layer.children()):
                case [nn.Conv2d() as convolution, nn.BatchNorm2d() as norm, _]:
                    layer.add_module("0", fuse_conv_bn_eval(convolution, norm))
                    layer.add_module("1", nn.Identity())
        return fused.to(memory_format=torch.channels_last)


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
