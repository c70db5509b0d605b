"""This is the one imitation trainer. It trains one policy, or several small ones as one batched model."""

import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from robotstack.core.files import read_jsonl
from robotstack.core.messages import notify, progress, warn
from robotstack.core.sentences import quoted
from robotstack.data.agreement import require_data_fits
from robotstack.data.episode import Episode, seen_rows
from robotstack.policies import runs
from robotstack.policies.acceleration import Accelerator, Batch, memory_advice
from robotstack.policies.base import ImitationPolicy, Policy
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.pool import Pool, core_count
from robotstack.training import demonstrations
from robotstack.training.augmentation import Augmenter
from robotstack.training.config import REPLAYED_DEMONSTRATIONS, STATE, ImitationConfig
from robotstack.training.demonstrations import Demonstrations
from robotstack.training.distributed import ProcessGroup, init_process_group
from robotstack.training.learner import Learner, StackedLearner, WeightAverage, mixup_strength
from robotstack.training.monitoring import monitor_of
from robotstack.training.pretrained import Pretrained, find_pretrained
from robotstack.training.rollouts import Selection, selection_metrics, warn_if_replay_fails
from robotstack.training.run_folder import RunFolder, continued_run
from robotstack.training.samples import Samples, Sampling, feature_views
from robotstack.training.sighted import fit_sightings
from robotstack.training.start import share_joint_scales, starting_policy, widen_action_scale
from robotstack.training.tasks import compare_tasks, with_tasks
from robotstack.training.thinning import thinned
from robotstack.training.validation import (
    Predictions,
    against_holding_still,
    choose_split,
    overfits_since,
    predict_samples,
)

_STEPS_THAT_REPAY_COMPILING = 8000
_STEPS_THAT_REPAY_REPLAYING = 1000  # starting a simulator takes seconds
_HELD_OUT_SAMPLES, _TRAINING_SAMPLES, _FOLDER_SAMPLES = 256, 128, 128  # in a validation
_STATISTICS_SAMPLES = 256
_COMPARED_EPISODES, _COMPARED_FRAMES = 50, 12
_MEMORY_ADVICE = "Lower --batch-size, see fewer --cameras, freeze the encoder, or choose a smaller one."


def imitate(*configs: ImitationConfig) -> None:
    """Train each config's run. Several must be `stackable`, and differ only in `seed`, `demos` and `out`."""
    first = configs[0]
    assert len(configs) == 1 or first.stackable
    with (
        init_process_group(first.device, first.eager) as group,
        memory_advice(_MEMORY_ADVICE),
        torch.random.fork_rng(devices=[]),
        Pool(first.workers) as pool,
        ExitStack() as stack,
    ):
        trainings: list[ImitationRun] = []
        for config in configs:
            dataset, info, pretrained = _open_data(config)
            folder = RunFolder(config, dataset, group.size, pretrained)
            if group.is_main:
                stack.enter_context(folder.claim())
            group.barrier()
            if not group.is_main:
                folder.read()
            if folder.last:  # a run of an earlier release has no stamps that would tell
                require_data_fits(
                    runs.read_description(folder.last).info.signature,
                    replace(info.signature, owner="the data"),
                    f"{folder.path} was begun with another reading of {dataset.path}",
                    "Choose a new output folder.",
                    both_ways=True,
                    ignoring=("task", "protocol"),
                )
            if folder.complete:
                notify(f"{folder.path} has finished its {config.steps} steps already.")
                continue
            if group.is_main and not folder.last and not trainings:
                usual = REPLAYED_DEMONSTRATIONS if config.steps >= _STEPS_THAT_REPAY_REPLAYING else 0
                count = usual if config.replay_demos is None else config.replay_demos
                with Pool(1) as own:  # so that the simulator's memory is freed before the training
                    warn_if_replay_fails(dataset, count, own)
            trainings.append(ImitationRun(config, dataset, info, folder, group, pool))
            trainings[-1].policy.encoder = trainings[0].policy.encoder  # one copy in memory
        group.barrier()  # every process has read the folder before one writes to it
        for run in trainings if group.is_main else ():
            run.folder.start_writing(split=run.split_record)
        stacked = len(configs) > 1 and _stacking_pays(group.accelerator)
        # A crash between two of their checkpoints leaves runs at different steps.
        for _, alike in groupby(sorted(trainings, key=_step), _step if stacked else id):
            _train(list(alike), group, stacked)


