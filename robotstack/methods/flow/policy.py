"""In flow matching, a chunk A with noise e is x = (1 - t) e + t A at time t, and moves at A - e."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from robotstack.core.chunks import committed_actions
from robotstack.core.robot import Observation
from robotstack.encoders.base import Encoder
from robotstack.methods.flow.config import FlowModelConfig
from robotstack.methods.flow.network import Denoiser
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo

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
    updates: Tensor

    def __init__(self, config: FlowModelConfig, info: PolicyInfo, encoder: Encoder | None) -> None:
        super().__init__(config, info, encoder)
        self.chunk = config.chunk
        self.max_committed = min(config.max_committed, config.chunk // 2)
        """The most committed actions that a prediction continues."""
        self.network = Denoiser(config, info, encoder, self.vector_size)
        self.average = copy.deepcopy(self.network).requires_grad_(False)
        """The moving average of the network's weights, which makes every prediction."""
        self.register_buffer("updates", torch.zeros(()))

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

    @torch.no_grad()
    def fit_features(self, batches: Iterable[Batch]) -> None:
        if self.network.images is None or self.average.images is None:
            return
        total, count = torch.zeros_like(self.network.images.token_mean), 0
        for batch in batches:
            total += torch.cat([grid.flatten(1, 2).sum(0) for grid in self.see(batch)])
            count += len(batch["qpos"])
        for images in (self.network.images, self.average.images):
            images.token_mean.copy_(total / count)

    @torch.no_grad()
    def _update_average(self) -> None:
        """Use Diffusion Policy's warm-up. The count is a tensor, so CUDA graphs and checkpoints keep it."""
        share = ((1 + self.updates) ** -0.75).clamp(min=1 - self.config.ema_decay)
        for average, weight in zip(self.average.parameters(), self.network.parameters(), strict=True):
            average.lerp_(weight, share)
        self.updates += 1
