"""One imitation policy in training: its samples, its validation, its selection rollouts and its folder."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from robotstack.core.errors import RobotstackError
from robotstack.core.files import read_jsonl
from robotstack.core.progress import notify, warn
from robotstack.data.agreement import require_data_fits
from robotstack.data.dataset import Dataset
from robotstack.encoders.cache import CachedFeatures
from robotstack.policies import runs
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy, Policy
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.pool import Pool, core_count
from robotstack.training import demonstrations
from robotstack.training.augmentation import Augmenter, feature_views
from robotstack.training.averaging import WeightAverage
from robotstack.training.config import STATE, ImitationConfig
from robotstack.training.demonstrations import Demonstrations
from robotstack.training.distributed import ProcessGroup
from robotstack.training.filtered_episode import as_seen_by
from robotstack.training.origin import find_origin, trained_run
from robotstack.training.run_folder import RunFolder, claim_run
from robotstack.training.samples import Samples, learned_rows
from robotstack.training.sampling import Sampling
from robotstack.training.selection import Selection, selection_metrics
from robotstack.training.split import Split, draw_split, stored_split
from robotstack.training.start import starting_policy, widen_action_scale
from robotstack.training.validation import Validation, overfits_since, predict_samples

_HELD_OUT_SAMPLES, _TRAINING_SAMPLES = 256, 128  # in a validation
_STATISTICS_SAMPLES = 256


def open_data(config: ImitationConfig) -> tuple[Demonstrations, PolicyInfo]:
    dataset = demonstrations.open_demonstrations(config.data, config.demos)
    proprioception = config.encoder != STATE and getattr(config.model, "proprioception", True)  # type: ignore[attr-defined]
    return dataset, demonstrations.describe_policy(dataset, config, proprioception)


@contextmanager
def open_run(
    config: ImitationConfig, group: ProcessGroup
) -> Iterator[tuple[Demonstrations, PolicyInfo, RunFolder]]:
    """Checks the data. The main process then claims the folder, and the others read it under its lock."""
    origin = find_origin(config)
    dataset, info = open_data(config)
    if origin:
        require_data_fits(
            origin.checkpoint.description.info.signature,
            replace(info.signature, owner="the data", source=dataset.path),
            f"{dataset.path} does not fit {origin.checkpoint.run}",
            "Train without --init-from.",
            both_ways=True,
            ignoring=("task", "gripper_action", "units"),  # training adapts the policy to these
        )
    data = demonstrations.data_identity(dataset)
    if group.is_main:
        with claim_run(config, data, group.size, origin) as folder:
            group.barrier()
            yield dataset, info, folder
    else:
        group.barrier()
        yield dataset, info, RunFolder(config, data, group.size, origin)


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
        dataset: Demonstrations,
        info: PolicyInfo,
        folder: RunFolder,
        group: ProcessGroup,
        pool: Pool,
    ) -> None:
        self.config, self.folder, self._group = config, folder, group
        sampling, split = _sampling(config, dataset), _split(config, dataset, folder)
        self._split_record = split.to_plain(dataset)
        self.policy = policy = cast(
            ImitationPolicy, starting_policy(config, info, folder.last, group.accelerator, folder.origin)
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
        seen, tuned = as_seen_by(policy, dataset), policy.hardening and policy.hardening.augmented
        self.augmenter = Augmenter(config, seen, policy, tuned or None)
        views = feature_views(config, policy, seen, self.augmenter)
        self.encodes = bool(policy.encoder and not views)
        """Whether each update runs the encoder."""

        def samples(positions: list[int], view_count: int | None = None) -> Samples:
            features = [[view[at] for at in positions] for view in views[:view_count]] if views else None
            own = replace(sampling, folders=tuple(dataset.folders[at] for at in positions))
            episodes = [seen[at] for at in positions]
            return Samples.of_views(episodes, policy.info, policy.chunk, features, group.accelerator, own)

        trained = sorted(set(range(len(dataset))) - set(split.held_out))
        measured = [at for at in split.held_out if len(learned_rows(dataset[at], policy.info, sampling))]
        self._samples = samples(trained)
        self._held_out = samples(measured, view_count=1) if measured else None
        self._samples.hold_if_small(self._threads)
        if not folder.last:
            policy.reference_frames = demonstrations.reference_frames(seen, info)
            self._fit_statistics()
        self.average = WeightAverage(policy, config.ema_decay)
        self._overfits = False
        with (
            torch.no_grad(),
            group.accelerator.autocast(),
        ):  # a fault should show before the training, not after
            (batch,) = self._samples.batches(self._samples.spread(2, 2), 1)
            policy.eval().checked_forward(
                {name: batch[name] for name in batch.keys() - {"actions", "padded"}}
            )
        if group.is_main:
            self._announce(dataset, trained)

    def start_writing(self) -> None:
        self.folder.start_writing(split=self._split_record)

    def batches(self) -> Generator[Batch, None, None]:
        """One for each step that is left."""
        return self._samples.batches(self._draws(self.folder.progress.step), self._threads)

    def pause_due(self, step: int) -> bool:
        config = self.config
        periods = [
            config.log_every,
            config.checkpoint_every,
            config.keep_every,
            self._held_out and config.validate_every,
            config.select_episodes and config.select_every,
        ]
        return step == config.steps or any(period and step % period == 0 for period in periods)

    def record(self, step: int, metrics: dict[str, Any], optimiser: dict[str, Tensor]) -> None:
        config, validation, result = self.config, None, None
        with self.average.applied() as unaveraged:
            if self._held_out and (step % config.validate_every == 0 or step == config.steps):
                validation = self._validate(self._held_out)
                metrics |= self._report(step, validation)
                if self.folder.monitor:
                    self.folder.monitor.show(step, validation.held_out)
            if self._selection and (step % config.select_every == 0 or step == config.steps):
                result = self._selection.score()
                metrics |= selection_metrics(result)
            self.folder.log(step, metrics)
            error = validation.held_out.l1 if validation and not self._selection else None
            if result or self.folder.lowers_error(error) or self.folder.save_due(step):
                self.folder.save(
                    step, self.policy, optimiser | unaveraged, result.value if result else None, error
                )

    def _fit_statistics(self) -> None:
        """A policy from another run keeps its own, on which its weights depend."""
        policy, samples = self.policy, self._samples
        rows = samples.learned
        if self.folder.origin:
            widen_action_scale(policy, samples.actions[rows])
            return
        policy.fit_scales(samples.qpos[rows], samples.state[rows], samples.actions[rows])
        groups = samples.spread(_STATISTICS_SAMPLES, self.config.batch_size)
        with closing(samples.batches(groups, self._threads)) as batches:
            policy.fit_features(batches)

    def _announce(self, dataset: Demonstrations, trained: list[int]) -> None:
        config, samples, origin = self.config, self._samples, self.folder.origin
        notify(
            f"Training {config.method} on {self._group.accelerator}: {len(samples)} samples "
            f"from {len(trained)} episodes, with {len(dataset) - len(trained)} more held out."
        )
        if len(folders := dict.fromkeys(dataset.folders)) > 1:
            episodes = samples.locate(np.arange(len(samples)))[0] % len(trained)  # each view repeats them
            for folder in folders:
                own = np.array([dataset.folders[at] == folder for at in trained])
                notify(
                    f"  {folder}: {samples.share(own[episodes]):.0%} of the draws, from {own.sum()} "
                    f"episodes, with {dataset.folders.count(folder) - own.sum()} more held out."
                )
        if samples.corrections.any():
            notify(
                f"  The operator's corrections are {samples.corrections.mean():.0%} of the samples, "
                f"and {samples.share(samples.corrections):.0%} of the draws."
            )
        if origin and not self.folder.last:
            notify(
                f"Starting from step {origin.record['step']} of {origin.record['run']}, "
                f"at a learning rate of {config.lr:g}."
            )

    def _draws(self, first: int) -> Iterator[np.ndarray]:
        """Each step's samples depend on the seed and the step alone. Processes share one draw."""
        config, group = self.config, self._group
        for step in range(first, config.steps):
            random = np.random.default_rng([config.seed, step])
            drawn = self._samples.draw(random, group.size * config.batch_size, config.start_share)
            yield drawn.reshape(group.size, -1)[group.rank]

    def _validate(self, held_out: Samples) -> Validation:
        loading = self.config.batch_size, self._threads
        return Validation(
            predict_samples(self.policy, held_out, _HELD_OUT_SAMPLES, *loading),
            predict_samples(self.policy, self._samples, _TRAINING_SAMPLES, *loading),
        )

    def _report(self, step: int, validation: Validation) -> dict[str, Any]:
        """Tell the user, and return what to log."""
        metrics, path = validation.metrics(), self.folder.path
        notify(
            f"Step {step}: the error is {validation.held_out.l1:.3g} on held-out episodes, "
            f"and {validation.training.l1:.3g} on training episodes."
        )
        lowest = overfits_since([*read_jsonl(path / runs.METRICS_FILE), metrics])
        if lowest and (not self._overfits or step == self.config.steps):
            best = "" if self._selection else f"Try {path}@best beside the last checkpoint. "
            warn(
                f"The run overfits: its held-out error was lowest, at {lowest['validation_l1']:.3g}, at step "
                f"{lowest['step']}, and only its training error has fallen since. {best}More episodes help."
            )
        self._overfits = bool(lowest)
        return metrics | ({"overfits": True} if lowest else {})


