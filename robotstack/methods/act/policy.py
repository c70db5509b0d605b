"""This is ACT's network, on any encoder's tokens.

Its layers are DETR's: post-norm, with positions added to queries and keys but never to values.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from robotstack.core.features import QPOS, STATE
from robotstack.core.messages import notify
from robotstack.encoders.base import Encoder
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.keypoints import Keypoints
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import timed_chunk

_PATCH_CHANNELS, _TRACKER_LAYERS = 16, 3


class Act(ImitationPolicy):
    method = "act"
    config_type = ActModelConfig
    feature = "tokens"
    deterministic = True
    config: ActModelConfig

    def __init__(self, config: ActModelConfig, info: PolicyInfo, encoder: Encoder | None) -> None:
        chunk = config.chunk or timed_chunk(info.rate_hz, info.signature.actions.kind == "absolute")
        period = config.steps_per_token or max(1, chunk // 10)
        config = replace(config, chunk=chunk, steps_per_token=period)
        super().__init__(config, info, encoder)
        width, actions = config.width, len(info.action_names)
        self.chunk, self._period = chunk, period
        self.cvae = LatentEncoder(config, chunk, self.vector_size, actions) if config.cvae_layers else None
        self.images = ImageTokens(config, info, encoder) if encoder else None
        self.latent_token = nn.Linear(config.latent, width) if self.cvae else None
        self.vector_token = nn.Linear(self.vector_size, width) if self.vector_size else None
        leading = len([token for token in (self.latent_token, self.vector_token) if token is not None])
        self.leading_positions = nn.Parameter(torch.randn(leading, width), requires_grad=leading > 0)
        self.encoder_layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        predicted_steps = math.ceil((chunk - 1) / period) + 1
        self.step_tokens = nn.Parameter(torch.zeros(predicted_steps, width))
        self.step_positions = nn.Parameter(torch.randn(predicted_steps, width))
        self.decoder_layers = nn.ModuleList(
            DecoderLayer(config, first=depth == 0) for depth in range(config.decoder_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, actions)
        self.tracker: nn.Sequential | None = None
        """This MLP maps the joints and the keypoints to a chunk, to which the transformer adds."""
        if self.images is not None and self.images.keypoints:
            widths = self.vector_size + self.images.keypoint_size, *[2 * width] * _TRACKER_LAYERS
            hidden = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.GELU())]
            self.tracker = nn.Sequential(*hidden, nn.Linear(widths[-1], predicted_steps * actions))
            self._freeze_unused()
            self.register_load_state_dict_post_hook(Act._freeze_unused)

    def forward(self, batch: Batch, latent: Tensor | None = None) -> Tensor:
        """With no latent, it takes the prior's mean."""
        grids, vector = self.see(batch), self.vector(batch)
        parts = [self._attend(batch, vector, grids, latent)] if self._attends else []
        with torch.autocast(vector.device.type, enabled=False):  # bf16 would round a joint to milliradians
            actions = [self.head(self.norm(steps.float())) for steps in parts]
            if self.images is not None and self.tracker is not None and self._tracks:
                inputs = torch.cat([vector, _blended(self.images.locate(grids), batch)], 1)
                actions.append(self.tracker(inputs).unflatten(1, (len(self.step_tokens), -1)))
            return interpolate_steps(sum(actions[1:], actions[0]), self._period, self.chunk)

    @property
    def _tracks(self) -> bool:
        return self.images is not None and any(self.images.found())

    @property
    def _attends(self) -> bool:
        return self.images is None or self.cvae is not None or bool(self.images.untracked)

    def _freeze_unused(self, *_: object) -> None:
        """The optimiser and DistributedDataParallel expect a gradient for every parameter that wants one."""
        assert self.images is not None
        for name, parameter in self.named_parameters():
            part, rest = name.partition(".")[::2]
            if part == "tracker":
                parameter.requires_grad_(self._tracks)
            elif part == "images":
                patch = re.match(r"patches\.(\d+)", rest)
                parameter.requires_grad_(
                    int(patch[1]) in self.images.untracked if patch else bool(self.images.untracked)
                )
            elif part != "encoder":
                parameter.requires_grad_(self._attends and parameter.numel() > 0)

    def _attend(self, batch: Batch, vector: Tensor, grids: list[Tensor], latent: Tensor | None) -> Tensor:
        """Return the decoder's token for each predicted step."""
        memory, positions = self._tokens(batch, vector, grids, latent)
        for layer in self.encoder_layers:
            memory = layer(memory, positions)
        placed_memory = memory + positions
        steps = self.step_tokens.expand(len(memory), -1, -1)
        for layer in self.decoder_layers:
            steps = layer(steps, self.step_positions, memory, placed_memory)
        return steps

    def losses(self, batch: Batch) -> Batch:
        if "blend" in batch:
            batch = batch | {name: _blended(batch[name], batch) for name in (QPOS, STATE, "actions")}
            batch["padded"] = batch["padded"] | _partners(batch["padded"])
        targets, valid = self.targets(batch), ~batch["padded"]
        latent, kl = None, targets.new_zeros(())
        if self.cvae is not None:
            mean, log_variance = self.cvae(self.vector(batch), targets, valid)
            latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        # Padded steps count as zero and stay in the denominator, as in the original.
        l1 = torch.where(valid[..., None], (self(batch, latent) - targets).abs(), 0).mean()
        return {"loss": l1 + self.config.kl_weight * kl, "l1": l1, "kl": kl}

    def output_layer(self) -> nn.Linear | None:
        return None if self._tracks else self.head

    def fit_features(self, batches: Iterable[Batch]) -> None:
        if self.images is not None and self.config.centre_tokens:
            self.images.fit_mean(map(self.see, batches))

    def fit_episodes(self, frames: Iterable[Batch], motion: np.ndarray) -> None:
        """The features of an encoder that is trained would drift away from the detectors."""
        if self.images is None or self.encoder is None or not self.images.keypoints:
            return
        if self.config.centre_tokens and not any(each.requires_grad for each in self.encoder.parameters()):
            self.images.fit_keypoints(map(self.see, frames), torch.from_numpy(motion))
            self._freeze_unused()
            found = zip(self.images.found(), self.info.cameras, strict=True)
            notify(f"Objects found to track: {', '.join(f'{count} in {name}' for count, name in found)}.")

    def _tokens(
        self, batch: Batch, vector: Tensor, grids: list[Tensor], latent: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the latent's token, the joints' and the images', and the position of each."""
        tokens = []
        positions: list[Tensor] = [self.leading_positions]
        if self.latent_token is not None:
            latent = vector.new_zeros(len(vector), self.config.latent) if latent is None else latent
            tokens.append(self.latent_token(latent)[:, None])
        if self.vector_token is not None:
            tokens.append(self.vector_token(vector)[:, None])
        if self.images is not None and self.images.untracked:
            tokens.append(_blended(self.images(grids), batch))
            positions.append(self.images.shown_positions())
        return torch.cat(tokens, 1), torch.cat(positions)


class ImageTokens(nn.Module):
    """This gives every camera's grid of features as one sequence, at the transformer's width."""

    def __init__(self, config: ActModelConfig, info: PolicyInfo, encoder: Encoder) -> None:
        super().__init__()
        grids = [encoder.grid(size) for size in info.cameras.values()]
        self._counts = [rows * columns for rows, columns in grids]
        self._centred = config.centre_tokens
        self.keypoints = nn.ModuleList(
            Keypoints(config.keypoints, grid, encoder.token_dim) for grid in grids if config.keypoints
        )
        self.keypoint_size = 2 * config.keypoints * len(grids)
        self.projection = nn.Linear(encoder.token_dim, _PATCH_CHANNELS if config.max_tokens else config.width)
        self._sides = [_patch_side(grid, config.max_tokens) for grid in grids if config.max_tokens]
        self.patches = nn.ModuleList(
            nn.Linear(side**2 * _PATCH_CHANNELS, config.width) for side in self._sides
        )
        if self._sides:
            grids = [(-(-r // side), -(-c // side)) for (r, c), side in zip(grids, self._sides, strict=True)]
        self._shown = [rows * columns for rows, columns in grids]
        self.positions = nn.Buffer(torch.cat([grid_positions(*grid, config.width) for grid in grids]))
        if config.centre_tokens:
            self.token_mean = nn.Buffer(torch.zeros(sum(self._counts), encoder.token_dim))
        self.cameras = nn.Parameter(torch.zeros(len(grids), config.width)) if config.place_tokens else None

    @torch.no_grad()
    def fit_mean(self, batches: Iterable[list[Tensor]]) -> None:
        total, count = torch.zeros_like(self.token_mean), 0
        for tokens in map(_token_sequence, batches):
            total, count = total + tokens.sum(0), count + len(tokens)
        self.token_mean.copy_(total / count)

    @torch.no_grad()
    def fit_keypoints(self, episodes: Iterable[list[Tensor]], motion: Tensor) -> None:
        centred = [(_token_sequence(grids) - self.token_mean).half().cpu() for grids in episodes]
        for index, (keypoints, device) in enumerate((each, each.gain.device) for each in self._keypoints):
            keypoints.cpu().fit(torch.stack([each.split(self._counts, 1)[index] for each in centred]), motion)
            keypoints.to(device)

    def found(self) -> list[int]:
        """Return how many objects each camera's keypoints track."""
        return [each.found for each in self._keypoints]

    @property
    def untracked(self) -> list[int]:
        """Return the cameras that are seen as tokens. One with an object to track gives only keypoints."""
        return [index for index in range(len(self._counts)) if not (self.keypoints and self.found()[index])]

    def shown_positions(self) -> Tensor:
        return self._of_untracked(self.positions, 0)

    def _of_untracked(self, values: Tensor, axis: int) -> Tensor:
        if len(self.untracked) == len(self._shown):
            return values
        return torch.cat([values.split(self._shown, axis)[index] for index in self.untracked], axis)

    def locate(self, grids: list[Tensor]) -> Tensor:
        """Return the keypoints of all cameras: batch x keypoint_size."""
        parts = zip(self._keypoints, grids, self._means(), strict=True)
        return torch.cat([keypoints(grid.flatten(1, 2), mean) for keypoints, grid, mean in parts], 1)

    @property
    def _keypoints(self) -> list[Keypoints]:
        return cast(list[Keypoints], list(self.keypoints))

    def _means(self) -> Sequence[Tensor]:
        if self._centred:
            return self.token_mean.split(self._counts)
        return [self.positions.new_zeros(count, self.projection.in_features) for count in self._counts]

    def _as_patches(self, grids: list[Tensor]) -> Tensor:
        """The mean is taken off after the projection, where there are fewer numbers."""
        tokens = []
        for index in self.untracked:
            grid, mean, side, layer = (
                grids[index],
                self._means()[index],
                self._sides[index],
                self.patches[index],
            )
            narrow = self.projection(grid) - functional.linear(
                mean.view(grid.shape[1:]), self.projection.weight
            )
            narrow = functional.pad(narrow, (0, 0, 0, -grid.shape[2] % side, 0, -grid.shape[1] % side))
            tokens.append(
                layer(rearrange(narrow, "b (h i) (w j) d -> b (h w) (i j d)", i=side, j=side)) / side
            )
        return torch.cat(tokens, 1)

    def forward(self, grids: list[Tensor]) -> Tensor:
        if self._sides:
            tokens = self._as_patches(grids)
        else:
            features = _token_sequence(grids)
            tokens = self._of_untracked(
                self.projection(features - self.token_mean if self._centred else features), 1
            )
        if self.cameras is None:
            return tokens
        cameras = [self.cameras[index].expand(self._shown[index], -1) for index in self.untracked]
        return tokens + self.shown_positions() + torch.cat(cameras)


class LatentEncoder(nn.Module):
    """The CVAE's encoder finds what the demonstrated actions say beyond the joints. It sees no image."""

    def __init__(self, config: ActModelConfig, chunk: int, vector_size: int, actions: int) -> None:
        super().__init__()
        self.summary_token = nn.Parameter(torch.randn(config.width))
        self.vector_token = nn.Linear(vector_size, config.width) if vector_size else None
        self.action_tokens = nn.Linear(actions, config.width)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.cvae_layers))
        self.head = nn.Linear(config.width, 2 * config.latent)
        length = chunk + (2 if vector_size else 1)  # after the summary token and the joints'
        self.positions = nn.Buffer(sine_positions(torch.arange(length), config.width))

    def forward(self, vector: Tensor, actions: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
        """Return the latent's mean and log-variance."""
        leading = [self.summary_token.expand(len(actions), 1, -1)]
        if self.vector_token is not None:
            leading.append(self.vector_token(vector)[:, None])
        tokens = torch.cat([*leading, self.action_tokens(actions)], 1)
        visible = torch.cat([valid.new_ones(len(valid), len(leading)), valid], 1)
        for layer in self.layers:
            tokens = layer(tokens, self.positions, visible)
        return self.head(tokens[:, 0]).float().chunk(2, 1)


def interpolate_steps(actions: Tensor, period: int, chunk: int) -> Tensor:
    """Expand ... x tokens x actions, at the steps 0, `period` and so on, to ... x chunk x actions."""
    if period > 1:
        shares = torch.arange(period, device=actions.device)[:, None] / period
        starts, ends = actions[..., :-1, None, :], actions[..., 1:, None, :]
        actions = torch.cat([(starts + shares * (ends - starts)).flatten(-3, -2), actions[..., -1:, :]], -2)
    return actions[..., :chunk, :]


def _patch_side(grid: tuple[int, int], most: int) -> int:
    sides = range(1, max(grid) + 1)
    return next(side for side in sides if math.ceil(grid[0] / side) * math.ceil(grid[1] / side) <= most)


def _partners(values: Tensor) -> Tensor:
    """Swap each pair of neighbours in a batch. An odd one out stays."""
    return values[(torch.arange(len(values), device=values.device) ^ 1).clamp(max=len(values) - 1)]


def _blended(values: Tensor, batch: Batch) -> Tensor:
    """Apply mixup (Zhang et al. 2018), if the batch has a `blend`: each sample's share of its partner."""
    if "blend" not in batch:
        return values
    return values + batch["blend"].view(-1, *[1] * (values.ndim - 1)) * (_partners(values) - values)


def _token_sequence(grids: list[Tensor]) -> Tensor:
    return torch.cat([rearrange(grid, "b rows columns d -> b (rows columns) d") for grid in grids], 1)


class Attention(nn.Module):
    """This attends, adds the result to its input, and normalises. Tensors are batch x tokens x width."""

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
    """Return coordinates x width: sines and cosines, interleaved, with periods that grow 10,000-fold."""
    angles = coordinates[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def grid_positions(rows: int, columns: int, width: int) -> Tensor:
    """Return (rows x columns) x width: half for the row and half for the column, each scaled up to 2 pi."""
    down, across = (
        sine_positions(torch.arange(1, side + 1) / (side + 1e-6) * math.tau, width // 2)
        for side in (rows, columns)
    )
    return torch.cat([down.repeat_interleave(columns, 0), across.repeat(rows, 1)], 1)
