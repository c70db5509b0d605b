"""This transformer estimates a clean chunk from a noisy one and an observation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from robotstack.encoders.base import Encoder
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.policy import (
    Attention,
    EncoderLayer,
    FeedForward,
    ImageTokens,
    interpolate_steps,
    sine_positions,
)
from robotstack.methods.flow.config import FlowModelConfig
from robotstack.policies.info import PolicyInfo

_TIME_FREQUENCIES = 8


class Denoiser(nn.Module):
    def __init__(
        self, config: FlowModelConfig, info: PolicyInfo, encoder: Encoder | None, vector: int
    ) -> None:
        super().__init__()
        width, actions, layers = config.width, len(info.action_names), config.layers
        self._steps_per_token = config.steps_per_token
        self.images = ImageTokens(layers, info, encoder) if encoder else None
        self.vector_token = nn.Linear(vector, width) if vector else None
        self.vector_position = nn.Parameter(torch.randn(1, width)) if vector else None
        self.encoder_layers = nn.ModuleList(EncoderLayer(layers) for _ in range(config.encoder_layers))
        tokens = math.ceil(config.chunk / config.steps_per_token) + 1
        self.step_positions = nn.Parameter(sine_positions(torch.arange(tokens), width))
        self.action_tokens = nn.Linear(config.steps_per_token * (actions + 1), width)
        self.time_token = nn.Linear(2 * _TIME_FREQUENCIES, width)
        self.decoder_layers = nn.ModuleList(DecoderLayer(layers) for _ in range(config.decoder_layers))
        self.head = nn.Linear(width, actions)

    def observe(self, vector: Tensor, grids: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the observation's tokens, without and with their positions: batch x tokens x width."""
        tokens = []
        places: list[Tensor] = []
        if self.vector_token is not None and self.vector_position is not None:
            tokens.append(self.vector_token(vector)[:, None])
            places.append(self.vector_position)
        if self.images is not None:
            tokens.append(self.images(grids))
            places.append(self.images.positions)
        memory, positions = torch.cat(tokens, 1), torch.cat(places)
        for layer in self.encoder_layers:
            memory = layer(memory, positions)
        return memory, memory + positions

    def forward(self, seen: tuple[Tensor, Tensor], noisy: Tensor, time: Tensor, pinned: Tensor) -> Tensor:
        """`noisy` and the result are batch x draws x chunk x actions; `time` is batch x draws x 1 x 1.

        `pinned`, batch x draws x chunk x 1, marks the rows of `noisy` that are clean actions already.
        """
        # The best linear guess of unit-variance actions. Pure noise becomes zero, and so disturbs nothing.
        guess = torch.where(pinned, noisy, noisy * time / (time**2 + (1 - time) ** 2))
        steps = torch.cat([guess, pinned.to(guess.dtype)], 3)
        chunk, span = steps.shape[2], self._steps_per_token
        # Token k stands at step k x span, and takes in the steps around that.
        steps = functional.pad(steps, (0, 0, span // 2, len(self.step_positions) * span - chunk - span // 2))
        grouped = steps.unflatten(2, (-1, span)).flatten(3)
        angles = math.pi * time * torch.arange(1, _TIME_FREQUENCIES + 1, device=time.device)
        tokens = self.action_tokens(grouped) + self.time_token(torch.cat([angles.sin(), angles.cos()], 3))
        tokens = tokens + self.step_positions
        for layer in self.decoder_layers:
            tokens = layer(tokens, self.step_positions, *seen)
        with torch.autocast(tokens.device.type, enabled=False):  # bf16 would round a joint to milliradians
            # Straight lines join the tokens' actions. A head for each step of a token would leave a ripple.
            return interpolate_steps(self.head(tokens.float()), span, chunk)


class DecoderLayer(nn.Module):
    """Each draw attends to itself. All draws then read the observation at once, which shares its keys."""

    def __init__(self, config: ActModelConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.cross_attention = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, tokens: Tensor, positions: Tensor, memory: Tensor, placed_memory: Tensor) -> Tensor:
        _, draws, count, width = tokens.shape
        apart = tokens.flatten(0, 1)
        placed = apart + positions
        together = self.attention(apart, placed, placed, apart).reshape(-1, draws * count, width)
        queries = together + positions.repeat(draws, 1)
        together = self.feed_forward(self.cross_attention(together, queries, placed_memory, memory))
        return together.unflatten(1, (draws, count))
