"""This module learns feature adapters, so that a policy acts on a filtered frame as on the recorded one.

The policy itself does not change, and nor does what it makes of a frame that the filter leaves alone.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.features import IMAGES, QPOS
from robotstack.core.messages import progress, warn
from robotstack.data.dataset import Dataset
from robotstack.encoders.cpu_kernels import update_threads
from robotstack.policies.acceleration import Accelerator, Batch, memory_advice
from robotstack.policies.base import ENCODED, ImitationPolicy, Policy
from robotstack.policies.tensors import first_non_finite
from robotstack.policies.transforms import TransformList
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.hardening.randomisation import FrameRandomiser
from robotstack.training.hardening.scene_filter import FeatureAdapter, SceneFilter
from robotstack.training.samples import Samples
from robotstack.vision.images import to_frame, to_image

_PIXELS = 12_000_000  # in the pairs' frames, which keeps the time about the same at any size
_FEWEST, _MOST = 280, 800  # pairs
_VIEWS = 2  # changes of each
_START_SHARE = 0.15  # of them begin an episode, where a policy reads most from the image
_ENCODING_BATCH = 8
# An update costs far more for a grid of tokens than for one vector.
_STEPS = {"pooled": 1500, "tokens": 250}
_BATCH = {"pooled": 64, "tokens": 16}
_RATE = {"pooled": 1e-3, "tokens": 2e-3}
_PAIRS_PER_STEP = 4  # at most, so that a few updates need little encoding
_LARGEST_ERROR = 1.5  # times one that was seen
_UNCHANGED = 0.15  # the chance that the filter leaves one of several cameras' frames alone


@dataclass(frozen=True)
class FeaturePairs:
    vectors: Batch
    """As in a training batch, except that the actions are the policy's own."""
    features: dict[str, Tensor]
    """For each camera, those of the recorded frames."""
    errors: dict[str, Tensor]
    """For each fixed camera, pairs x views x features: what a change adds despite the filter."""


