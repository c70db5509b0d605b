"""This small network stands in for ACT's transformer, which learns a few dozen real episodes by heart."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from robotstack.encoders.base import Encoder
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.keypoints import FARTHEST, MORE_OBJECTS, Keypoints
from robotstack.methods.act.taught_keypoints import RealLook, TaughtKeypoints
from robotstack.policies.acceleration import Batch
from robotstack.policies.info import PolicyInfo
from robotstack.policies.reader import CODE_SIZE

_CELLS, _CELL_CHANNELS, _CELL_DROPOUT = 20, 16, 0.4
_HIDDEN_LAYERS = 3
_MISPLACED, _MISPLACED_BY = 0.25, 2.0  # a share of the samples, and standard deviations of the first places
_LOST = 0.05  # a share of the samples, so small that an absolute error all but ignores them at the start
_DECISIVE = 12.0  # scales the logits, so that a task's choice of objects settles early in the training


class ChunkMlp(nn.Module):
    def __init__(
        self, config: ActModelConfig, info: PolicyInfo, encoder: Encoder | None, vector: int, outputs: int
    ) -> None:
        super().__init__()
        sizes = info.cameras.values()
        views = [
            CameraView(config, encoder.grid(size), encoder.token_dim, bool(info.tasks))
            for size in sizes
            if encoder
        ]
        self.views = cast(list[CameraView], nn.ModuleList(views))
        widths = vector + sum(view.size for view in views), *[2 * config.width] * _HIDDEN_LAYERS
        hidden = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.GELU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], outputs))

    def condensed(self, grids: list[Tensor]) -> Batch:
        """Return all that is taken from the cameras' tokens before any weight that training changes."""
        return {
            f"{kind}.{index}": values
            for index, (view, grid) in enumerate(zip(self.views, grids, strict=True))
            for kind, values in zip(
                ("places", "cells"), view.condensed(grid.flatten(1, 2).float()), strict=True
            )
        }

    def inputs(self, vector: Tensor, seen: Batch) -> Tensor:
        """From what `condensed` gives, return what `layers` take: batch x numbers."""
        views = (
            view(seen[f"places.{index}"], seen[f"cells.{index}"], vector[:, -CODE_SIZE:])
            for index, view in enumerate(self.views)
        )
        return torch.cat([vector, *views], 1)

    @torch.no_grad()
    def fit_means(self, batches: Iterable[list[Tensor]]) -> None:
        count = 0
        for grids in batches if self.views else ():
            count += len(grids[0])
            for view, grid in zip(self.views, grids, strict=True):
                view.mean.lerp_(grid.flatten(1, 2).float().mean(0), len(grid) / count)

    @torch.no_grad()
    def centred(self, episodes: Iterable[list[Tensor]]) -> list[Tensor]:
        """Return each camera's tokens less their mean, as episodes x frames x tokens x channels."""
        centred = [
            [
                (grid.flatten(1, 2) - view.mean).half().cpu()
                for view, grid in zip(self.views, grids, strict=True)
            ]
            for grids in episodes
        ]
        return [torch.stack(tokens) for tokens in zip(*centred, strict=True)]

    @torch.no_grad()
    def fit_keypoints(self, centred: list[Tensor], motion: Tensor, groups: Sequence[Tensor]) -> list[int]:
        """Return how many objects were found in each camera."""
        for view, tokens in zip(self.views, centred, strict=True):
            view.keypoints.cpu().fit(tokens, view.mean.cpu(), motion, groups)
            view.keypoints.to(view.mean.device)
        return self._found()

    @torch.no_grad()
    def fit_sightings(
        self,
        frames: Iterable[list[Tensor]],
        places: list[Tensor],
        real: Iterable[list[Tensor]],
        starts: list[Tensor],
    ) -> list[int]:
        """Return how many objects were learned in each camera. Each batch has a grid for each."""
        simulated, others = (
            list(
                zip(*([grid.flatten(1, 2).half().cpu() for grid in grids] for grids in batches), strict=True)
            )
            for batches in (frames, real)
        )
        for index, view in enumerate(self.views):
            device = view.mean.device
            keypoints = cast(TaughtKeypoints, view.cpu().keypoints)
            alike = view.choice is not None
            chosen = keypoints.teach(torch.cat(simulated[index]), view.mean, places[index], alike)
            if view.real is not None:
                view.real.fit(torch.cat(others[index]), keypoints, starts[index][:, chosen])
            view.to(device)
        return self._found()

    def _found(self) -> list[int]:
        counts = [int(view.keypoints.gain.count_nonzero()) for view in self.views]
        if any(counts):
            self._strengthen_exact_inputs()
        return counts

    def _strengthen_exact_inputs(self) -> None:
        """The initial weights are scaled for hundreds of cells, and too weak for a few joints and places."""
        weight = cast(nn.Linear, self.layers[0]).weight
        joints = torch.ones(weight.shape[1] - sum(view.size for view in self.views), dtype=torch.bool)
        places = (torch.arange(view.size) < view.coordinates for view in self.views)
        exact = torch.cat([joints, *places]).to(weight.device)
        weight[:, exact] *= (len(exact) / exact.sum()).sqrt()


