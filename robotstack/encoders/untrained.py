"""Makes a freshly initialised network usable although its batch-norm layers will never learn."""

import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from robotstack.encoders.base import SMALL_FRAME, Encoder

# timm starts each residual branch's last scale at 0. Frozen there, it would cut the branch off for good.
_BRANCH_SCALE = 0.25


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
    """Blocks of colour at several scales: like a scene, and unlike white noise, they have flat areas."""
    layers = [functional.interpolate(torch.randn(count, 3, side, side), size) for side in (1, 3, 8, 24)]
    return (128 + 32 * torch.stack(layers).sum(0)).clamp(0, 255).byte().permute(0, 2, 3, 1)
