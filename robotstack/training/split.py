"""Which episodes a run holds out of training."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.data.episode import Episode
from robotstack.training.demonstrations import Demonstrations, data_identity, held_out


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


def episode_key(episode: Episode) -> str:
    """Of the motion alone, so it survives renaming, merging, converting and rendering again."""
    rows = np.hstack([episode.applied_action, episode.qpos]).astype("<f4")
    return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


def draw_split(dataset: Demonstrations, share: float, seed: int, origin: Mapping[str, Any]) -> Split:
    """`origin` is the run.json of the run to start from, or empty. Its episodes keep their side."""
    keys = [episode_key(episode) for episode in dataset]
    was_held_out, was_trained = _sides(origin, dataset, keys)
    chosen = {position for position, key in enumerate(keys) if share and key in was_held_out}
    for folder in dict.fromkeys(dataset.folders):
        positions = _positions(dataset, folder)
        chosen |= {positions[own] for own in draw_held_out([keys[at] for at in positions], share, seed)}
    # A copy in another folder, such as the same episode rendered again, would give it away.
    drawn_in = {keys[position]: dataset.folders[position] for position in sorted(chosen)}
    chosen |= {at for at, folder in enumerate(dataset.folders) if drawn_in.get(keys[at], folder) != folder}
    chosen = {position for position in chosen if keys[position] not in was_trained}
    for folder in dict.fromkeys(dataset.folders):
        if chosen.issuperset(positions := _positions(dataset, folder)):  # a folder is given to be learned
            chosen.difference_update(positions)
    trained = {key for position, key in enumerate(keys) if position not in chosen}
    return Split(tuple(sorted(chosen)), frozenset(trained | was_trained))


def draw_held_out(keys: Sequence[str], share: float, seed: int) -> list[int]:
    """Positions in one folder.

    Follow the folder as it grew. Whenever the share called for one more, it is drawn from the episodes
    that had come since the last draw. So the number is exact, and no later episode undoes a draw.
    """
    chosen: list[int] = []
    start = 0
    for count in range(1, len(keys) + 1):
        if held_out(keys[:count], share) > len(chosen):
            lots = {at: hashlib.sha256(f"{seed} {keys[at]}".encode()).digest() for at in range(start, count)}
            chosen.append(min(lots, key=lots.__getitem__))
            start = count
    return chosen


def stored_split(dataset: Sequence[Episode], run: Mapping[str, Any]) -> Split:
    """That of a run on this very data, from its run.json. One that stores none held out the newest."""
    if split := run.get("split"):
        return Split(tuple(each["position"] for each in split["held_out"]), frozenset(split["trained"]))
    first = len(dataset) - held_out(dataset, run["settings"].get("validation", 0))
    return Split(tuple(range(first, len(dataset))), frozenset(map(episode_key, dataset[:first])))


def _sides(run: Mapping[str, Any], dataset: Demonstrations, keys: list[str]) -> tuple[set[str], set[str]]:
    """The keys that a run held out, and those that it learned from, as far as they can be told."""
    if split := run.get("split"):
        return {each["key"] for each in split["held_out"]}, set(split["trained"])
    if data := run.get("data"):  # an older run, whose episodes may be the first of one of these folders
        for start in map(dataset.folders.index, dict.fromkeys(dataset.folders)):
            episodes = dataset[start : start + data["episodes"]]
            if data_identity(episodes) == data:
                old = stored_split(episodes, run)
                return {keys[start + position] for position in old.held_out}, set(old.trained)
    return set(), set()


def _positions(dataset: Demonstrations, folder: Path) -> list[int]:
    return [position for position, own in enumerate(dataset.folders) if own == folder]
