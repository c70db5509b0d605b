"""ACT's layers, as in DETR: post-norm, with positions added to queries and keys but never to values."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from robotstack.methods.act.config import ActModelConfig


class Attention(nn.Module):
    """Attends, adds the result to its input, and normalises. Tensors are batch x tokens x width."""

    def __init__(self, config: ActModelConfig) -> None:
        super().__init__()
        width = config.width
        self._heads = config.heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # softmax cancels a bias here
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(width)
        for layer in (self.query, self.key, self.value):
            nn.init.xavier_uniform_(layer.weight, gain=0.5**0.5)  # as if the three were one matrix
        nn.init.xavier_uniform_(self.output.weight)
        for layer in (self.query, self.value, self.output):
            nn.init.zeros_(layer.bias)

    def forward(
        self, tokens: Tensor, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None = None
    ) -> Tensor:
        query, key, value = (
            rearrange(part, "b tokens (heads d) -> b heads tokens d", heads=self._heads)
            for part in (self.query(queries), self.key(keys), self.value(values))
        )
        mask = None if visible is None else visible[:, None, None]
        dropout = self.dropout.p if self.training else 0.0
        attended = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        attended = rearrange(attended, "b heads tokens d -> b tokens (heads d)")
        return self.norm(tokens + self.dropout(self.output(attended)))


class FeedForward(nn.Module):
    def __init__(self, config: ActModelConfig) -> None:
        super().__init__()
        self.expand = nn.Linear(config.width, config.feed_forward)
        self.contract = nn.Linear(config.feed_forward, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(config.width)
        for layer in (self.expand, self.contract):
            nn.init.xavier_uniform_(layer.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens + self.dropout(self.contract(self.dropout(self.expand(tokens).relu()))))


class EncoderLayer(nn.Module):
    def __init__(self, config: ActModelConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, tokens: Tensor, positions: Tensor, visible: Tensor | None = None) -> Tensor:
        placed = tokens + positions
        return self.feed_forward(self.attention(tokens, placed, placed, tokens, visible))


class DecoderLayer(nn.Module):
    """The first has no self-attention: the original's attends over zeros, which gives a constant."""

    def __init__(self, config: ActModelConfig, first: bool) -> None:
        super().__init__()
        self.attention = None if first else Attention(config)
        self.cross_attention = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, tokens: Tensor, positions: Tensor, memory: Tensor, placed_memory: Tensor) -> Tensor:
        if self.attention is not None:
            placed = tokens + positions
            tokens = self.attention(tokens, placed, placed, tokens)
        return self.feed_forward(self.cross_attention(tokens, tokens + positions, placed_memory, memory))


def sine_positions(coordinates: Tensor, width: int) -> Tensor:
    """Coordinates x width: sines and cosines, interleaved, with periods that grow 10,000-fold."""
    angles = coordinates[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def grid_positions(rows: int, columns: int, width: int) -> Tensor:
    """(Rows x columns) x width: half for the row and half for the column, each on a scale up to 2 pi."""
    down, across = (
        sine_positions(torch.arange(1, side + 1) / (side + 1e-6) * math.tau, width // 2)
        for side in (rows, columns)
    )
    return torch.cat([down.repeat_interleave(columns, 0), across.repeat(rows, 1)], 1)