@torch.no_grad()
def encode_pairs(
    policy: Policy,
    scene_filter: SceneFilter,
    dataset: Dataset,
    randomisers: Mapping[str, FrameRandomiser],
    most: int,
    seed: int,
) -> FeaturePairs:
    samples = Samples(dataset, policy.info, policy.chunk, None, policy.accelerator)
    pixels = sum(height * width for height, width in policy.info.cameras.values())
    count = min(most, len(samples), max(_FEWEST, min(_MOST, _PIXELS // pixels)))
    random = np.random.default_rng(seed)
    firsts = samples.draw(random, int(_START_SHARE * count), 1.0)
    chosen = np.concatenate([firsts, random.permutation(len(samples))[: count - len(firsts)]])
    unfiltered = TransformList(each for each in policy.transform_list if each is not scene_filter)
    groups = np.split(chosen, range(_ENCODING_BATCH, count, _ENCODING_BATCH))
    cameras = tuple(policy.info.cameras)
    vectors, features, errors = [], [], []
    with (
        closing(samples.batches(groups, 1)) as batches,
        progress("Filtering and encoding changed frames", count) as advance,
    ):
        for batch in batches:
            shown = batch | {IMAGES + camera: _transformed(unfiltered, camera, batch) for camera in cameras}
            recorded = policy.see(shown)
            views = [
                policy.see(_changed(policy, scene_filter, batch, shown, randomisers)) for _ in range(_VIEWS)
            ]
            features.append(recorded)
            by_camera = zip(recorded, *views, strict=True)
            errors.append([torch.stack(seen, 1) - own[:, None] for own, *seen in by_camera])
            given = policy.transform_list.inputs({name: batch[name] for name in ("qpos", "state", "padded")})
            encoded = {ENCODED + camera: own for camera, own in zip(cameras, recorded, strict=True)}
            actions = policy(given | encoded)
            vectors.append(given | {"actions": actions * policy.action_std + policy.action_mean})
            advance(len(actions))
    numbered = list(enumerate(cameras))
    return FeaturePairs(
        {name: torch.cat([part[name] for part in vectors]) for name in vectors[0]},
        {camera: torch.cat([part[n] for part in features]) for n, camera in numbered},
        {camera: torch.cat([part[n] for part in errors]) for n, camera in numbered if camera in randomisers},
    )


def _transformed(transforms: TransformList, camera: str, batch: Batch) -> Tensor:
    """Return a camera's recorded frames as the network was shown them in training."""
    name, pairs = IMAGES + camera, zip(batch[IMAGES + camera].cpu(), batch[QPOS].cpu(), strict=True)
    shown = [transforms.frames({name: frame, QPOS: qpos}, live=False)[name] for frame, qpos in pairs]
    return torch.stack(shown).to(batch[name].device)


def _changed(
    policy: Policy,
    scene_filter: SceneFilter,
    recorded: Batch,
    shown: Batch,
    randomisers: Mapping[str, FrameRandomiser],
) -> Batch:
    """Return `shown` with changed frames as `predict` would encode them, unless the filter is in doubt."""
    changed, poses = dict(shown), recorded[QPOS].cpu()
    for camera, change in randomisers.items():
        name = IMAGES + camera
        changed[name] = shown[name].clone()
        for number, frame in enumerate(to_frame(change(to_image(recorded[name].cpu())))):
            filtered = policy.transform_list.frames({name: frame, QPOS: poses[number]})[name]
            if camera not in scene_filter.doubts:
                changed[name][number] = filtered
    return changed


def learn_correctors(
    policy: Policy,
    scene_filter: SceneFilter,
    dataset: Dataset,
    randomisers: Mapping[str, FrameRandomiser],
    config: HardenConfig,
) -> dict[str, FeatureAdapter]:
    steps, accelerator = config.correct_steps or _STEPS[policy.feature], Accelerator(config.device)
    with (
        memory_advice("Choose another --device, or leave the features as they are with --correct-steps 0."),
        accelerator.seeded(config.seed),
    ):
        policy.run_on(accelerator)
        pairs = encode_pairs(policy, scene_filter, dataset, randomisers, _PAIRS_PER_STEP * steps, config.seed)
        return fit_correctors(policy, pairs, steps)


def fit_correctors(policy: Policy, pairs: FeaturePairs, steps: int) -> dict[str, FeatureAdapter]:
    """Fit them on the policy's device. There are none, with a warning, if they cannot be learned."""
    correctors = {camera: _untrained(pairs.features[camera]) for camera in pairs.errors}
    together = policy.accelerator.place(nn.ModuleList(correctors.values()))
    parameters, rate = list(together.parameters()), _RATE[policy.feature]
    optimiser = torch.optim.AdamW(parameters, rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps + 20, pct_start=0.1)
    head = [value for name, value in policy.named_parameters() if not name.startswith("encoder.")]
    with (
        update_threads(head, [features[: _BATCH[policy.feature]] for features in pairs.features.values()]),
        progress("Learning to correct the features", steps) as advance,
    ):
        for _ in range(steps):
            loss = _loss(policy, _corrected_batch(pairs, correctors, _BATCH[policy.feature]))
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


def _untrained(features: Tensor) -> FeatureAdapter:
    corrector, mean = FeatureAdapter(tuple(features.shape[1:])), features.mean(0)
    spread = (features - mean).flatten(0, -2).square().mean(0).sqrt()
    corrector.mean.copy_(mean)
    corrector.spread.copy_(spread + 0.05 * features.std() + 1e-6)
    return corrector


def _corrected_batch(pairs: FeaturePairs, correctors: Mapping[str, FeatureAdapter], size: int) -> Batch:
    """Each error is rescaled, and half come from another moment, so that a few hundred go a long way."""
    count, device = len(pairs.vectors["actions"]), pairs.vectors["actions"].device
    chosen = torch.randint(count, (size,))
    batch = {name: values[chosen] for name, values in pairs.vectors.items()}
    batch |= {ENCODED + camera: features[chosen] for camera, features in pairs.features.items()}
    for camera, errors in pairs.errors.items():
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
