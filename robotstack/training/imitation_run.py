"""One imitation policy in training: its samples, its validation, its selection rollouts and its folder."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from robotstack.core.progress import notify, warn
from robotstack.data.dataset import Dataset
from robotstack.encoders.cache import CachedFeatures
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy, Policy
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.pool import Pool, core_count
from robotstack.training import demonstrations
from robotstack.training.augmentation import Augmenter, feature_views
from robotstack.training.config import STATE, ImitationConfig
from robotstack.training.distributed import ProcessGroup
from robotstack.training.run_folder import RunFolder, claim_run
from robotstack.training.samples import Samples
from robotstack.training.selection import Selection, selection_metrics
from robotstack.training.start import starting_policy

_VALIDATION_SAMPLES = 128
_STATISTICS_SAMPLES = 256


def open_data(config: ImitationConfig) -> tuple[Dataset, PolicyInfo]:
    dataset = demonstrations.open_demonstrations(config.data, config.demos)
    proprioception = config.encoder != STATE and getattr(config.model, "proprioception", True)  # type: ignore[attr-defined]
    return dataset, demonstrations.describe_policy(dataset, config, proprioception)


@contextmanager
def open_run(config: ImitationConfig, group: ProcessGroup) -> Iterator[tuple[Dataset, PolicyInfo, RunFolder]]:
    """Checks the data. The main process then claims the folder, and the others read it under its lock."""
    dataset, info = open_data(config)
    data = demonstrations.data_identity(dataset)
    if group.is_main:
        with claim_run(config, data, group.size) as folder:
            group.barrier()
            yield dataset, info, folder
    else:
        group.barrier()
        yield dataset, info, RunFolder(config, data, group.size)


def cache_features(
    config: ImitationConfig, policy: Policy, dataset: Dataset
) -> list[list[CachedFeatures]] | None:
    """Fill the cache, augmented views included, and return the recorded frames' features."""
    views = feature_views(config, policy, dataset, Augmenter(config, dataset, policy))
    return views[0] if views else None


class ImitationRun:
    def __init__(
        self,
        config: ImitationConfig,
        dataset: Dataset,
        info: PolicyInfo,
        folder: RunFolder,
        group: ProcessGroup,
        pool: Pool,
    ) -> None:
        self.config, self.folder, self._group = config, folder, group
        self.policy = policy = cast(
            ImitationPolicy, starting_policy(config, info, folder.last, group.accelerator)
        )
        selects = config.select_episodes and group.is_main
        self._selection = Selection(policy, config, config.select_episodes, pool) if selects else None
        if (
            config.robot
            and not config.select_episodes
            and (info.spec is None or info.spec.name != config.robot)
        ):
            warn(
                f"The data names no task, and --robot is not stored. Give `eval` --robot {config.robot} too."
            )
        self._threads = config.workers or (
            min(12, max(1, core_count() - 2)) if group.accelerator.on_gpu else 1
        )
        self.augmenter = Augmenter(config, dataset, policy)
        views = feature_views(config, policy, dataset, self.augmenter)
        self.encodes = bool(policy.encoder and not views)
        """Whether each update runs the encoder."""
        split = len(dataset) - demonstrations.held_out(dataset, config.validation)

        def samples(part: slice, view_count: int | None = None) -> Samples:
            features = [view[part] for view in views[:view_count]] if views else None
            return Samples.of_views(dataset[part], policy.info, policy.chunk, features, group.accelerator)

        self._samples = samples(slice(split))
        self._held_out = samples(slice(split, None), view_count=1) if split < len(dataset) else None
        self._samples.hold_if_small(self._threads)
        if not folder.last:
            policy.reference_frames = demonstrations.reference_frames(dataset, info)
            policy.fit_scales(self._samples.qpos, self._samples.state, self._samples.actions)
            groups = self._samples.spread(_STATISTICS_SAMPLES, config.batch_size)
            with closing(self._samples.batches(groups, self._threads)) as batches:
                policy.fit_features(batches)
        with (
            torch.no_grad(),
            group.accelerator.autocast(),
        ):  # a fault should show before the training, not after
            (batch,) = self._samples.batches(self._samples.spread(2, 2), 1)
            policy.eval().checked_forward(
                {name: batch[name] for name in batch.keys() - {"actions", "padded"}}
            )
        if group.is_main:
            notify(
                f"Training {config.method} on {group.accelerator}: {len(self._samples)} samples "
                f"from {split} episodes, with {len(dataset) - split} more held out."
            )

    def batches(self) -> Generator[Batch, None, None]:
        """One for each step that is left."""
        return self._samples.batches(self._draws(self.folder.progress.step), self._threads)

    def pause_due(self, step: int) -> bool:
        config = self.config
        periods = [
            config.log_every,
            config.checkpoint_every,
            self._held_out and config.validate_every,
            config.select_episodes and config.select_every,
        ]
        return step == config.steps or any(period and step % period == 0 for period in periods)

    def record(self, step: int, metrics: dict[str, Any], optimiser: dict[str, Tensor]) -> None:
        config, result = self.config, None
        if self._held_out and (step % config.validate_every == 0 or step == config.steps):
            metrics["validation_l1"] = self._validate(self._held_out)
        if self._selection and (step % config.select_every == 0 or step == config.steps):
            result = self._selection.score()
            metrics |= selection_metrics(result)
        self.folder.log(step, metrics)
        if result or self.folder.save_due(step):
            self.folder.save(step, self.policy, optimiser, result.value if result else None)

    def _draws(self, first: int) -> Iterator[np.ndarray]:
        """Each step's samples depend on the seed and the step alone. Processes share one draw."""
        config, group = self.config, self._group
        for step in range(first, config.steps):
            random = np.random.default_rng([config.seed, step])
            drawn = self._samples.draw(random, group.size * config.batch_size, config.start_share)
            yield drawn.reshape(group.size, -1)[group.rank]

    @torch.no_grad()
    def _validate(self, samples: Samples) -> float:
        """The mean error of a prediction, which never sees the actions, in units of their spread."""
        policy, total, count = self.policy.eval(), 0.0, 0.0
        for batch in samples.batches(
            samples.spread(_VALIDATION_SAMPLES, self.config.batch_size), self._threads
        ):
            with self._group.accelerator.autocast():
                errors = (policy(batch) - policy.targets(batch)).abs().mean(2)[~batch["padded"]]
            total, count = total + errors.sum().item(), count + len(errors)
        return total / count