def _split(config: ImitationConfig, dataset: Demonstrations, folder: RunFolder) -> Split:
    if stored := runs.read_run(folder.path):
        return stored_split(dataset, stored)
    origin = runs.read_run(trained_run(folder.origin.checkpoint)) if folder.origin else {}
    return draw_split(dataset, config.validation, config.seed, origin)


def _sampling(config: ImitationConfig, dataset: Demonstrations) -> Sampling:
    weights = {}
    if config.data_weights is not None:
        weights = dict(zip(config.data, config.data_weights, strict=False))
        if not len(weights) == len(config.data) == len(config.data_weights):
            raise RobotstackError(
                f"--data-weights has {len(config.data_weights)} numbers for {len(set(config.data))} "
                "different folders. Give each folder once, and one number for each."
            )
        if unused := [folder for folder in weights if folder not in dataset.folders]:
            raise RobotstackError(
                f"--demos {config.demos} leaves no episode of {unused[0]}, which has a weight. Leave out one."
            )
    for name in ("operator_share", "lead_in"):
        if getattr(config, name) is not None and all(episode.intervention is None for episode in dataset):
            raise RobotstackError(
                f"--{name.replace('_', '-')} has an effect only on episodes that store who acted, as those "
                "of a take-over do. Leave it out."
            )
    return Sampling(dataset.folders, weights, config.operator_share, config.lead_in)