class CameraView(nn.Module):
    """This gives the places of a camera's keypoints or, if it has none, a coarse grid of its features.

    With several tasks it tracks more objects, and the task chooses among them. What the network learns of
    reaching one object then holds for all.
    """

    def __init__(self, config: ActModelConfig, grid: tuple[int, int], channels: int, told: bool) -> None:
        super().__init__()
        tracked = config.keypoints * (MORE_OBJECTS if told else 1)
        self.keypoints = (TaughtKeypoints if config.looks else Keypoints)(tracked, grid, channels)
        self.real = RealLook(tracked, grid, channels) if config.looks == 2 and tracked else None
        self.choice = nn.Linear(CODE_SIZE, config.keypoints * tracked) if told and tracked else None
        # In the simulator that taught them, keypoints are either right or far off. Small errors in training
        # would only teach the network to reach for the middle of an object's area.
        self._exact = config.looks > 0
        self.coordinates = 2 * config.keypoints
        self.mean: Tensor = nn.Buffer(torch.zeros(math.prod(grid), channels))
        self.pooling: Tensor = nn.Buffer(_pooling(grid), persistent=False)
        self.projection = nn.Linear(channels, _CELL_CHANNELS)
        self.size = self.coordinates + len(self.pooling) * _CELL_CHANNELS

    def condensed(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the places as batch x numbers, and the centred cells as batch x cells x channels."""
        places = self.keypoints(tokens, self.mean) if len(self.keypoints.gain) else tokens[:, :0, 0]
        if self.real is not None:
            places = self.real.places(tokens, places, self.mean)
        return places, self.pooling @ tokens - self.pooling @ self.mean

    def forward(self, places: Tensor, cells: Tensor, task: Tensor) -> Tensor:
        cells = functional.dropout(self.projection(cells).flatten(1), _CELL_DROPOUT, self.training)
        if not len(self.keypoints.gain):
            return cells
        absent = self.keypoints.gain[:, 0] == 0
        doubtful = torch.full_like(absent[0], not self._exact)
        if self.real is not None:
            places, doubtful = self.real(places), places[:, -1:] > 0
        if self.choice is not None:
            logits = _DECISIVE * self.choice(task).unflatten(1, (-1, len(absent)))
            places = (logits.masked_fill(absent, -1e4).softmax(2) @ places.unflatten(1, (-1, 2))).flatten(1)
        elif self.training:
            places = torch.where(doubtful, _sometimes_misplaced(places, absent), _seldom_lost(places, absent))
        return torch.cat([places, cells * absent[0]], 1)


def _sometimes_misplaced(places: Tensor, absent: Tensor) -> Tensor:
    """A gripper hides an object in poses that few demonstrations show, and the joints must then suffice."""
    pairs = places.unflatten(1, (-1, 2))
    struck, size = torch.rand(2, *pairs.shape[:2], 1, device=places.device)
    errors = (struck < _MISPLACED) * ~absent[:, None] * _MISPLACED_BY * size**2 * torch.randn_like(pairs)
    return (pairs + errors).flatten(1).clamp(-FARTHEST, FARTHEST)


def _seldom_lost(places: Tensor, absent: Tensor) -> Tensor:
    """An object that is wholly hidden is seen anywhere, and the arm must then go on as it was going."""
    pairs = places.unflatten(1, (-1, 2))
    lost = (torch.rand_like(pairs[..., :1]) < _LOST) & ~absent[:, None]
    return torch.where(lost, FARTHEST * (2 * torch.rand_like(pairs) - 1), pairs).flatten(1)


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
