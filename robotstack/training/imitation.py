"""The imitation-learning loop. It trains one policy, or several small ones as one batched model."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import groupby

import torch

from robotstack.core.progress import notify, progress, warn
from robotstack.data.dataset import Dataset
from robotstack.policies.acceleration import Accelerator, memory_advice
from robotstack.runtime.pool import Pool
from robotstack.training.config import REPLAYED_DEMONSTRATIONS, ImitationConfig
from robotstack.training.demonstration_replay import warn_if_replay_fails
from robotstack.training.distributed import ProcessGroup, init_process_group
from robotstack.training.imitation_run import ImitationRun, open_run
from robotstack.training.learner import Learner, StackedLearner

_STEPS_THAT_REPAY_COMPILING = 8000
_STEPS_THAT_REPAY_REPLAYING = 1000  # starting a simulator takes seconds
_MEMORY_ADVICE = "Lower --batch-size, see fewer --cameras, freeze the encoder, or choose a smaller one."


def imitate(*configs: ImitationConfig) -> None:
    """Several configs must be `stackable`, and differ only in `seed`, `demos` and `out`."""
    first = configs[0]
    assert len(configs) == 1 or first.stackable
    with (
        init_process_group(first.device, first.eager) as group,
        memory_advice(_MEMORY_ADVICE),
        ExitStack() as stack,
    ):
        stack.enter_context(torch.random.fork_rng(devices=[]))
        pool = stack.enter_context(Pool(first.workers))
        runs: list[ImitationRun] = []
        for config in configs:
            dataset, info, folder = stack.enter_context(open_run(config, group))
            if folder.complete:
                notify(f"{folder.path} has finished its {config.steps} steps already.")
                continue
            if group.is_main and not folder.last and not runs:
                _check_replay(config, dataset)
            runs.append(ImitationRun(config, dataset, info, folder, group, pool))
            runs[-1].policy.encoder = runs[0].policy.encoder  # one copy in memory
        group.barrier()  # every process has read the folder before one writes to it
        if group.is_main:
            for run in runs:
                run.start_writing()
        stacked = len(configs) > 1 and _stacking_pays(group.accelerator)
        # A crash between two of their checkpoints leaves runs at different steps.
        for _, alike in groupby(sorted(runs, key=_step), _step if stacked else id):
            together = list(alike)
            _train(together, _learner(together, group, stacked), group)


def _stacking_pays(accelerator: Accelerator) -> bool:
    """It saves a GPU kernel launches. A CPU loses more by transposing the stack's gradients."""
    return accelerator.on_gpu


def _check_replay(config: ImitationConfig, dataset: Dataset) -> None:
    usual = REPLAYED_DEMONSTRATIONS if config.steps >= _STEPS_THAT_REPAY_REPLAYING else 0
    with Pool(1) as pool:  # of its own, so that the simulator's memory is freed before the training
        warn_if_replay_fails(dataset, usual if config.replay_demos is None else config.replay_demos, pool)


def _step(run: ImitationRun) -> int:
    return run.folder.progress.step


def _learner(runs: Sequence[ImitationRun], group: ProcessGroup, stacked: bool) -> Learner:
    first, config = runs[0], runs[0].config
    if config.compile == "always" and (stacked or not group.accelerator.fast):
        warn("Nothing is compiled: that takes a GPU that is not eager, and one policy at a time.")
    if stacked:
        return StackedLearner([run.policy for run in runs], config, group)
    repays = first.encodes and config.steps - _step(first) >= _STEPS_THAT_REPAY_COMPILING
    compiled = config.compile == "always" or (config.compile == "auto" and repays)
    return Learner(first.policy, config, group, compiled, augmenter=first.augmenter)


def _train(runs: Sequence[ImitationRun], learner: Learner, group: ProcessGroup) -> None:
    config, first = runs[0].config, _step(runs[0])
    if runs[0].folder.last:
        states = [run.folder.training_state() for run in runs]
        learner.load_states(states)
        for run, state in zip(runs, states, strict=True):
            run.average.resume(state)
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(run.batches())) for run in runs]
        advance = stack.enter_context(progress("Training", config.steps, first, silent=not group.is_main))
        logged, started, waited = first, time.perf_counter(), 0.0
        for step in range(first + 1, config.steps + 1):
            asked = time.perf_counter()
            batches = [next(stream) for stream in streams]
            waited += time.perf_counter() - asked
            learner.update(batches, step - 1)
            for run in runs:
                run.average.update(step)
            if not any(run.pause_due(step) for run in runs):
                advance()
                continue
            updates, seconds = step - logged, time.perf_counter() - started
            timing = {"update_seconds": seconds / updates, "data_wait_seconds": waited / updates}
            for run, losses, state in zip(runs, learner.take_losses(), learner.states(), strict=True):
                run.folder.require_finite(step, losses)
                if group.is_main:
                    run.record(step, losses | timing, state)
            advance(status=f"loss {losses['loss']:.3g}, {waited / seconds:.0%} waiting for data")
            logged, started, waited = step, time.perf_counter(), 0.0
