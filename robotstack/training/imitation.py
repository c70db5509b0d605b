"""The loop that trains ACT and MLP-BC: one policy, or several small ones as one batched model."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import groupby

import torch

from robotstack.core.progress import notify, progress
from robotstack.policies.acceleration import memory_advice
from robotstack.runtime.pool import Pool
from robotstack.training.config import ImitationConfig
from robotstack.training.learner import Learner, StackedLearner
from robotstack.training.pupil import Pupil, open_run
from robotstack.training.team import Team, join_team

_STEPS_THAT_REPAY_COMPILING = 8000
_MEMORY_ADVICE = "Lower --batch-size, see fewer --cameras, freeze the encoder, or choose a smaller one."


def imitate(*configs: ImitationConfig) -> None:
    """Several configs must be `stackable`, and differ only in `seed`, `demos` and `out`."""
    first = configs[0]
    assert len(configs) == 1 or first.stackable
    with join_team(first.device, first.eager) as team, memory_advice(_MEMORY_ADVICE), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        pool = stack.enter_context(Pool(first.workers))
        pupils: list[Pupil] = []
        for config in configs:
            dataset, info, run = open_run(config, team)
            if run.complete:
                notify(f"{run.path} has finished its {config.steps} steps already.")
                continue
            pupils.append(Pupil(config, dataset, info, run, team, pool))
            pupils[-1].policy.encoder = pupils[0].policy.encoder  # one copy in memory
        team.wait()  # every process has read the folder before one writes to it
        for pupil in pupils if team.leads else ():
            stack.enter_context(pupil.run.writing())
        # A crash between two of their checkpoints leaves runs at different steps.
        for _, group in groupby(sorted(pupils, key=_step), _step):
            level = list(group)
            _train(level, _learner(level, team, stacked=len(configs) > 1), team)


def _step(pupil: Pupil) -> int:
    return pupil.run.progress.step


def _learner(pupils: Sequence[Pupil], team: Team, stacked: bool) -> Learner:
    first, config = pupils[0], pupils[0].config
    if stacked:
        return StackedLearner([pupil.policy for pupil in pupils], config, team)
    repays = first.encodes and config.steps - _step(first) >= _STEPS_THAT_REPAY_COMPILING
    return Learner(
        first.policy, config, team, config.compile == "always" or (config.compile == "auto" and repays)
    )


def _train(pupils: Sequence[Pupil], learner: Learner, team: Team) -> None:
    config, first = pupils[0].config, _step(pupils[0])
    if pupils[0].run.last:
        learner.load_states([pupil.run.training_state() for pupil in pupils])
    with ExitStack() as stack:
        streams = [stack.enter_context(closing(pupil.batches())) for pupil in pupils]
        advance = stack.enter_context(progress("Training", config.steps, first, silent=not team.leads))
        logged, started, waited = first, time.perf_counter(), 0.0
        for step in range(first + 1, config.steps + 1):
            asked = time.perf_counter()
            batches = [next(stream) for stream in streams]
            waited += time.perf_counter() - asked
            learner.update(batches, step - 1)
            if not any(pupil.pause_due(step) for pupil in pupils):
                advance()
                continue
            updates, seconds = step - logged, time.perf_counter() - started
            timing = {"update_seconds": seconds / updates, "data_wait_seconds": waited / updates}
            for pupil, losses, state in zip(pupils, learner.take_losses(), learner.states(), strict=True):
                pupil.run.require_finite(step, losses)
                if team.leads:
                    pupil.record(step, losses | timing, state)
            advance(status=f"loss {losses['loss']:.3g}, {waited / seconds:.0%} waiting for data")
            logged, started, waited = step, time.perf_counter(), 0.0
