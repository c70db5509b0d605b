"""One update of an imitation policy: augmentation, loss, gradients and AdamW."""

import math
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robotstack.policies.acceleration import Batch, LossMeter
from robotstack.policies.augmentation import colour_jitter, random_shift
from robotstack.policies.base import ImitationPolicy
from robotstack.training.config import ImitationConfig
from robotstack.training.optimiser_state import load_optimiser, optimiser_tensors
from robotstack.training.team import Team

_WARM_UP = 0.1  # of the steps
_FINAL_SHARE = 1e-3  # of the peak rate


def rate_factor(config: ImitationConfig, step: int) -> float:
    """What the learning rates are multiplied by in the update that follows `step` others."""
    if config.schedule == "constant":
        return 1.0
    rising = math.ceil(config.steps * _WARM_UP)
    if step < rising:
        return (step + 1) / rising
    return max(_FINAL_SHARE, (1 + math.cos(math.pi * (step - rising) / (config.steps - rising))) / 2)


class Learner:
    def __init__(
        self, policy: ImitationPolicy, config: ImitationConfig, team: Team, compiled: bool = False
    ) -> None:
        self._policy, self._config, self._team = policy, config, team
        accelerator = team.accelerator
        accelerator.tune_for_training()
        self._parameters = {name: value for name, value in policy.named_parameters() if value.requires_grad}
        own = [value for name, value in self._parameters.items() if not name.startswith("encoder.")]
        encoder = [value for name, value in self._parameters.items() if name.startswith("encoder.")]
        groups = [(own, config.lr), (encoder, config.encoder_lr)][: 1 + bool(encoder)]
        self._rates = [rate for _, rate in groups]
        self._optimiser = accelerator.adam(groups, config.weight_decay)
        objective: nn.Module = _Objective(policy)
        if team.size > 1:
            objective = DistributedDataParallel(objective, broadcast_buffers=False)
        self._losses: Callable[[Batch], Batch] = accelerator.compiled(objective) if compiled else objective
        # DistributedDataParallel talks to the other processes from Python, which a graph cannot replay.
        self._step = self._learn if team.size > 1 else accelerator.graphed(self._learn)
        self._meter = LossMeter()

    def update(self, batch: Batch, step: int) -> None:
        """The batch is on the device. The step alone sets the noise, so a resumed run draws the same."""
        if not self._policy.training:
            self._policy.train()
        self._team.accelerator.seed((self._config.seed * 1_000_003 + step) % 2**63)
        if self._config.schedule != "constant":
            for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
                group["lr"].fill_(rate * rate_factor(self._config, step))
        self._step(batch)
        self._meter.count()
        self._team.accelerator.keep_pace()

    def take_losses(self) -> dict[str, float]:
        """The mean of each loss over all processes, since the last call."""
        return self._meter.take(self._team.mean)

    def state(self) -> dict[str, Tensor]:
        return optimiser_tensors(self._optimiser, self._parameters)

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        load_optimiser(self._optimiser, self._parameters, tensors)

    def _learn(self, batch: Batch) -> Batch:
        self._optimiser.zero_grad()
        batch = {
            name: self._augment(value) if name.startswith("frames.") else value
            for name, value in batch.items()
        }
        with self._team.accelerator.autocast():
            losses = self._losses(batch)
        losses["loss"].backward()
        if self._config.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters.values(), self._config.clip_norm, foreach=True)
        self._optimiser.step()
        self._meter.add(losses)
        return {}

    def _augment(self, frames: Tensor) -> Tensor:
        if self._config.shift_pixels:
            frames = random_shift(frames, self._config.shift_pixels)
        return colour_jitter(frames, self._config.colour_jitter) if self._config.colour_jitter else frames


class _Objective(nn.Module):
    """DistributedDataParallel follows only `forward`."""

    def __init__(self, policy: ImitationPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, batch: Batch) -> Batch:
        return self.policy.losses(batch)
