"""This module holds what untrained encoders need: DrQ-v2's own network, and batch-norm's statistics."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from robotstack.encoders.base import SMALL_FRAME, Encoder
from robotstack.encoders.config import EncoderConfig

CONVNET_SIDE = 84  # pixels
_CHANNELS, _GRID = 32, 35

# timm starts each residual branch's last scale at 0. Frozen there, it would cut the branch off for good.
_BRANCH_SCALE = 0.25


class ConvNet(Encoder):
    """DrQ-v2's encoder is four small convolutions, whose whole output is the feature."""

    def __init__(self, config: EncoderConfig) -> None:
        layers = nn.Sequential()
        for inputs, stride in ((3, 2), (_CHANNELS, 1), (_CHANNELS, 1), (_CHANNELS, 1)):
            convolution = nn.Conv2d(inputs, _CHANNELS, 3, stride)
            nn.init.orthogonal_(convolution.weight, nn.init.calculate_gain("relu"))
            nn.init.zeros_(convolution.get_parameter("bias"))
            layers.extend([convolution, nn.ReLU()])
        super().__init__(config, layers, patch=None, class_token=False)
        self.token_dim, self.pooled_dim = _CHANNELS, _CHANNELS * _GRID**2

    def _pooled(self, pixels: Tensor) -> Tensor:
        return self._tokens(pixels).flatten(1)

    def _tokens(self, pixels: Tensor) -> Tensor:
        return self._as_grid(self.backbone(pixels), pixels)


@torch.no_grad()
def calibrate_batch_norm(encoder: Encoder) -> None:
    """Set the statistics from random images, so that features have about unit size at any depth."""
    layers = [module for module in encoder.modules() if isinstance(module, _BatchNorm)]
    if not layers:
        return
    for layer in layers:
        if layer.affine and not layer.weight.any():
            layer.weight.fill_(_BRANCH_SCALE)
        layer.momentum, layer.training = 1.0, True
    encoder.pooled(random_images(8, SMALL_FRAME))
    encoder.eval()


def random_images(count: int, size: tuple[int, int]) -> torch.Tensor:
    """Return blocks of colour at several scales: like a scene, unlike white noise, they have flat areas."""
    layers = [functional.interpolate(torch.randn(count, 3, side, side), size) for side in (1, 3, 8, 24)]
    return (128 + 32 * torch.stack(layers).sum(0)).clamp(0, 255).byte().permute(0, 2, 3, 1)