def cache_features(config: ImitationConfig) -> None:
    """Fill the feature cache for a config that `caches`, augmented views included, and train nothing."""
    dataset, info, pretrained = _open_data(config)
    accelerator = Accelerator(config.device, config.eager)
    policy = starting_policy(config, info, None, accelerator, pretrained, dataset)
    shown = _shown_episodes(config, policy, dataset)
    feature_views(config, policy, shown, Augmenter(config, shown, policy))


def _shown_episodes(config: ImitationConfig, policy: Policy, dataset: Demonstrations) -> list[Episode]:
    """Frames are left out only for the cache, and never between short chunks of displacements."""
    info = policy.info
    thins = config.caches and info.signature.actions.kind == "absolute"
    kept = thinned(dataset, tuple(info.cameras), config.max_frames if thins else None)
    return policy.transform_list.episodes(kept, len(info.joint_names))


def _open_data(config: ImitationConfig) -> tuple[Demonstrations, PolicyInfo, Pretrained | None]:
    """Open the episodes, and check that they fit any run to start from."""
    pretrained = find_pretrained(config)
    dataset = demonstrations.open_for_training(config, continued_run(config))
    proprioception = config.encoder != STATE and getattr(config.model, "proprioception", True)  # type: ignore[attr-defined]
    info = with_tasks(
        demonstrations.describe_policy(dataset, config, proprioception), dataset, config, pretrained
    )
    if pretrained:
        pretrained.require_fit(info, dataset.path)
        info = pretrained.completed(info)
    return dataset, info, pretrained


