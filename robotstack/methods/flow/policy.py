"""In flow matching, a chunk A with noise e is x = (1 - t) e + t A at time t, and moves at A - e."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from robotstack.core.chunks import committed_actions
from robotstack.core.robot import Observation
from robotstack.encoders.base import Encoder
from robotstack.methods.act import policy as act
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.flow.config import FlowModelConfig
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import timed_chunk

_TIME_FREQUENCIES = 8
_COMMITTED_SHARE = 0.5  # of the training draws; the others learn to start a chunk from the observation alone
_SEAM_DECAY = 0.9  # for each step, of the gap between the committed actions and the network's idea of them


class Flow(ImitationPolicy):
    """The network estimates A, and the velocity follows as (A - x) / (1 - t).

    A small network learns that far sooner than the velocity itself, which would have it reproduce the noise.
    """

    method = "flow"
    config_type = FlowModelConfig
    feature = "tokens"
    config: FlowModelConfig

    def __init__(self, config: FlowModelConfig, info: PolicyInfo, encoder: Encoder | None) -> None:
        chunk = config.chunk or timed_chunk(info.rate_hz, info.signature.actions.kind == "absolute")
        config = replace(config, chunk=chunk, steps_per_token=config.steps_per_token or max(1, chunk // 20))
        super().__init__(config, info, encoder)
        self.chunk = chunk
        self.max_committed = min(config.max_committed, chunk // 2)
        """The most committed actions that a prediction continues."""
        self.network = Denoiser(config, info, encoder, self.vector_size)
        self.average = copy.deepcopy(self.network).requires_grad_(False)
        """The moving average of the network's weights, which makes every prediction."""
        self.updates: Tensor = nn.Buffer(torch.zeros(()))

    def forward(self, batch: Batch) -> Tensor:
        """Besides the observation, the batch may hold any of `optional_inputs`."""
        vector = self.vector(batch)
        seen = self.average.observe(vector, self.see(batch))
        shape = vector.shape[0], self.chunk, len(self.info.action_names)
        noise = batch["noise"].expand(shape) if "noise" in batch else torch.randn(shape, device=vector.device)
        committed, steps = torch.zeros_like(noise), noise.new_zeros(1)
        if "committed" in batch:
            committed = (batch["committed"] - self.action_mean) / self.action_std
            steps = batch["committed_steps"]
        # Each row's distance from the last committed one: batch x 1 x chunk x 1.
        beyond = torch.arange(1, self.chunk + 1, device=noise.device)[:, None] - steps.reshape(-1, 1, 1, 1)
        beyond, committed, noisy = beyond.expand(shape[0], -1, -1, -1), committed[:, None], noise[:, None]
        pinned, count = beyond <= 0, self.config.euler_steps
        for index in range(count):
            time = noise.new_full((1, 1, 1, 1), index / count)
            clean = self.average(seen, torch.where(pinned, committed, noisy), time, pinned)
            noisy = noisy + (clean - noisy) / (count - index)
        # The network is a little off even on the rows that it was given, which would show as a step.
        gap = torch.where(beyond == 0, committed - clean, 0).sum(2, keepdim=True)
        return torch.where(pinned, committed, noisy + gap * _SEAM_DECAY ** beyond.clamp(min=0))[:, 0]

    def losses(self, batch: Batch) -> Batch:
        if self.training:
            self._update_average()
        clean = self.targets(batch)[:, None].expand(-1, self.config.noise_draws, -1, -1)
        draws = torch.rand(3, *clean.shape[:2], 1, 1, device=clean.device)
        time = 1 - draws[0] ** (1 / 1.5)  # Beta(1, 1.5), which favours noisy times as pi0 does
        steps = torch.where(draws[1] < _COMMITTED_SHARE, (draws[2] * self.max_committed).ceil(), 0)
        pinned = torch.arange(self.chunk, device=clean.device)[:, None] < steps
        noisy = torch.where(pinned, clean, torch.lerp(torch.randn_like(clean), clean, time))
        seen = self.network.observe(self.vector(batch), self.see(batch))
        errors = self.network(seen, noisy, time, pinned) - clean
        # This is the velocity's squared error, weighted by (1 - t)^2.
        return {"loss": torch.where(batch["padded"][:, None, :, None], 0, errors.square()).mean()}

    def restart_training(self) -> None:
        """It is the average that was validated and deployed, so training goes on from there."""
        self.network.load_state_dict(self.average.state_dict())

    def optional_inputs(self) -> Batch:
        """Return, for one observation, a draw of the noise and no committed action."""
        noise = torch.randn(1, self.chunk, len(self.info.action_names))
        return {"noise": noise, "committed": torch.zeros_like(noise), "committed_steps": torch.zeros(1)}

    def collate(self, observations: Sequence[Observation], live: bool = True) -> Batch:
        # The shapes never change, so that one CUDA graph serves every prediction.
        committed = torch.zeros(len(observations), self.chunk, len(self.info.action_names))
        steps = torch.zeros(len(observations))
        for index, observation in enumerate(observations):
            actions = committed_actions(observation, len(self.info.action_names))[: self.max_committed]
            committed[index, : len(actions)], steps[index] = torch.tensor(actions), len(actions)
        return super().collate(observations, live) | {"committed": committed, "committed_steps": steps}

    def robot_actions(self, batch: Batch) -> Tensor:
        if "committed" in batch:  # the network continues them as it learned to, through the transforms
            committed = self.transform_list.inputs(batch | {"actions": batch["committed"]})["actions"]
            batch = batch | {"committed": committed}
        return super().robot_actions(batch)

    def fit_features(self, batches: Iterable[Batch]) -> None:
        if self.network.images is not None and self.average.images is not None:
            self.network.images.fit_mean(map(self.see, batches))
            self.average.images.token_mean.copy_(self.network.images.token_mean)

    @torch.no_grad()
    def _update_average(self) -> None:
        """Use Diffusion Policy's warm-up. The count is a tensor, so CUDA graphs and checkpoints keep it."""
        share = ((1 + self.updates) ** -0.75).clamp(min=1 - self.config.ema_decay)
        for average, weight in zip(self.average.parameters(), self.network.parameters(), strict=True):
            average.lerp_(weight, share)
        self.updates += 1


