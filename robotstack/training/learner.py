"""A learner makes one update of an imitation policy: augmentation, loss, gradients and AdamW."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robotstack.core.features import IMAGES
from robotstack.core.messages import RobotstackError
from robotstack.encoders.cpu_kernels import update_threads
from robotstack.policies.acceleration import Batch, LossMeter
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.errors import broken_method
from robotstack.training.augmentation import Augmenter
from robotstack.training.config import MAX_STEPS, ImitationConfig
from robotstack.training.distributed import ProcessGroup
from robotstack.training.joint_noise import JointNoise

_WARM_UP = 0.1  # of the steps
_FINAL_SHARE = 1e-3  # of the peak rate
_MOMENTS = ("exp_avg", "exp_avg_sq")
_PREFIX = "unaveraged."


def cosine_schedule(step: int, steps: int) -> float:
    """Return the factor on the learning rates in the update that follows `step` others."""
    rising = math.ceil(steps * _WARM_UP)
    if step < rising:
        return (step + 1) / rising
    return max(_FINAL_SHARE, (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2)


def mixup_strength(config: ImitationConfig, policy: ImitationPolicy) -> float:
    """Pairs are matched by the path of their joint targets, so other actions get none."""
    blends = policy.info.signature.actions.kind == "absolute" and "mixup" not in config.unused_settings()
    return getattr(config, "mixup", 0.0) if blends else 0.0


class Learner:
    def __init__(
        self,
        policy: ImitationPolicy,
        config: ImitationConfig,
        group: ProcessGroup,
        compiled: bool = False,
        others: Sequence[ImitationPolicy] = (),
        *,
        augmenter: Augmenter | None = None,
    ) -> None:
        """`others` share the optimiser, for a subclass that gives them gradients.

        To replace backgrounds it needs an `augmenter` that has seen the data.
        """
        self._policy, self._config, self._group = policy, config, group
        self._augmenter = augmenter or Augmenter(config, (), policy)
        self._mixup = mixup_strength(config, policy)
        self._joint_noise = JointNoise(config.joint_noise, policy)
        accelerator = group.accelerator
        accelerator.tune_for_training()
        self._heads = [
            {name: value for name, value in each.named_parameters() if value.requires_grad}
            for each in (policy, *others)
        ]
        named = [pair for head in self._heads for pair in head.items()]
        own = [value for name, value in named if not name.startswith("encoder.")]
        encoder = [value for name, value in named if name.startswith("encoder.")]
        groups = [(own, config.lr), (encoder, config.encoder_lr)] if encoder else [(own, config.lr)]
        self._rates = [rate for _, rate in groups]
        self._optimiser = accelerator.adam(groups, config.weight_decay)
        objective: nn.Module = _Objective(policy)
        if group.size > 1:
            # No update changes a buffer, so none is sent with one. Newer torch has renamed that switch.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            switch: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            objective = DistributedDataParallel(objective, **switch)
        self._losses: Callable[[Batch], Batch] = accelerator.compiled(objective) if compiled else objective
        # DistributedDataParallel talks to the other processes from Python, which a graph cannot replay.
        self._step = accelerator.graphed(self._learn, capture=group.size == 1)
        self._meter = LossMeter()

    def update(self, batches: Sequence[Batch], step: int) -> None:
        """Learn from a batch for each policy. The step alone sets the noise, so a resumed run agrees."""
        if not self._policy.training:
            self._policy.train()
        # Each process has its own noise, dropout and augmentation. Ranks lie more steps apart than a run has.
        self._group.accelerator.seed(self._config.seed * 1_000_003 + self._group.rank * MAX_STEPS + step)
        if self._config.schedule == "cosine":
            for parameters, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
                parameters["lr"].fill_(rate * cosine_schedule(step, self._config.steps))
        batch = self._joined(batches)
        heavy = self._group.accelerator.on_gpu or any(name.startswith(IMAGES) for name in batch)
        with nullcontext() if heavy else update_threads(self._heads[0].values(), batch.values()):
            self._step(batch)
        self._meter.count()
        self._group.accelerator.keep_pace()

    def take_losses(self) -> list[dict[str, float]]:
        """Return, for each policy, each loss's mean over all processes since the last call."""
        return [self._meter.take(self._group.mean)]

    def states(self) -> list[dict[str, Tensor]]:
        """Return the optimiser's state for each policy."""
        return [optimiser_tensors(self._optimiser, head) for head in self._heads]

    def load_states(self, states: Sequence[dict[str, Tensor]]) -> None:
        for head, state in zip(self._heads, states, strict=True):
            load_optimiser(self._optimiser, head, state)

    def _joined(self, batches: Sequence[Batch]) -> Batch:
        return batches[0]

    def _learn(self, batch: Batch) -> Batch:
        self._optimiser.zero_grad()
        batch = self._policy.transform_list.inputs(self._joint_noise(self._augmenter(batch)))
        if self._mixup:
            batch = batch | {"blend": self._mixup * (2 * torch.rand_like(batch["actions"][:, 0, 0]) - 1)}
        with self._policy.training_kernels():
            with self._group.accelerator.autocast():
                losses = self._losses(batch)
            losses["loss"].backward()
        if self._config.clip_norm:
            nn.utils.clip_grad_norm_(self._heads[0].values(), self._config.clip_norm, foreach=True)
        self._optimiser.step()
        self._meter.add(losses)
        return {}


