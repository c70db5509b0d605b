"""What the correctors learn from: demonstrated moments, as recorded and as filtered after a change."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robotstack.core.progress import progress
from robotstack.data.dataset import Dataset
from robotstack.data.images import as_stored
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import Policy
from robotstack.training.hardening.changed_frames import ChangedFrames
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
    features: list[Tensor]
    """For each camera, those of the recorded frames."""
    errors: dict[int, Tensor]
    """By a fixed camera's position, moments x views x features: what a change adds despite the filter."""


@torch.no_grad()
def changed_moments(
    policy: Policy, dataset: Dataset, changers: Mapping[str, ChangedFrames], most: int, seed: int
) -> Moments:
    """The policy must have its scene filter."""
    samples = Samples(dataset, policy.info, policy.chunk, None, policy.accelerator)
    pixels = sum(height * width for height, width in policy.info.cameras.values())
    count = min(most, len(samples), max(_FEWEST, min(_MOST, _PIXELS // pixels)))
    random = np.random.default_rng(seed)
    firsts = samples.draw(random, int(_START_SHARE * count), 1.0)
    chosen = np.concatenate([firsts, random.permutation(len(samples))[: count - len(firsts)]])
    vectors, features, errors = [], [], []
    with (
        closing(samples.batches(np.split(chosen, range(_BATCH, count, _BATCH)), 1)) as batches,
        progress("Filtering and encoding changed frames", count) as advance,
    ):
        for batch in batches:
            recorded = policy.see(batch)
            views = [policy.see(_changed(policy, batch, changers)) for _ in range(_VIEWS)]
            features.append(recorded)
            errors.append(
                [torch.stack(seen, 1) - own[:, None] for own, *seen in zip(recorded, *views, strict=True)]
            )
            own_vectors = {name: batch[name] for name in ("qpos", "state", "padded")}
            actions = policy(own_vectors | {f"features.{n}": own for n, own in enumerate(recorded)})
            vectors.append(own_vectors | {"actions": actions * policy.action_std + policy.action_mean})
            advance(len(actions))
    return Moments(
        {name: torch.cat([part[name] for part in vectors]) for name in vectors[0]},
        [torch.cat(parts) for parts in zip(*features, strict=True)],
        {
            n: torch.cat([part[n] for part in errors])
            for n, name in enumerate(policy.info.cameras)
            if name in changers
        },
    )


def _changed(policy: Policy, batch: Batch, changers: Mapping[str, ChangedFrames]) -> Batch:
    """The frames as `predict` would encode them. One that the filter gives up on stays as it was recorded."""
    assert policy.scene_filter
    changed, poses = dict(batch), batch["qpos"].cpu().numpy()
    for index, camera in enumerate(policy.info.cameras):
        if camera not in changers:
            continue
        recorded = batch[f"frames.{index}"].cpu()
        shown = recorded.numpy().copy()
        for number, frame in enumerate(to_frame(changers[camera](to_image(recorded))).numpy()):
            live = as_stored(frame) if policy.info.through_jpeg else frame
            filtered = policy.scene_filter.cameras[camera](live, poses[number])
            if not filtered.doubt:
                shown[number] = filtered.frame
        changed[f"frames.{index}"] = torch.from_numpy(shown).to(policy.accelerator.device)
    return changed
