"""This small network stands in for ACT's transformer, which learns a few dozen real episodes by heart."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from robotstack.encoders.base import Encoder
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.keypoints import Keypoints
from robotstack.policies.info import PolicyInfo

_CELLS, _CELL_CHANNELS, _CELL_DROPOUT = 20, 16, 0.4
_HIDDEN_LAYERS = 3


class ChunkMlp(nn.Module):
    def __init__(
        self, config: ActModelConfig, info: PolicyInfo, encoder: Encoder | None, vector: int, outputs: int
    ) -> None:
        super().__init__()
        sizes = info.cameras.values()
        views = [CameraView(config, encoder.grid(size), encoder.token_dim) for size in sizes if encoder]
        self.views = cast(list[CameraView], nn.ModuleList(views))
        widths = vector + sum(view.size for view in views), *[2 * config.width] * _HIDDEN_LAYERS
        hidden = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.GELU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], outputs))

    def inputs(self, vector: Tensor, grids: list[Tensor]) -> Tensor:
        """Return what `layers` take: batch x numbers."""
        seen = (view(grid.flatten(1, 2).float()) for view, grid in zip(self.views, grids, strict=True))
        return torch.cat([vector, *seen], 1)

    @torch.no_grad()
    def fit_means(self, batches: Iterable[list[Tensor]]) -> None:
        count = 0
        for grids in batches if self.views else ():
            count += len(grids[0])
            for view, grid in zip(self.views, grids, strict=True):
                view.mean.lerp_(grid.flatten(1, 2).float().mean(0), len(grid) / count)

    @torch.no_grad()
    def fit_keypoints(self, episodes: Iterable[list[Tensor]], motion: Tensor) -> list[int]:
        """Return how many objects were found in each camera."""
        centred = [
            [
                (grid.flatten(1, 2) - view.mean).half().cpu()
                for view, grid in zip(self.views, grids, strict=True)
            ]
            for grids in episodes
        ]
        for view, tokens in zip(self.views, zip(*centred, strict=True), strict=True):
            view.keypoints.cpu().fit(torch.stack(tokens), view.mean.cpu(), motion)
            view.keypoints.to(view.mean.device)
        counts = [int(view.keypoints.gain.count_nonzero()) for view in self.views]
        if any(counts):
            self._strengthen_exact_inputs()
        return counts

    def _strengthen_exact_inputs(self) -> None:
        """The initial weights are scaled for hundreds of cells, and too weak for a few joints and places."""
        weight = cast(nn.Linear, self.layers[0]).weight
        joints = torch.ones(weight.shape[1] - sum(view.size for view in self.views), dtype=torch.bool)
        places = (torch.arange(view.size) < view.keypoints.centre.numel() for view in self.views)
        exact = torch.cat([joints, *places]).to(weight.device)
        weight[:, exact] *= (len(exact) / exact.sum()).sqrt()


class CameraView(nn.Module):
    """This gives the places of a camera's keypoints or, if it has none, a coarse grid of its features."""

    def __init__(self, config: ActModelConfig, grid: tuple[int, int], channels: int) -> None:
        super().__init__()
        self.keypoints = Keypoints(config.keypoints, grid, channels)
        self.mean: Tensor = nn.Buffer(torch.zeros(math.prod(grid), channels))
        self.pooling: Tensor = nn.Buffer(_pooling(grid), persistent=False)
        self.projection = nn.Linear(channels, _CELL_CHANNELS)
        self.size = 2 * config.keypoints + len(self.pooling) * _CELL_CHANNELS

    def forward(self, tokens: Tensor) -> Tensor:
        cells = self.projection(self.pooling @ tokens - self.pooling @ self.mean).flatten(1)
        cells = functional.dropout(cells, _CELL_DROPOUT, self.training)
        if not len(self.keypoints.gain):
            return cells
        return torch.cat([self.keypoints(tokens, self.mean), cells * (self.keypoints.gain[0] == 0)], 1)


def _pooling(grid: tuple[int, int]) -> Tensor:
    """Return cells x tokens. Neighbouring cells overlap, so their ratio places a thing between them."""
    side = next(
        n for n in range(1, max(grid) + 1) if math.prod(math.ceil(each / n) for each in grid) <= _CELLS
    )
    rows, columns = (
        functional.interpolate(
            torch.eye(n)[None, None], (math.ceil(n / side), n), mode="bilinear", antialias=True
        )
        for n in grid
    )
    return torch.kron(rows[0, 0].contiguous(), columns[0, 0].contiguous())
