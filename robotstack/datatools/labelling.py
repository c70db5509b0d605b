"""This module gives recorded episodes a sentence, and tasks more wordings, and rewrites no episode."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from robotstack.core.messages import RobotstackError
from robotstack.core.sentences import bare, checked_sentence, quoted, read_wordings
from robotstack.data.labels import Labels, episode_label, sentence_of, tasks_of
from robotstack.data.source import open_source


def label_episodes(
    folder: str | Path,
    *,
    task: str | None = None,
    episodes: Sequence[str] = (),
    wordings: str | Path | None = None,
) -> dict[tuple[str, ...], int]:
    """Give episodes a sentence, or tasks more wordings, and count each task's episodes.

    Only labels.json is written, beside the episodes. Deleting it restores the recorded sentences.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's.
        task: The episodes' new sentence.
        episodes: Numbers from the files' names, or else positions from 0, as in `0 4 7-9`. By default, all.
        wordings: A TOML file of lines such as "close the drawer" = ["shut the drawer", "push it in"]. A line
            replaces that task's earlier ones, and episodes that have any of its sentences are of one task.
    """
    if episodes and task is None:
        raise RobotstackError("--episodes chooses those that get a sentence. Give it with --task.")
    source = open_source(folder)
    sentences, families = dict(source.labels.sentences), dict(source.labels.wordings)
    if task is not None:
        task, chosen = checked_sentence(task), source.numbered(episodes).values()
        sentences |= {episode_label(source.openers[name]()): task for name in chosen}
    given = read_wordings(wordings) if wordings else {}
    families = {name: own for name, own in families.items() if bare(name) not in map(bare, given)} | given
    owners: dict[str, str] = {}
    for name, own in families.items():
        for text in (name, *own):
            if owners.setdefault(bare(text), name) != name:
                raise RobotstackError(
                    f"{text!r} would be a wording of both {owners[bare(text)]!r} and {name!r}. "
                    "Give it to one of them."
                )
    source.labels = Labels(sentences, families)
    opened = [opener() for opener in source.openers.values()]
    tasks = tasks_of(opened)
    of_words = {bare(text): own for own in tasks for text in own}
    if absent := [name for name in given if bare(name) not in of_words]:
        raise RobotstackError(
            f"No episode is of {quoted(absent)}. "
            f"Take that out of {wordings}. The tasks are {quoted(own[0] for own in tasks) or 'unnamed'}."
        )
    if task is not None or given:
        source.labels.save(source.path)
    return Counter(of_words.get(bare(sentence_of(episode) or ""), ()) for episode in opened)