class Denoiser(nn.Module):
    """This transformer estimates a clean chunk from a noisy one and an observation."""

    def __init__(
        self, config: FlowModelConfig, info: PolicyInfo, encoder: Encoder | None, vector: int
    ) -> None:
        super().__init__()
        width, actions, layers = config.width, len(info.action_names), config.layers
        assert config.chunk
        self._steps_per_token = config.steps_per_token
        self.images = act.ImageTokens(layers, info, encoder) if encoder else None
        self.vector_token = nn.Linear(vector, width) if vector else None
        self.vector_position = nn.Parameter(torch.randn(1, width)) if vector else None
        self.encoder_layers = nn.ModuleList(act.EncoderLayer(layers) for _ in range(config.encoder_layers))
        tokens = math.ceil(config.chunk / config.steps_per_token) + 1
        self.step_positions = nn.Parameter(act.sine_positions(torch.arange(tokens), width))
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
            return act.interpolate_steps(self.head(tokens.float()), span, chunk)


class DecoderLayer(nn.Module):
    """Each draw attends to itself. All draws then read the observation at once, which shares its keys."""

    def __init__(self, config: ActModelConfig) -> None:
        super().__init__()
        self.attention = act.Attention(config)
        self.cross_attention = act.Attention(config)
        self.feed_forward = act.FeedForward(config)

    def forward(self, tokens: Tensor, positions: Tensor, memory: Tensor, placed_memory: Tensor) -> Tensor:
        _, draws, count, width = tokens.shape
        apart = tokens.flatten(0, 1)
        placed = apart + positions
        together = self.attention(apart, placed, placed, apart).reshape(-1, draws * count, width)
        queries = together + positions.repeat(draws, 1)
        together = self.feed_forward(self.cross_attention(together, queries, placed_memory, memory))
        return together.unflatten(1, (draws, count))
