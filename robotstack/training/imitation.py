"""The loop that trains ACT and MLP-BC."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, cast

import numpy as np
import torch

from robotstack.core.progress import notify, progress
from robotstack.data.dataset import Dataset
from robotstack.encoders.cache import CachedFeatures, cached_features
from robotstack.evaluation.pool import Pool, core_count
from robotstack.policies.acceleration import memory_advice
from robotstack.policies.base import ImitationPolicy
from robotstack.training import demonstrations
from robotstack.training.config import STATE, ActTraining, BcTraining
from robotstack.training.learner import Learner
from robotstack.training.run_folder import RunFolder
from robotstack.training.samples import Samples
from robotstack.training.selection import Selection, selection_metrics
from robotstack.training.start import starting_policy
from robotstack.training.team import Team, join_team

Config = ActTraining | BcTraining

_STEPS_THAT_REPAY_COMPILING = 8000
_VALIDATION_SAMPLES = 128
_STATISTICS_SAMPLES = 256
_MEMORY_ADVICE = "Lower --batch-size, see fewer --cameras, freeze the encoder, or choose a smaller one."


def imitate(config: Config) -> None:
    dataset = demonstrations.open_demonstrations(config.data, config.demos)
    proprioception = config.encoder != STATE and getattr(config.model, "proprioception", True)
    info = demonstrations.describe_policy(dataset, config, proprioception)
    with join_team(config.device, config.eager) as team, memory_advice(_MEMORY_ADVICE), ExitStack() as stack:
        run = RunFolder(config, demonstrations.data_identity(dataset), team.size)
        if run.complete:
            notify(f"{run.path} has finished its {config.steps} steps already.")
            return
        stack.enter_context(torch.random.fork_rng(devices=[]))
        policy = cast(ImitationPolicy, starting_policy(config, info, run, team.accelerator))
        if not run.last:
            policy.reference_frames = demonstrations.reference_frames(dataset, info)
        selection = None
        if config.select_episodes and team.leads:
            selection = Selection(
                policy, config, config.select_episodes, stack.enter_context(Pool(config.workers))
            )
        training = _Training(config, dataset, policy, run, team, selection)
        team.wait()  # every process has read the folder before one writes to it
        if team.leads:
            stack.enter_context(run.writing())
        training.run()


class _Training:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        policy: ImitationPolicy,
        run: RunFolder,
        team: Team,
        selection: Selection | None,
    ) -> None:
        self._config, self._policy, self._run, self._team = config, policy, run, team
        self._selection = selection
        self._threads = config.workers or (
            min(12, max(1, core_count() - 2)) if team.accelerator.on_gpu else 1
        )
        features = self._cache_features(dataset)
        split = len(dataset) - demonstrations.held_out(dataset, config.validation)

        def samples(part: slice) -> Samples:
            return Samples(
                dataset[part], policy.info, policy.chunk, features and features[part], team.accelerator
            )

        self._samples = samples(slice(split))
        self._held_out = samples(slice(split, None)) if split < len(dataset) else None
        self._samples.hold_if_small(self._threads)
        if not run.last:
            policy.fit_scales(self._samples.qpos, self._samples.state, self._samples.actions)
            groups = self._samples.spread(_STATISTICS_SAMPLES, config.batch_size)
            with closing(self._samples.batches(groups, self._threads)) as batches:
                policy.fit_features(batches)
        worthwhile = (
            policy.encoder
            and not features
            and config.steps - run.progress.step >= _STEPS_THAT_REPAY_COMPILING
        )
        self._learner = Learner(
            policy,
            config,
            team,
            config.compile == "always" or (config.compile == "auto" and bool(worthwhile)),
        )
        if run.last:
            self._learner.load_state(run.training_state())
        if team.leads:
            notify(
                f"Training {config.method} on {team.accelerator}: {len(self._samples)} samples "
                f"from {split} episodes, with {len(dataset) - split} more held out."
            )

    def run(self) -> None:
        config, first = self._config, self._run.progress.step
        batches = self._samples.batches(self._draws(first), self._threads)
        with (
            closing(batches),
            progress("Training", config.steps, first, silent=not self._team.leads) as advance,
        ):
            logged, started, waited = first, time.perf_counter(), 0.0
            for step in range(first + 1, config.steps + 1):
                asked = time.perf_counter()
                batch = next(batches)
                waited += time.perf_counter() - asked
                self._learner.update(batch, step - 1)
                if not self._pause_due(step):
                    advance()
                    continue
                losses = self._learner.take_losses()
                self._run.require_finite(step, losses)
                updates, seconds = step - logged, time.perf_counter() - started
                if self._team.leads:
                    self._record(
                        step,
                        losses | {"update_seconds": seconds / updates, "data_wait_seconds": waited / updates},
                    )
                advance(status=f"loss {losses['loss']:.3g}, {waited / seconds:.0%} waiting for data")
                logged, started, waited = step, time.perf_counter(), 0.0

    def _draws(self, first: int) -> Iterator[np.ndarray]:
        """Each step's samples depend on the seed and the step alone. Processes share one draw."""
        config, team = self._config, self._team
        for step in range(first, config.steps):
            random = np.random.default_rng([config.seed, step])
            drawn = self._samples.draw(random, team.size * config.batch_size, config.start_share)
            yield drawn.reshape(team.size, -1)[team.rank]

    def _pause_due(self, step: int) -> bool:
        config = self._config
        periods = [
            config.log_every,
            config.checkpoint_every,
            self._held_out and config.validate_every,
            config.select_episodes and config.select_every,
        ]
        return step == config.steps or any(period and step % period == 0 for period in periods)

    def _record(self, step: int, metrics: dict[str, Any]) -> None:
        config, result = self._config, None
        if self._held_out and (step % config.validate_every == 0 or step == config.steps):
            metrics["validation_l1"] = self._validate(self._held_out)
        if self._selection and (step % config.select_every == 0 or step == config.steps):
            result = self._selection.score()
            metrics |= selection_metrics(result)
        self._run.log(step, metrics)
        if result or self._run.save_due(step):
            self._run.save(step, self._policy, self._learner.state(), result.value if result else None)

    @torch.no_grad()
    def _validate(self, samples: Samples) -> float:
        """The mean error of a prediction, which never sees the actions, in units of their spread."""
        policy, total, count = self._policy.eval(), 0.0, 0.0
        for batch in samples.batches(
            samples.spread(_VALIDATION_SAMPLES, self._config.batch_size), self._threads
        ):
            with self._team.accelerator.autocast():
                errors = (policy(batch) - policy.targets(batch)).abs().mean(2)[~batch["padded"]]
            total, count = total + errors.sum().item(), count + len(errors)
        return total / count

    def _cache_features(self, dataset: Dataset) -> list[list[CachedFeatures]] | None:
        config, policy, accelerator = self._config, self._policy, self._team.accelerator
        if policy.encoder is None or config.finetune or config.augments or not config.cache_gb:
            return None
        cameras = tuple(policy.info.cameras)
        return cached_features(
            policy.encoder,
            policy.feature,
            dataset,
            cameras,
            policy.encode,
            accelerator.arithmetic,
            config.cache_gb,
        )
