"""What the correctors learn from: demonstrated moments, as recorded and as filtered after a change."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robotstack.core.features import IMAGES, QPOS
from robotstack.core.progress import progress
from robotstack.data.dataset import Dataset
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ENCODED, Policy
from robotstack.policies.transforms import TransformList
from robotstack.training.hardening.changed_frames import ChangedFrames
from robotstack.training.hardening.scene_filter import SceneFilter
from robotstack.training.samples import Samples
from robotstack.vision.images import to_frame, to_image

_PIXELS = 12_000_000  # in the moments' frames, which keeps the time about the same at any size
_FEWEST, _MOST = 280, 800  # moments
_VIEWS = 2  # changes of each
_START_SHARE = 0.15  # of them begin an episode, where a policy reads most from the image
_BATCH = 8


@dataclass(frozen=True)
class Moments:
    vectors: Batch
    """As in a training batch, except that the actions are the policy's own."""
    features: dict[str, Tensor]
    """For each camera, those of the recorded frames."""
    errors: dict[str, Tensor]
    """For each fixed camera, moments x views x features: what a change adds despite the filter."""


@torch.no_grad()
def changed_moments(
    policy: Policy,
    scene_filter: SceneFilter,
    dataset: Dataset,
    changers: Mapping[str, ChangedFrames],
    most: int,
    seed: int,
) -> Moments:
    samples = Samples(dataset, policy.info, policy.chunk, None, policy.accelerator)
    pixels = sum(height * width for height, width in policy.info.cameras.values())
    count = min(most, len(samples), max(_FEWEST, min(_MOST, _PIXELS // pixels)))
    random = np.random.default_rng(seed)
    firsts = samples.draw(random, int(_START_SHARE * count), 1.0)
    chosen = np.concatenate([firsts, random.permutation(len(samples))[: count - len(firsts)]])
    unfiltered = TransformList(each for each in policy.transform_list if each is not scene_filter)
    vectors, features, errors = [], [], []
    with (
        closing(samples.batches(np.split(chosen, range(_BATCH, count, _BATCH)), 1)) as batches,
        progress("Filtering and encoding changed frames", count) as advance,
    ):
        for batch in batches:
            shown = batch | {
                IMAGES + camera: _transformed(unfiltered, camera, batch) for camera in policy.info.cameras
            }
            recorded = policy.see(shown)
            views = [
                policy.see(_changed(policy, scene_filter, batch, shown, changers)) for _ in range(_VIEWS)
            ]
            features.append(recorded)
            errors.append(
                [torch.stack(seen, 1) - own[:, None] for own, *seen in zip(recorded, *views, strict=True)]
            )
            given = policy.transform_list.inputs({name: batch[name] for name in ("qpos", "state", "padded")})
            encoded = {
                ENCODED + camera: own for camera, own in zip(policy.info.cameras, recorded, strict=True)
            }
            actions = policy(given | encoded)
            vectors.append(given | {"actions": actions * policy.action_std + policy.action_mean})
            advance(len(actions))
    cameras = list(enumerate(policy.info.cameras))
    return Moments(
        {name: torch.cat([part[name] for part in vectors]) for name in vectors[0]},
        {camera: torch.cat([part[n] for part in features]) for n, camera in cameras},
        {camera: torch.cat([part[n] for part in errors]) for n, camera in cameras if camera in changers},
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
    changers: Mapping[str, ChangedFrames],
) -> Batch:
    """Return `shown` with changed frames as `predict` would encode them, unless the filter is in doubt."""
    changed, poses = dict(shown), recorded[QPOS].cpu()
    for camera, change in changers.items():
        name = IMAGES + camera
        changed[name] = shown[name].clone()
        for number, frame in enumerate(to_frame(change(to_image(recorded[name].cpu())))):
            filtered = policy.transform_list.frames({name: frame, QPOS: poses[number]})[name]
            if camera not in scene_filter.doubts:
                changed[name][number] = filtered
    return changed