class ImitationRun:
    """This holds one policy in training, with its samples, its validation and its folder."""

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
        accelerator, sampling = group.accelerator, Sampling.of(config, dataset)
        split = choose_split(config, dataset, folder.path, folder.pretrained)
        self.split_record = split.to_plain(dataset)
        trained = sorted(set(range(len(dataset))) - set(split.held_out))
        episodes = [dataset[at] for at in trained]
        started = starting_policy(config, info, folder.last, accelerator, folder.pretrained, episodes)
        self.policy = policy = cast(ImitationPolicy, started)
        selects = config.select_episodes and group.is_main
        self._selection = Selection(policy, config, config.select_episodes, pool) if selects else None
        if config.robot and not config.select_episodes and config.robot != info.signature.task:
            warn(
                f"The data names no task, and --robot is not stored. Give `eval` --robot {config.robot} too."
            )
        self._threads = config.workers or (min(12, max(1, core_count() - 2)) if accelerator.on_gpu else 1)

        shown = _shown_episodes(config, policy, dataset)
        self.augmenter = Augmenter(config, shown, policy)
        views = feature_views(config, policy, shown, self.augmenter)
        self.encodes = bool(policy.encoder and not views)
        """Whether each update runs the encoder."""

        def samples(positions: list[int], held_out: bool = False) -> Samples:
            features = (
                [[view[at] for at in positions] for view in views[: 1 if held_out else None]]
                if views
                else None
            )
            own = replace(sampling, folders=tuple(dataset.folders[at] for at in positions))
            own = (
                replace(own, even_pace=False, hold_at_end=False) if held_out else own
            )  # errors are of what was done
            return Samples([shown[at] for at in positions], info, policy.chunk, features, accelerator, own)

        measured = [at for at in split.held_out if len(sampling.learned_rows(dataset[at], info))]
        self._samples, self._measured = samples(trained), [dataset[at] for at in measured]
        self._held_out = samples(measured, held_out=True) if measured else None
        self._measured_by_folder = {
            str(each): np.flatnonzero([dataset.folders[at] == each for at in measured])
            for each in dict.fromkeys(dataset.folders)
        }
        self._measured_by_task = {
            task.sentence: np.flatnonzero([info.task_number(each.info.task) == at for each in self._measured])
            for at, task in enumerate(info.tasks)
        }
        self._samples.hold_if_small(self._threads)
        if not folder.last:
            first = dataset.reference
            row = int(seen_rows(first, tuple(info.cameras))[0])
            policy.reference_frames = {camera: first.image(camera, row) for camera in info.cameras}
            self._fit_statistics(episodes)
        if views:
            self._samples.condense(policy.condensed, self._threads)
        self.average = WeightAverage(policy, config.ema_decay)
        self._overfits = False
        predict_samples(policy, self._samples, 2, 2, 1)  # a fault should show before the training, not after
        if group.is_main:
            policy.monitor = policy.monitor or monitor_of(dataset, info)
            self._announce(dataset, trained)

    def batches(self) -> Generator[Batch, None, None]:
        """Yield a batch for each step that is left. It depends on the seed and the step alone."""
        config, group = self.config, self._group
        mixup = mixup_strength(config, self.policy)

        def draw(step: int) -> np.ndarray:
            random = np.random.default_rng([config.seed, step])
            drawn = self._samples.draw(random, group.size * config.batch_size, config.start_share)
            own = drawn.reshape(group.size, -1)[group.rank]  # processes share one draw
            return self._samples.paired(random, own) if mixup else own

        return self._samples.batches(map(draw, range(_step(self), config.steps)), self._threads)

    def pause_due(self, step: int) -> bool:
        config = self.config
        periods = [config.log_every, config.checkpoint_every, config.keep_every]
        if self._held_out:
            periods.append(config.validate_every)
        if config.select_episodes:
            periods.append(config.select_every)
        return step == config.steps or any(period and step % period == 0 for period in periods)

    def record(self, step: int, metrics: dict[str, Any], optimiser: dict[str, Tensor]) -> None:
        """Log a step, and validate, roll out and save where those are due."""
        config, error, score = self.config, None, None
        with self.average.applied() as unaveraged:
            if self._held_out and (step % config.validate_every == 0 or step == config.steps):
                metrics |= self._report(step, *self._validate(self._held_out))
                error = None if self._selection else metrics["validation_l1"]
            if self._selection and (step % config.select_every == 0 or step == config.steps):
                result = self._selection.score()
                metrics, score = metrics | selection_metrics(result), result.value
            if self.policy.info.tasks and step == config.steps:
                metrics |= {"sentence_effect": compare_tasks(self.policy, self._samples, self._threads)}
            self.folder.log(step, metrics)
            if score is not None or self.folder.lowers_error(error) or self.folder.save_due(step):
                self.folder.save(step, self.policy, optimiser | unaveraged, score, error)

    def _fit_statistics(self, episodes: Sequence[Episode]) -> None:
        """A policy from another run keeps its own, on which its weights depend."""
        policy, samples = self.policy, self._samples
        qpos, state, actions = samples.learned_vectors(policy.transform_list)
        if self.folder.pretrained:
            widen_action_scale(policy, actions)
            return
        policy.fit_scales(qpos, state, actions)
        if self.config.shared_scale:
            share_joint_scales(policy)
        groups = samples.evenly_spaced(_STATISTICS_SAMPLES, self.config.batch_size)
        with closing(samples.batches(groups, self._threads)) as batches:
            policy.fit_features(map(policy.transform_list.inputs, batches))
        if fit_sightings(policy, samples, episodes, self._threads):
            return
        groups, motion = samples.first_halves(
            _COMPARED_EPISODES * min(len(policy.info.tasks) or 1, 3), _COMPARED_FRAMES
        )
        with closing(samples.batches(groups, self._threads)) as batches:
            policy.fit_episodes(batches, motion)

    def _announce(self, dataset: Demonstrations, trained: list[int]) -> None:
        config, samples, pretrained = self.config, self._samples, self.folder.pretrained
        notify(
            f"Training {config.method} on {self._group.accelerator}: {len(samples)} samples "
            f"from {len(trained)} episodes, with {len(dataset) - len(trained)} more held out."
        )
        if len(folders := dict.fromkeys(dataset.folders)) > 1:
            episodes = samples.locate(np.arange(len(samples)))[0] % len(trained)  # each view repeats them
            for folder in folders:
                own = np.array([dataset.folders[at] == folder for at in trained])
                notify(
                    f"  {folder}: {samples.fraction_of_draws(own[episodes]):.0%} of the draws, from "
                    f"{own.sum()} episodes, with {dataset.folders.count(folder) - own.sum()} more held out."
                )
        if tasks := self.policy.info.tasks:
            notify(
                f"  A sentence chooses among {len(tasks)} tasks: {quoted(task.sentence for task in tasks)}."
            )
        if samples.corrections.any():
            notify(
                f"  The operator's corrections are {samples.corrections.mean():.0%} of the samples, "
                f"and {samples.fraction_of_draws(samples.corrections):.0%} of the draws."
            )
        if self.policy.monitor:
            notify(str(self.policy.monitor))
        if pretrained and not self.folder.last:
            notify(
                f"Starting from step {pretrained.record['step']} of {pretrained.record['run']}, "
                f"at a learning rate of {config.lr:g}."
            )

    def _validate(self, held_out: Samples) -> tuple[Predictions, Predictions]:
        loading = self.config.batch_size, self._threads
        measured = predict_samples(self.policy, held_out, _HELD_OUT_SAMPLES, *loading)
        return measured, predict_samples(self.policy, self._samples, _TRAINING_SAMPLES, *loading)

    def _report(self, step: int, held_out: Predictions, training: Predictions) -> dict[str, Any]:
        """Tell the user, and return what to log."""
        still, verdict = against_holding_still(self.policy, held_out, self._measured)
        notify(
            f"Step {step}: the error is {held_out.l1:.3g} on held-out episodes, "
            f"and {training.l1:.3g} on training episodes. Holding still has {still['holding_still_l1']:.3g}."
        )
        by_folder = self._report_parts("folder", self._measured_by_folder)
        if step == self.config.steps:
            by_folder |= self._report_parts("task", self._measured_by_task)
        if step == self.config.steps:
            tell = warn if still["holding_still_verdict"] == "no better" else notify
            tell(f"On held-out episodes, the run {verdict}.")
        if self.folder.curves:
            self.folder.curves.show(step, held_out)
        path = self.folder.path
        metrics: dict[str, Any] = {"validation_l1": held_out.l1, "training_l1": training.l1}
        metrics |= {"validation_by_joint": held_out.by_joint, "training_by_joint": training.by_joint} | still
        metrics |= by_folder
        lowest = overfits_since([*read_jsonl(path / runs.METRICS_FILE), metrics])
        if lowest and (not self._overfits or step == self.config.steps):
            best = "" if self._selection else f"Try {path}@best beside the last checkpoint. "
            warn(
                f"The run overfits: its held-out error was lowest, at {lowest['validation_l1']:.3g}, at step "
                f"{lowest['step']}, and only its training error has fallen since. {best}More episodes help."
            )
        self._overfits = bool(lowest)
        return metrics | ({"overfits": True} if lowest else {})

    def _report_parts(self, kind: str, parts: dict[str, np.ndarray]) -> dict[str, Any]:
        """Measure each folder or task on its own samples, since a large one would hide a small one."""
        if self._held_out is None or len(parts) < 2:
            return {}
        errors, still, loading = {}, {}, (self.config.batch_size, self._threads)
        for folder, episodes in parts.items():
            if not len(episodes):
                notify(f"  {folder}: no episode is held out, so it has no error of its own.")
                continue
            own = predict_samples(self.policy, self._held_out, _FOLDER_SAMPLES, *loading, episodes)
            errors[folder] = own.l1
            still[folder] = against_holding_still(self.policy, own, self._measured)[0]["holding_still_l1"]
            notify(
                f"  {folder}: {own.l1:.3g} on its held-out episodes. Holding still has {still[folder]:.3g}."
            )
        return {f"validation_by_{kind}": errors, f"holding_still_by_{kind}": still}


