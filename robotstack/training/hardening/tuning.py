"""Covers moving cameras, which have no empty scene, by training the policy on their augmented frames."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.core.files import read_json
from robotstack.core.progress import progress
from robotstack.data.dataset import Dataset
from robotstack.policies import runs
from robotstack.policies.acceleration import Accelerator, memory_advice
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.tensors import first_non_finite
from robotstack.training.augmentation import Augmenter, feature_views
from robotstack.training.config import ImitationConfig
from robotstack.training.distributed import ProcessGroup
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.learner import Learner
from robotstack.training.samples import Samples

_IMPORTED_SETTINGS = {"lr": 1e-5, "batch_size": 8}  # the original ACT's


def tune(
    policy: ImitationPolicy, run: Path, dataset: Dataset, cameras: Collection[str], settings: HardenConfig
) -> Augmenter:
    """The encoder stays frozen, and the other cameras' frames stay as they are."""
    assert policy.encoder
    config = ImitationConfig(
        augment=True,
        backgrounds=settings.backgrounds,
        steps=settings.tune_steps,
        seed=settings.seed,
        schedule="cosine",
        **_training_settings(run),
    )
    accelerator = Accelerator(settings.device)
    policy.encoder.set_trainable(False)
    policy.run_on(accelerator)
    augmenter = Augmenter(config, dataset, policy, cameras)
    views = feature_views(config, policy, dataset, augmenter)
    samples = Samples.of_views(dataset, policy.info, policy.chunk, views, accelerator)
    samples.hold_if_small(1)
    learner = Learner(policy, config, ProcessGroup(accelerator), augmenter=augmenter)
    random = np.random.default_rng(config.seed)
    draws = (samples.draw(random, config.batch_size, config.start_share) for _ in range(config.steps))
    with (
        memory_advice("Choose another --device, or leave the policy as it is with --tune-steps 0."),
        closing(samples.batches(draws, 1)) as batches,
        progress(f"Tuning the policy for {', '.join(cameras)}", config.steps) as advance,
    ):
        for step, batch in enumerate(batches):
            learner.update([batch], step)
            advance()
    if first_non_finite(policy.state_dict()):
        raise RobotstackError("A weight became NaN or infinite in tuning. Harden with --tune-steps 0.")
    policy.eval()
    return augmenter


def _training_settings(run: Path) -> dict[str, Any]:
    """Those that suited this network when it was trained."""
    stored = {}
    if (run / runs.RUN_FILE).is_file():
        stored = read_json(run / runs.RUN_FILE, "run", runs.FORMAT_VERSION).get("config", {})
    names = ("lr", "batch_size", "weight_decay", "clip_norm", "start_share")
    return _IMPORTED_SETTINGS | {name: stored[name] for name in names if name in stored}
