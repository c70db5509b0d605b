"""This module learns feature adapters, so that a policy acts on a filtered frame as on the recorded one.

The policy itself does not change, and nor does what it makes of a frame that the filter leaves alone.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.features import IMAGES, QPOS, STATE
from robotstack.core.messages import progress, warn
from robotstack.data.episode import Episode
from robotstack.encoders.cpu_kernels import cpu_threads, update_threads
from robotstack.policies.acceleration import Batch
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
    """As the network takes them in training, without the actions."""
    features: dict[str, Tensor]
    """For each camera, those of the recorded frames."""
    errors: dict[str, Tensor]
    """For each fixed camera, pairs x views x features: what a change adds despite the filter."""


@torch.no_grad()
def encode_pairs(
    policy: Policy,
    filtering: TransformList,
    scene_filter: SceneFilter,
    dataset: Sequence[Episode],
    randomisers: Mapping[str, FrameRandomiser],
    config: HardenConfig,
) -> FeaturePairs:
    """`filtering` is the policy's list of transforms with the scene filter added."""
    samples = Samples(dataset, policy.info, policy.chunk, None, policy.accelerator)
    pixels = sum(height * width for height, width in policy.info.cameras.values())
    count = min(
        _PAIRS_PER_STEP * corrector_steps(policy, config),
        len(samples),
        max(_FEWEST, min(_MOST, _PIXELS // pixels)),
    )
    random = np.random.default_rng(config.seed)
    firsts = samples.draw(random, int(_START_SHARE * count), 1.0)
    chosen = np.concatenate([firsts, random.permutation(len(samples))[: count - len(firsts)]])
    groups = np.split(chosen, range(_ENCODING_BATCH, count, _ENCODING_BATCH))
    cameras = tuple(policy.info.cameras)
    vectors, features, errors = [], [], []

    @torch.no_grad()
    def prepare(batch: Batch) -> list[Batch]:
        shown = batch | {IMAGES + name: transformed(policy.transform_list, name, batch) for name in cameras}
        return [shown, *(_changed(filtering, scene_filter, batch, shown, randomisers) for _ in range(_VIEWS))]

    # Frames are changed in one thread, which alone draws random numbers, while another encodes.
    with (
        cpu_threads(max(1, torch.get_num_threads() // 2)),
        closing(samples.batches(groups, 1)) as batches,
        ThreadPoolExecutor(1) as ahead,
        progress("Filtering and encoding changed frames", count) as advance,
    ):
        waiting = (ahead.submit(prepare, batch) for batch in batches)
        for ready, _ in pairwise(chain(waiting, [None])):
            assert ready
            batch = ready.result()[0]
            recorded, *views = map(policy.see, ready.result())
            features.append(recorded)
            by_camera = zip(recorded, *views, strict=True)
            errors.append([torch.stack(seen, 1) - own[:, None] for own, *seen in by_camera])
            given = {name: batch[name] for name in (QPOS, STATE, "padded")}
            vectors.append(policy.transform_list.inputs(given))
            advance(len(batch[QPOS]))
    numbered = list(enumerate(cameras))
    return FeaturePairs(
        {name: torch.cat([part[name] for part in vectors]) for name in vectors[0]},
        {camera: torch.cat([part[n] for part in features]) for n, camera in numbered},
        {camera: torch.cat([part[n] for part in errors]) for n, camera in numbered if camera in randomisers},
    )


def transformed(transforms: TransformList, camera: str, batch: Batch, live: bool = False) -> Tensor:
    """Return a camera's frames as the network is shown them. Those that are not `live` were recorded."""
    name, pairs = IMAGES + camera, zip(batch[IMAGES + camera].cpu(), batch[QPOS].cpu(), strict=True)
    shown = [transforms.frames({name: frame, QPOS: qpos}, live)[name] for frame, qpos in pairs]
    return torch.stack(shown).to(batch[name].device)


def _changed(
    filtering: TransformList,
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
            filtered = filtering.frames({name: frame, QPOS: poses[number]})[name]
            if camera not in scene_filter.doubts:
                changed[name][number] = filtered
    return changed


def corrector_steps(policy: Policy, config: HardenConfig) -> int:
    return _STEPS[policy.feature] if config.correct_steps is None else config.correct_steps


def fit_correctors(policy: Policy, pairs: FeaturePairs, steps: int) -> dict[str, FeatureAdapter]:
    """Fit them on the policy's device. There are none, with a warning, if they cannot be learned."""
    pairs = replace(pairs, vectors=pairs.vectors | {"actions": _own_actions(policy, pairs)})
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


@torch.no_grad()
def _own_actions(policy: Policy, pairs: FeaturePairs) -> Tensor:
    whole = pairs.vectors | {ENCODED + camera: features for camera, features in pairs.features.items()}
    parts = torch.arange(len(whole[QPOS])).split(_BATCH[policy.feature])
    actions = torch.cat([policy({name: values[part] for name, values in whole.items()}) for part in parts])
    return actions * policy.action_std + policy.action_mean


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
