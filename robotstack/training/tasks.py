"""This module finds the tasks in a training's episodes, and checks that the policy tells them apart."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from robotstack.core.features import TASK
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.sentences import bare, checked_sentence, quoted
from robotstack.data.labels import joined_wordings, sentence_of, tasks_of
from robotstack.policies import runs
from robotstack.policies.base import Policy
from robotstack.policies.info import LearnedTask, PolicyInfo
from robotstack.training.config import ImitationConfig
from robotstack.training.demonstrations import Demonstrations
from robotstack.training.pretrained import Pretrained
from robotstack.training.samples import Samples

_SAMPLES = 32  # for each task, while all together stay under the next figure
_MOST_PREDICTIONS = 4096
_IGNORED = 0.02  # standard deviations of the actions


def with_tasks(
    info: PolicyInfo, dataset: Demonstrations, config: ImitationConfig, pretrained: Pretrained | None
) -> PolicyInfo:
    """Whether a policy reads sentences is settled when its network is first built."""
    if config.out and runs.checkpoint_steps(config.out.expanduser()):
        begun = runs.find_checkpoint(config.out, "final").info
        return replace(info, tasks=begun.tasks, text_encoder=begun.text_encoder)
    source = pretrained.checkpoint if pretrained else None
    if source and source.info.tasks:
        tasks = _learned_tasks(dataset, source.info.tasks)
        if [task.sentence for task in tasks[: len(source.info.tasks)]] != [
            task.sentence for task in source.info.tasks
        ]:
            raise RobotstackError(
                f"The data's wordings join two tasks that {source.run} tells apart. Leave out --init-from."
            )
        return replace(info, tasks=tasks, text_encoder=source.info.text_encoder)
    if source:
        require_one_task(dataset, f"{source.run}, which it starts from, reads no sentence")
    tasks = () if source or config.mix_tasks else _learned_tasks(dataset)
    return replace(info, tasks=tasks, text_encoder=config.text_encoder if tasks else None)


def _learned_tasks(dataset: Demonstrations, known: Sequence[LearnedTask] = ()) -> tuple[LearnedTask, ...]:
    """Return the tasks that a policy is to tell apart, after the `known` ones of a run to start from."""
    found = joined_wordings([*(task.wordings for task in known), *tasks_of(dataset)])
    silent = [episode for episode in dataset if not sentence_of(episode)]
    if len(found) < 2:
        if found and silent:
            notify(f"{len(silent)} episodes have no sentence, and are taken to be of {found[0][0]!r} too.")
        return ()
    if silent:
        raise RobotstackError(
            f"{len(silent)} of the {len(dataset)} episodes have no sentence, such as "
            f"{silent[0].source / silent[0].name}, and the tasks are {quoted(own[0] for own in found)}. Give "
            "them one with `robotstack data label` or, to learn all as one task, give --mix-tasks True."
        )
    robots = {bare(task.sentence): task.robot for task in known if task.robot}
    for episode in dataset:
        sentence = checked_sentence(sentence_of(episode), f"The sentence of {episode.source / episode.name}")
        if episode.info.spec and episode.info.spec.simulated:
            robots.setdefault(bare(sentence), episode.info.spec.name)
    return tuple(LearnedTask(own, next(filter(None, map(robots.get, map(bare, own))), None)) for own in found)


def require_one_task(dataset: Demonstrations, why: str) -> None:
    """`why` says that the policy reads no sentence, so that it would blend what different ones ask for."""
    if not dataset.choice.mix_tasks and len(tasks := tasks_of(dataset)) > 1:
        raise RobotstackError(
            f"The episodes are of several tasks, {quoted(own[0] for own in tasks)}, and {why}. Train on each "
            "apart or, if they are one task or the scene shows which it is, give --mix-tasks True."
        )


@torch.no_grad()
def compare_tasks(policy: Policy, samples: Samples, threads: int) -> float:
    """Return how far the actions move, in standard deviations, when a sample is told another task.

    The policy's reader also learns from this which sentences mean the same.
    """
    tasks = policy.info.tasks
    count = max(1, min(_SAMPLES, _MOST_PREDICTIONS // len(tasks)))
    with closing(samples.batches(samples.evenly_spaced(count, count, recorded=True), threads)) as batches:
        batch = {name: value for name, value in next(batches).items() if name not in ("actions", "padded")}
    chunks = []
    for number in range(len(tasks)):
        with policy.accelerator.seeded(0), policy.accelerator.float32():
            actions = policy.eval().robot_actions(batch | {TASK: torch.full_like(batch[TASK], number)})
        chunks.append((actions / policy.action_std).flatten().cpu().numpy())
    policy.reader.note_behaviour(stacked := np.stack(chunks))
    change = float(np.abs(stacked - np.roll(stacked, 1, 0)).mean())
    alike = np.argwhere(np.triu(policy.reader.alike, 1))
    if change < _IGNORED:
        warn(
            "The policy ignores the sentence. It may tell its tasks by the scene: if it is to choose among "
            "them, record each in the same scenes."
        )
    elif len(alike):
        notify(
            f"It acts alike for some sentences, such as {quoted(tasks[at].sentence for at in alike[0])}. "
            "If those are one task, say so with `robotstack data label --wordings`."
        )
    return change
