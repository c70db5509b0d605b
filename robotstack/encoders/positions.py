"""Fits a ViT's learned grid of positions to another image size."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional


def resample_positions(
    positions: Tensor, old: tuple[int, int], new: tuple[int, int], antialias: bool
) -> Tensor:
    """Bicubic resampling of 1 x (rows * columns) x width.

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