def _stacking_pays(accelerator: Accelerator) -> bool:
    """Stacking saves a GPU kernel launches. A CPU loses more by transposing the stack's gradients."""
    return accelerator.on_gpu


def _step(run: ImitationRun) -> int:
    return run.folder.progress.step


def _train(trainings: Sequence[ImitationRun], group: ProcessGroup, stacked: bool) -> None:
    leader, config, first = trainings[0], trainings[0].config, _step(trainings[0])
    if config.compile == "always" and (stacked or not group.accelerator.fast):
        warn("Nothing is compiled: that takes a GPU that is not eager, and one policy at a time.")
    if stacked:
        learner: Learner = StackedLearner([run.policy for run in trainings], config, group)
    else:
        repays = leader.encodes and config.steps - first >= _STEPS_THAT_REPAY_COMPILING
        compiled = config.compile == "always" or (config.compile == "auto" and repays)
        learner = Learner(leader.policy, config, group, compiled, augmenter=leader.augmenter)
    if leader.folder.last:
        states = [run.folder.training_state() for run in trainings]
        learner.load_states(states)
        for run, state in zip(trainings, states, strict=True):
            run.average.resume(state)
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(run.batches())) for run in trainings]
        advance = stack.enter_context(progress("Training", config.steps, first, silent=not group.is_main))
        logged, started, waited = first, time.perf_counter(), 0.0
        for step in range(first + 1, config.steps + 1):
            asked = time.perf_counter()
            batches = [next(stream) for stream in streams]
            waited += time.perf_counter() - asked
            learner.update(batches, step - 1)
            for run in trainings:
                run.average.update(step)
            if not any(run.pause_due(step) for run in trainings):
                advance()
                continue
            updates, seconds = step - logged, time.perf_counter() - started
            timing = {"update_seconds": seconds / updates, "data_wait_seconds": waited / updates}
            for run, losses, state in zip(trainings, learner.take_losses(), learner.states(), strict=True):
                run.folder.require_finite(step, losses)
                if group.is_main:
                    run.record(step, losses | timing, state)
            advance(status=f"loss {losses['loss']:.3g}, {waited / seconds:.0%} waiting for data")
            logged, started, waited = step, time.perf_counter(), 0.0
