"""This is ACT's network, on any encoder's tokens.

Its layers are DETR's: post-norm, with positions added to queries and keys but never to values.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from robotstack.core.features import TASK
from robotstack.core.messages import notify
from robotstack.core.sentences import bare
from robotstack.encoders.base import Encoder
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.mlp import ChunkMlp
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import timed_chunk

_GROUPS = 64


class Act(ImitationPolicy):
    method = "act"
    config_type = ActModelConfig
    feature = "tokens"
    deterministic = True
    config: ActModelConfig

    def __init__(self, config: ActModelConfig, info: PolicyInfo, encoder: Encoder | None) -> None:
        chunk = config.chunk or timed_chunk(info.rate_hz, info.signature.actions.kind == "absolute")
        period = config.steps_per_token or max(1, chunk // 10)
        super().__init__(replace(config, chunk=chunk, steps_per_token=period), info, encoder)
        self.chunk, self._period = chunk, period
        steps = math.ceil((chunk - 1) / period) + 1
        outputs = steps * len(info.action_names)
        self.mlp = ChunkMlp(config, info, encoder, self.vector_size, outputs) if config.mlp else None
        if not config.mlp:
            self._add_transformer(config, info, encoder, steps)

    def _add_transformer(
        self, config: ActModelConfig, info: PolicyInfo, encoder: Encoder | None, predicted_steps: int
    ) -> None:
        width, actions = config.width, len(info.action_names)
        self.cvae = (
            LatentEncoder(config, self.chunk, self.vector_size, actions) if config.cvae_layers else None
        )
        self.images = ImageTokens(config, info, encoder) if encoder else None
        self.latent_token = nn.Linear(config.latent, width) if self.cvae else None
        self.vector_token = nn.Linear(self.vector_size, width) if self.vector_size else None
        leading = len([token for token in (self.latent_token, self.vector_token) if token is not None])
        self.leading_positions = nn.Parameter(torch.randn(leading, width), requires_grad=leading > 0)
        self.encoder_layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.step_tokens = nn.Parameter(torch.zeros(predicted_steps, width))
        self.step_positions = nn.Parameter(torch.randn(predicted_steps, width))
        self.decoder_layers = nn.ModuleList(
            DecoderLayer(config, first=depth == 0) for depth in range(config.decoder_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, actions)

    def forward(self, batch: Batch, latent: Tensor | None = None) -> Tensor:
        """With no latent, it takes the prior's mean."""
        if self.mlp is not None:
            seen, vector = batch if "places.0" in batch else self.condensed(batch), self.vector(batch)
            with torch.autocast(vector.device.type, enabled=False):  # bf16 would round a place to centimetres
                actions = self.mlp.layers(_blended(self.mlp.inputs(vector, seen), batch))
            return interpolate_steps(
                actions.unflatten(1, (-1, len(self.action_std))), self._period, self.chunk
            )
        memory, positions = self._tokens(batch, latent)
        for layer in self.encoder_layers:
            memory = layer(memory, positions)
        placed_memory = memory + positions
        steps = self.step_tokens.expand(len(memory), -1, -1)
        for layer in self.decoder_layers:
            steps = layer(steps, self.step_positions, memory, placed_memory)
        with torch.autocast(steps.device.type, enabled=False):  # bf16 would round a joint to milliradians
            actions = self.head(self.norm(steps.float()))
            return interpolate_steps(actions, self._period, self.chunk)

    def losses(self, batch: Batch) -> Batch:
        targets, valid = _blended(self.targets(batch), batch), ~batch["padded"]
        valid = valid & _partners(valid) if "blend" in batch else valid
        latent, kl = None, targets.new_zeros(())
        if self.mlp is None and self.cvae is not None:
            mean, log_variance = self.cvae(self.vector(batch), targets, valid)
            latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        # Padded steps count as zero and stay in the denominator, as in the original.
        l1 = torch.where(valid[..., None], (self(batch, latent) - targets).abs(), 0).mean()
        return {"loss": l1 + self.config.kl_weight * kl, "l1": l1, "kl": kl}

    def condensed(self, batch: Batch) -> Batch:
        if self.mlp is None:
            return {}
        grids = self.see(batch)
        with torch.autocast(self.action_std.device.type, enabled=False):
            return self.mlp.condensed(grids)

    def output_layer(self) -> nn.Linear | None:
        return self.head if self.mlp is None else None

    def fit_features(self, batches: Iterable[Batch]) -> None:
        if self.mlp is not None:
            self.mlp.fit_means(map(self.see, batches))
        elif self.images is not None and self.config.centre_tokens:
            self.images.fit_mean(map(self.see, batches))

    def fit_episodes(self, frames: Iterable[Batch], motion: np.ndarray) -> None:
        if mlp := self._tracking_mlp():
            tasks: list[int] = []

            def seen(batch: Batch) -> list[Tensor]:
                tasks.extend(batch[TASK][:1].tolist() if self.info.tasks else ())
                return self.see(batch)

            tokens = mlp.centred(map(seen, frames))
            self._announce(
                mlp.fit_keypoints(tokens, torch.from_numpy(motion), _sharing_words(self.info, tasks))
            )

    def fit_sightings(
        self,
        frames: Iterable[Batch],
        places: list[np.ndarray],
        real: Iterable[Batch],
        starts: list[np.ndarray],
    ) -> None:
        if mlp := self._tracking_mlp():
            labels, firsts = (list(map(torch.from_numpy, each)) for each in (places, starts))
            self._announce(mlp.fit_sightings(map(self.see, frames), labels, map(self.see, real), firsts))

    def _tracking_mlp(self) -> ChunkMlp | None:
        """The features of an encoder that is trained would drift away from the keypoints' detectors."""
        frozen = self.encoder and not any(each.requires_grad for each in self.encoder.parameters())
        return self.mlp if frozen and self.config.keypoints else None

    def _announce(self, counts: list[int]) -> None:
        found = zip(counts, self.info.cameras, strict=True)
        notify(f"Objects found to track: {', '.join(f'{count} in {name}' for count, name in found)}.")

    def _tokens(self, batch: Batch, latent: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the latent's token, the joints' and the images', and the position of each."""
        vector = self.vector(batch)
        tokens = []
        positions: list[Tensor] = [self.leading_positions]
        if self.latent_token is not None:
            latent = vector.new_zeros(len(vector), self.config.latent) if latent is None else latent
            tokens.append(self.latent_token(latent)[:, None])
        if self.vector_token is not None:
            tokens.append(self.vector_token(vector)[:, None])
        if self.images is not None:
            tokens.append(self.images(self.see(batch)))
            positions.append(self.images.positions)
        return torch.cat(tokens, 1), torch.cat(positions)


class ImageTokens(nn.Module):
    """This gives every camera's grid of features as one sequence, at the transformer's width."""

    def __init__(self, config: ActModelConfig, info: PolicyInfo, encoder: Encoder) -> None:
        super().__init__()
        grids = [encoder.grid(size) for size in info.cameras.values()]
        self._counts = [rows * columns for rows, columns in grids]
        self._centred = config.centre_tokens
        self.projection = nn.Linear(encoder.token_dim, config.width)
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

    def forward(self, grids: list[Tensor]) -> Tensor:
        features = _token_sequence(grids)
        features = features - self.token_mean if self._centred else features
        tokens = self.projection(features)
        if self.cameras is None:
            return tokens
        cameras = [self.cameras[index].expand(count, -1) for index, count in enumerate(self._counts)]
        return tokens + self.positions + torch.cat(cameras)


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


def _sharing_words(info: PolicyInfo, tasks: list[int]) -> list[Tensor]:
    """From each episode's task, return the episodes of each word and of each task, the largest sets first."""
    members: dict[object, list[int]] = {}
    for episode, task in enumerate(tasks):
        for key in (task, *dict.fromkeys(bare(" ".join(info.tasks[task].wordings)).split())):
            members.setdefault(key, []).append(episode)
    groups = sorted(dict.fromkeys(map(tuple, members.values())), key=len, reverse=True)
    return [torch.tensor(group) for group in groups[:_GROUPS]]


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
