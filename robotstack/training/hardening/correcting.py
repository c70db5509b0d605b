"""Learns each fixed camera's corrector, so that the policy acts on a filtered frame as on the recorded one.

The policy itself does not change, and nor does what it makes of a frame that the filter leaves alone.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from robotstack.core.progress import progress, warn
from robotstack.data.dataset import Dataset
from robotstack.encoders.cpu_kernels import update_threads
from robotstack.policies.acceleration import Accelerator, Batch, memory_advice
from robotstack.policies.base import ENCODED, ImitationPolicy, Policy
from robotstack.policies.tensors import first_non_finite
from robotstack.training.hardening.changed_frames import ChangedFrames
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.hardening.corrector import Corrector
from robotstack.training.hardening.moments import Moments, changed_moments
from robotstack.training.hardening.scene_filter import SceneFilter

# An update costs far more for a grid of tokens than for one vector.
_STEPS = {"pooled": 1500, "tokens": 250}
_BATCH = {"pooled": 64, "tokens": 16}
_RATE = {"pooled": 1e-3, "tokens": 2e-3}
_MOMENTS_PER_STEP = 4  # at most, so that a few updates need little encoding
_LARGEST_ERROR = 1.5  # times one that was seen
_UNCHANGED = 0.15  # the chance that the filter leaves one of several cameras' frames alone


def learn_correctors(
    policy: Policy,
    scene_filter: SceneFilter,
    dataset: Dataset,
    changers: Mapping[str, ChangedFrames],
    config: HardenConfig,
) -> dict[str, Corrector]:
    steps, accelerator = config.correct_steps or _STEPS[policy.feature], Accelerator(config.device)
    with (
        memory_advice("Choose another --device, or leave the features as they are with --correct-steps 0."),
        accelerator.seeded(config.seed),
    ):
        policy.run_on(accelerator)
        moments = changed_moments(
            policy, scene_filter, dataset, changers, _MOMENTS_PER_STEP * steps, config.seed
        )
        return fit_correctors(policy, moments, steps)


def fit_correctors(policy: Policy, moments: Moments, steps: int) -> dict[str, Corrector]:
    """On the policy's device. There are none, with a warning, if they cannot be learned."""
    correctors = {camera: _untrained(moments.features[camera]) for camera in moments.errors}
    together = policy.accelerator.place(nn.ModuleList(correctors.values()))
    parameters, rate = list(together.parameters()), _RATE[policy.feature]
    optimiser = torch.optim.AdamW(parameters, rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps + 20, pct_start=0.1)
    head = [value for name, value in policy.named_parameters() if not name.startswith("encoder.")]
    with (
        update_threads(head, [features[: _BATCH[policy.feature]] for features in moments.features.values()]),
        progress("Learning to correct the features", steps) as advance,
    ):
        for _ in range(steps):
            loss = _loss(policy, _corrected_batch(moments, correctors, _BATCH[policy.feature]))
            optimiser.zero_grad()
            if loss.requires_grad:
                loss.backward(inputs=parameters)
            if any(parameter.grad is None for parameter in parameters):
                warn(f"Features are not corrected, since {policy.method} passes no gradient back to them.")
                return {}
            optimiser.step()
            schedule.step()
            advance()
    if first_non_finite(together.state_dict()):
        warn("Features are not corrected, since a weight became NaN or infinite. Try another --seed.")
        return {}
    return correctors


def _untrained(features: Tensor) -> Corrector:
    corrector, mean = Corrector(tuple(features.shape[1:])), features.mean(0)
    spread = (features - mean).flatten(0, -2).square().mean(0).sqrt()
    corrector.mean.copy_(mean)
    corrector.spread.copy_(spread + 0.05 * features.std() + 1e-6)
    return corrector


def _corrected_batch(moments: Moments, correctors: Mapping[str, Corrector], size: int) -> Batch:
    """Each error is rescaled, and half come from another moment, so that a few hundred go a long way."""
    count, device = len(moments.vectors["actions"]), moments.vectors["actions"].device
    chosen = torch.randint(count, (size,))
    batch = {name: values[chosen] for name, values in moments.vectors.items()}
    batch |= {ENCODED + camera: features[chosen] for camera, features in moments.features.items()}
    for camera, errors in moments.errors.items():
        features = batch[ENCODED + camera]
        sources = torch.where(torch.rand(size) < 0.5, chosen, torch.randint(count, (size,)))
        changed = (torch.rand(size) >= _UNCHANGED * (len(correctors) > 1)).float()
        scales = (_LARGEST_ERROR * torch.rand(size) * changed).reshape(-1, *[1] * (features.ndim - 1))
        error = errors[sources, torch.randint(errors.shape[1], (size,))] * scales.to(device)
        batch[ENCODED + camera] = correctors[camera](features + error, changed.to(device))
    return batch


def _loss(policy: Policy, batch: Batch) -> Tensor:
    if isinstance(policy, ImitationPolicy) and not policy.deterministic:
        return policy.losses(batch)["loss"]  # two samples would differ even on one frame
    return torch.where(batch["padded"][..., None], 0, (policy(batch) - policy.targets(batch)).abs()).mean()
