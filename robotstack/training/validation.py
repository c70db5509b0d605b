"""This module holds episodes out of training, and measures a policy's error on them and on the rest."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robotstack.core.sentences import bare
from robotstack.data.episode import SOURCE_NOTE, Episode, episode_key
from robotstack.data.labels import tasks_of
from robotstack.evaluation.action_error import describe_verdict, targets_of
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.runs import read_run, training_record
from robotstack.training.config import ImitationConfig
from robotstack.training.demonstrations import Demonstrations, data_identity
from robotstack.training.pretrained import Pretrained
from robotstack.training.samples import Samples

_EPISODES_OF_A_TASK = 10  # from which one is held out of that task itself
_PATIENCE = 3  # validations without a new lowest error, before a run can be said to overfit
_WIDER_GAP = 1.25  # by which the held-out error must have grown since then, relative to the training error


@dataclass(frozen=True)
class Split:
    held_out: tuple[int, ...] = ()
    """Positions in the dataset."""
    trained: frozenset[str] = frozenset()
    """The keys of the episodes that the policy learns from, or did in the runs that it started from."""

    def to_plain(self, dataset: Demonstrations) -> dict[str, Any]:
        episodes = [
            {
                "position": position,
                "folder": str(dataset.folders[position]),
                "name": dataset[position].name,
                "key": episode_key(dataset[position]),
            }
            for position in self.held_out
        ]
        return {"held_out": episodes, "trained": sorted(self.trained)}


def choose_split(
    config: ImitationConfig, dataset: Demonstrations, run: Path, pretrained: Pretrained | None
) -> Split:
    if stored := read_run(run):
        return stored_split(dataset, stored)
    earlier = training_record(pretrained.checkpoint) if pretrained else {}
    return draw_split(dataset, config.validation, config.seed, earlier)


def draw_split(dataset: Demonstrations, share: float, seed: int, origin: Mapping[str, Any]) -> Split:
    """`origin` is the run.json of the run to start from, or empty. Its episodes keep their side."""
    keys = [episode_key(episode) for episode in dataset]
    was_held_out, was_trained = sides(origin, dataset, keys)
    chosen = {position for position, key in enumerate(keys) if share and key in was_held_out}
    folders = [[at for at, own in enumerate(dataset.folders) if own == each] for each in set(dataset.folders)]
    # Episodes that were generated from one source are near copies of it, so they are drawn as one.
    origins = [episode.info.notes.get(SOURCE_NOTE, key) for episode, key in zip(dataset, keys, strict=True)]
    groups, learned = [own for each in folders for own in _by_task(dataset, each)], set()
    for positions in groups:  # a source that gave most of them cannot be spared, so its own are drawn singly
        ((source, count),) = Counter(origins[at] for at in positions).most_common(1)
        for at in (
            at for at in positions if keys[at] != origins[at] == source and count > len(positions) / 2
        ):
            origins[at] = keys[at]
            learned.add(source)
    sources = {origin for origin, key in zip(origins, keys, strict=True) if origin != key}
    for positions in groups:
        lots = list({origins[at] if origins[at] in sources else at: at for at in positions}.values())
        chosen |= {lots[own] for own in draw_held_out([origins[at] for at in lots], share, seed)}
    learned |= {origin for origin, key in zip(origins, keys, strict=True) if was_trained & {origin, key}}
    drawn = {origins[at] for at in chosen} - learned
    chosen = {at for at, own in enumerate(origins) if (own in drawn if own in sources else at in chosen)}
    # A copy in another folder, such as the same episode rendered again, would give it away.
    drawn_in = {keys[position]: dataset.folders[position] for position in sorted(chosen)}
    chosen |= {at for at, folder in enumerate(dataset.folders) if drawn_in.get(keys[at], folder) != folder}
    chosen = {position for position in chosen if keys[position] not in was_trained}
    chosen -= {position for position, key in enumerate(keys) if key in learned}
    for positions in folders:
        if chosen.issuperset(positions):  # a folder is given to be learned
            chosen.difference_update(positions)
    trained = {key for position, key in enumerate(keys) if position not in chosen}
    return Split(tuple(sorted(chosen)), frozenset(trained | was_trained))


def _by_task(dataset: Demonstrations, positions: list[int]) -> list[list[int]]:
    """Split a folder, so that each task has an error of its own. Those with few episodes stay together."""
    tasks = {
        bare(text): at for at, own in enumerate(tasks_of([dataset[at] for at in positions])) for text in own
    }
    own = [tasks.get(bare(dataset[at].info.task or ""), -1) for at in positions]
    counts = Counter(own)
    own = [
        task if len(set(tasks.values())) > 1 and counts[task] >= _EPISODES_OF_A_TASK else -1 for task in own
    ]
    return [[at for at, task in zip(positions, own, strict=True) if task == each] for each in set(own)]


def _held_out_count(episodes: int, share: float) -> int:
    """From three episodes on, any share above 0 holds out at least one."""
    least = 1 if share > 0 and episodes >= 3 else 0
    return min(max(round(episodes * share), least), episodes - 1)


def draw_held_out(keys: Sequence[str], share: float, seed: int) -> list[int]:
    """Return the positions to hold out of one folder.

    Follow the folder as it grew. Whenever the share called for one more, it is drawn from the episodes
    that had come since the last draw. So the number is exact, and no later episode undoes a draw.
    """
    chosen: list[int] = []
    start = 0
    for count in range(1, len(keys) + 1):
        if _held_out_count(count, share) > len(chosen):
            lots = {at: hashlib.sha256(f"{seed} {keys[at]}".encode()).digest() for at in range(start, count)}
            chosen.append(min(lots, key=lots.__getitem__))
            start = count
    return chosen


def stored_split(dataset: Sequence[Episode], run: Mapping[str, Any]) -> Split:
    """Read the split of a run on this very data from its run.json. With none there, it was the newest."""
    if split := run.get("split"):
        return Split(tuple(each["position"] for each in split["held_out"]), frozenset(split["trained"]))
    first = len(dataset) - _held_out_count(len(dataset), run["settings"].get("validation", 0))
    return Split(tuple(range(first, len(dataset))), frozenset(map(episode_key, dataset[:first])))


def sides(run: Mapping[str, Any], dataset: Demonstrations, keys: list[str]) -> tuple[set[str], set[str]]:
    """Return the keys that a run held out, and those that it learned from, as far as they can be told."""
    if split := run.get("split"):
        return {each["key"] for each in split["held_out"]}, set(split["trained"])
    if data := run.get("data"):  # an older run, whose episodes may be the first of one of these folders
        for start in map(dataset.folders.index, dict.fromkeys(dataset.folders)):
            episodes = dataset[start : start + data["episodes"]]
            if data_identity(episodes) == data:
                old = stored_split(episodes, run)
                return {keys[start + position] for position in old.held_out}, set(old.trained)
    return set(), set()


@dataclass(frozen=True)
class Predictions:
    """These are for evenly spaced samples. Actions are samples x chunk x actions, in robot units."""

    predicted: np.ndarray
    demonstrated: np.ndarray
    valid: np.ndarray
    """Samples x chunk: false past the end of a target."""
    episodes: np.ndarray
    """Each sample's episode, among those of its side of the split."""
    rows: np.ndarray
    l1: float
    """The mean absolute error, in units of the actions' standard deviation."""
    by_joint: dict[str, float]
    """The mean absolute error of each action, in robot units."""


