"""This module copies chosen episodes, from one dataset or several, into a new folder."""

from collections.abc import Sequence
from pathlib import Path

from robotstack.core.config import to_plain
from robotstack.core.messages import RobotstackError, warn
from robotstack.data.dataset import Dataset
from robotstack.data.episode import Episode
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.motion import motion_digest
from robotstack.data.source import Source, open_source
from robotstack.datatools.writers.native import copy_episodes


def select_episodes(
    folder: str | Path,
    out: str | Path,
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    drop_failed: bool = False,
    mapping: MappingLike = None,
) -> int:
    """Copy some of a folder's episodes into a new one, numbered from 0, and count them.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's. It is not changed.
        out: A new or empty folder.
        keep: Numbers from the files' names, or else positions from 0, as in `0 4 7-9`. By default, all.
        drop: Numbers to leave out. Their files may be unreadable.
        drop_failed: Leave out those that are marked as failures.
    """
    source = open_source(folder, mapping)
    kept, dropped = source.numbered(keep), source.numbered(drop) if drop else {}
    episodes = [source.openers[kept[number]]() for number in sorted(kept.keys() - dropped)]
    if source.flags and episodes:
        source.require_mapping_used()
    source.require_settled("colours", "units", "rate")
    if drop_failed and all(episode.info.success is None for episode in episodes):
        warn("No episode says whether it succeeded, so --drop-failed drops none.")
    return _copy([e for e in episodes if not (drop_failed and e.info.success is False)], [source], out)


def merge_datasets(folders: Sequence[str | Path], out: str | Path) -> int:
    """Copy several datasets' episodes into a new folder, in order, and count them.

    Args:
        folders: Datasets, ours or other tools', that agree on cameras, joints and rate. None is changed.
        out: A new or empty folder.
    """
    sources = [open_source(folder) for folder in folders]
    if len({source.path.resolve() for source in sources}) < len(sources):
        raise RobotstackError("A folder is named twice. Give each once.")
    opened = [[opener() for opener in source.openers.values()] for source in sources]
    episodes = [episode for own in opened for episode in own]
    if repeats := len(episodes) - len(set(map(motion_digest, episodes))):
        warn(f"{repeats} episodes repeat another's joints and actions. They are copied too.")
    for source in sources:
        source.require_settled("colours", "units", "rate")
    Dataset(sources[0].path, episodes).require_settled()
    return _copy(episodes, sources, out)


def _copy(episodes: Sequence[Episode], sources: Sequence[Source], out: str | Path) -> int:
    if not episodes:
        raise RobotstackError("That leaves no episode. Keep at least one.")
    dataset = Dataset(sources[0].path, episodes)
    names = [f"{episode.path.resolve().parent.name}/{episode.name}" for episode in dataset]
    mapping = to_plain(sources[0].given.settings()) if sources[0].flags else None
    copy_episodes(dict(enumerate(dataset)), sources, out, {"episodes": names, "mapping": mapping})
    return len(dataset)
