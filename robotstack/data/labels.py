"""This module keeps the sentences that a user gives to recorded episodes, in a file beside them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import read_json, write_json
from robotstack.core.sentences import bare
from robotstack.data.episode import UNKNOWN_ROBOT, Episode
from robotstack.data.mapped_episode import MappedEpisode
from robotstack.data.native import NativeEpisode

LABELS_FILE = "labels.json"
_KIND, _VERSION = "labels", 1


@dataclass(frozen=True)
class Labels:
    sentences: dict[str, str] = field(default_factory=dict)
    """By `episode_label`, the sentence that replaces the recorded one."""
    wordings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By a task's sentence, its other wordings."""

    @classmethod
    def of(cls, source: Path) -> Self:
        path = _path(source)
        return from_plain(cls, read_json(path, _KIND, _VERSION), path) if path.is_file() else cls()

    def save(self, source: Path) -> None:
        write_json(_path(source), _KIND, _VERSION, to_plain(self))

    def applied(self, episode: Episode) -> Episode:
        info = episode.info
        if self.sentences and (sentence := self.sentences.get(episode_label(episode))):
            info = replace(info, task=sentence, wordings=())
        for task, others in self.wordings.items():
            if info.task and bare(info.task) in map(bare, family := (task, *others)):
                info = replace(info, wordings=family)
        if info != episode.info:
            episode.info = info
            if isinstance(episode, MappedEpisode):
                episode.self_contained = False
        return episode


def episode_label(episode: Episode) -> str:
    """Return its name with any checksum, so that a new recording gets no deleted one's label."""
    if isinstance(episode, NativeEpisode):
        return f"{episode.name} {episode.fingerprint()[:12]}"
    return os.path.relpath(episode.path.parent / episode.name, episode.source)


def sentence_of(episode: Episode) -> str | None:
    """Return its sentence, if it has one. An export without one gives the robot's name."""
    task, spec = episode.info.task, episode.info.spec
    return task if task and bare(task) and task not in (UNKNOWN_ROBOT, spec and spec.name) else None


def tasks_of(episodes: Sequence[Episode]) -> list[tuple[str, ...]]:
    """Return each task's wordings, in the order in which the tasks first appear."""
    return joined_wordings(
        dict.fromkeys((*each.info.wordings, task) for each in episodes if (task := sentence_of(each)))
    )


def task_numbers(episodes: Sequence[Episode]) -> list[int]:
    """Return each episode's position in `tasks_of`, or -1 if it has no sentence."""
    numbers = {bare(text): at for at, own in enumerate(tasks_of(episodes)) for text in own}
    return [numbers.get(bare(each.info.task or ""), -1) for each in episodes]


def joined_wordings(families: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """Join the lists that share a wording, and keep each wording once."""
    tasks: list[dict[str, str]] = []
    for family in families:
        own = {bare(text): text for text in family}
        first, *others = [task for task in tasks if not own.keys().isdisjoint(task)] or [{}]
        if not first:
            tasks.append(first)
        for other in (*others, own):
            first.update({words: text for words, text in other.items() if words not in first})
        tasks = [task for task in tasks if not any(task is other for other in others)]
    return [tuple(task.values()) for task in tasks]


def _path(source: Path) -> Path:
    return source / LABELS_FILE if source.is_dir() else source.with_suffix(f".{LABELS_FILE}")