@torch.no_grad()
def predict_samples(
    policy: ImitationPolicy,
    samples: Samples,
    count: int,
    batch_size: int,
    threads: int,
    episodes: np.ndarray | None = None,
) -> Predictions:
    """Predictions never see the actions. A policy that samples gets the same noise each time.

    `episodes` are the positions of those to take samples from. By default, all.
    """
    groups, parts = samples.evenly_spaced(count, batch_size, recorded=True, episodes=episodes), []
    with policy.accelerator.seeded(0):
        for batch in samples.batches(groups, threads):
            shown, padded = batch.pop("actions"), batch.pop("padded")
            with policy.accelerator.float32():
                actions = policy.eval().robot_actions(batch)
            parts.append([each.cpu().numpy() for each in (actions, shown, ~padded)])
    predicted, demonstrated, valid = map(np.concatenate, zip(*parts, strict=True))
    where = samples.locate(np.concatenate(groups))
    errors = _mean_errors(policy, predicted, demonstrated, valid)
    return Predictions(predicted, demonstrated, valid, *where, *errors)


def against_holding_still(
    policy: ImitationPolicy, held_out: Predictions, episodes: Sequence[Episode]
) -> tuple[dict[str, Any], str]:
    """Return what to log of holding still on the same samples, and the verdict in words."""
    targets = targets_of(episodes, held_out.episodes, held_out.rows, held_out.valid)
    l1, by_joint = _mean_errors(policy, targets.still, targets.demonstrated, targets.valid)
    own, still = (
        {group.name: targets.errors(chunks, group).error.mean for group in targets.groups}
        for chunks in (held_out.predicted, targets.still)
    )
    main = targets.groups[0]
    verdict = targets.verdict(held_out.predicted, main)
    metrics = {"holding_still_l1": l1, "holding_still_by_joint": by_joint, "holding_still_by_group": still}
    return (
        metrics | {"validation_by_group": own, "holding_still_verdict": verdict},
        describe_verdict(verdict, main, own[main.name], still[main.name]),
    )


def _mean_errors(
    policy: ImitationPolicy, predicted: np.ndarray, demonstrated: np.ndarray, valid: np.ndarray
) -> tuple[float, dict[str, float]]:
    """Return the `l1` and the `by_joint` of `Predictions`."""
    errors = np.abs(predicted - demonstrated)[valid].mean(0, dtype=np.float64)
    l1 = float((errors / policy.action_std.cpu().numpy()).mean())
    return l1, dict(zip(policy.info.action_names, errors.tolist(), strict=True))


def overfits_since(log: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """Return the row of the lowest held-out error, if only the training error has fallen since."""
    rows = [row for row in log if "training_l1" in row]
    if not rows:
        return None
    lowest, last = min(rows, key=lambda row: row["validation_l1"]), rows[-1]
    stalled = len(rows) - 1 - rows.index(lowest) >= _PATIENCE
    learned = last["training_l1"] < lowest["training_l1"]
    widest = _WIDER_GAP * lowest["validation_l1"] * last["training_l1"]
    gap_grew = last["validation_l1"] * lowest["training_l1"] > widest
    return lowest if stalled and learned and gap_grew else None
