"""This module fits a ViT's positions to another image size, and keeps them on the device."""

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

# The methods with which timm's DINOv3 and transformers' BEiT work out a table on the host, in every pass.
_HOST_TABLES = {
    "RotaryEmbeddingDinoV3": "get_embed",
    "BeitRelativePositionBias": "generate_relative_position_index",
    "Data2VecVisionRelativePositionBias": "generate_relative_position_index",
}


def keep_tables_on_device(backbone: nn.Module) -> None:
    """A CUDA graph cannot hold a copy from the host, so each table is copied once for each image size."""
    for module in backbone.modules():
        if name := _HOST_TABLES.get(type(module).__name__):
            setattr(module, name, _KeptTables(module, getattr(module, name)))


class _KeptTables:
    def __init__(self, module: nn.Module, make: Callable[..., Tensor]) -> None:
        self._module, self._make = module, make
        self._tables: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        device = [*self._module.parameters(), *self._module.buffers()][0].device
        if device.type == "cpu":  # where an export traces it too, with tensors that must not be kept
            return self._make(*arguments, **named)
        key = (device, *arguments, *named.items())
        if key not in self._tables:
            self._tables[key] = self._make(*arguments, **named).to(device)
        return self._tables[key]


def resample_positions(
    positions: Tensor, old: tuple[int, int], new: tuple[int, int], antialias: bool
) -> Tensor:
    """Resample 1 x (rows * columns) x width, bicubically.

    It is done as two small matrix products, since torch's bicubic kernel is slow over hundreds of
    channels, and its gradient on a GPU is not deterministic.
    """
    if old == new:
        return positions
    with torch.autocast(positions.device.type, enabled=False):
        rows = _bicubic_matrix(old[0], new[0], antialias, positions.device)
        columns = _bicubic_matrix(old[1], new[1], antialias, positions.device)
        grid = rows @ rearrange(positions.float(), "1 (h w) c -> h (w c)", h=old[0])
        grid = columns @ rearrange(grid, "h (w c) -> h w c", w=old[1])
        return rearrange(grid, "h w c -> 1 (h w) c").to(positions.dtype)


def _bicubic_matrix(old: int, new: int, antialias: bool, device: torch.device) -> Tensor:
    identity = torch.eye(old, device=device)[None, None]
    return functional.interpolate(identity, (new, old), mode="bicubic", antialias=antialias)[0, 0]