class StackedLearner(Learner):
    """This updates several policies of one shape in one pass. Each learns as if alone, up to rounding.

    Their tensors become views of stacks, so each can be rolled out and saved at any time. The optimiser
    works on those views, since its rounding would otherwise depend on a policy's place in the stack.
    """

    def __init__(
        self, policies: Sequence[ImitationPolicy], config: ImitationConfig, group: ProcessGroup
    ) -> None:
        owned = [policy.state_dict(keep_vars=True) for policy in policies]
        self._stacks: dict[str, Tensor] = {}
        for name in (name for name in owned[0] if not name.startswith("encoder.")):
            stack = torch.stack([own[name].detach() for own in owned])
            for own, view in zip(owned, stack, strict=True):
                own[name].data = view
            self._stacks[name] = stack.requires_grad_(owned[0][name].requires_grad)
        super().__init__(policies[0], config, group, others=policies[1:])
        self._transforms = [policy.transform_list for policy in policies]
        objective = _Objective(policies[0])
        self._each = torch.vmap(
            lambda tensors, batch: torch.func.functional_call(objective, tensors, (batch,))
        )

    def take_losses(self) -> list[dict[str, float]]:
        return [{"loss": loss} for loss in self._meter.take().values()]

    def _joined(self, batches: Sequence[Batch]) -> Batch:
        batches = [own.inputs(batch) for own, batch in zip(self._transforms, batches, strict=True)]
        return {name: torch.stack([batch[name] for batch in batches]) for name in batches[0]}

    def _learn(self, batch: Batch) -> Batch:
        losses = self._each({f"policy.{name}": stack for name, stack in self._stacks.items()}, batch)["loss"]
        names = list(self._heads[0])
        gradients = torch.autograd.grad(losses.sum(), [self._stacks[name] for name in names])
        for name, stacked in zip(names, gradients, strict=True):
            for head, gradient in zip(self._heads, stacked.contiguous(), strict=True):
                head[name].grad = gradient
        self._optimiser.step()
        self._meter.add({str(index): loss for index, loss in enumerate(losses.detach())})
        return {}


class _Objective(nn.Module):
    """DistributedDataParallel follows only `forward`."""

    def __init__(self, policy: ImitationPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, batch: Batch) -> Batch:
        losses = self.policy.losses(batch)
        valid = isinstance(losses, dict) and "loss" in losses
        if not (valid and all(isinstance(each, Tensor) and each.ndim == 0 for each in losses.values())):
            raise broken_method(
                self.policy.method, 'losses must return a dict of scalar tensors, with "loss"'
            )
        return losses


def optimiser_tensors(
    optimiser: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter]
) -> dict[str, Tensor]:
    """Return Adam's state as named tensors, which safetensors can store."""
    return {
        f"{name}.{key}": value
        for name, parameter in parameters.items()
        for key, value in optimiser.state.get(parameter, {}).items()
    }


def load_optimiser(
    optimiser: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter], tensors: Mapping[str, Tensor]
) -> None:
    for name, parameter in parameters.items():
        try:
            # The fused kernel walks memory in order, so a moment needs its parameter's strides.
            state = {key: torch.empty_like(parameter).copy_(tensors[f"{name}.{key}"]) for key in _MOMENTS}
            state["step"] = tensors[f"{name}.step"].to(parameter.device, copy=True)
            optimiser.state[parameter] = state
        except (KeyError, RuntimeError) as error:
            raise RobotstackError(
                f"The last checkpoint lacks the optimiser's state for {name}. Restore it, or start a new run."
            ) from error


class WeightAverage:
    """This moving average of the weights is what gets validated and saved. With no `decay` it is idle."""

    def __init__(self, policy: nn.Module, decay: float | None) -> None:
        self._decay, named = decay or 0.0, policy.named_parameters() if decay else ()
        self._weights = {name: each for name, each in named if each.requires_grad}
        self._averages = [weight.detach().clone() for weight in self._weights.values()]

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Call after the update `step`, from 1. Diffusion Policy's warm-up forgets the initial weights."""
        if self._weights:
            share = max(1 - self._decay, step**-0.75)
            torch._foreach_lerp_(self._averages, list(self._weights.values()), share)

    @contextmanager
    def applied(self) -> Iterator[dict[str, Tensor]]:
        """Meanwhile the policy has the averages. Yields its own weights, which `resume` takes back."""
        own = {_PREFIX + name: weight.detach().clone() for name, weight in self._weights.items()}
        for weight, average in zip(self._weights.values(), self._averages, strict=True):
            weight.detach().copy_(average)
        try:
            yield own
        finally:
            self.resume(own)

    def resume(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            if _PREFIX + name not in tensors:
                raise RobotstackError(
                    f"The last checkpoint lacks the unaveraged {name}. Restore it, or start a new run."
                )
            weight.detach().copy_(tensors[_PREFIX + name])
