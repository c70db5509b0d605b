"""This module tells which episodes a run has learned from, since its error on those flatters it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from robotstack.core.messages import RobotstackError
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode, episode_key, motion
from robotstack.offline.results import Exposure
from robotstack.policies.runs import Checkpoint, data_folders, read_run, training_record
from robotstack.training.demonstrations import Demonstrations
from robotstack.training.validation import sides

_SHARED_ROWS = 0.8  # of the shorter of two episodes, from which it counts as cut from the longer


def exposures(checkpoint: Checkpoint | None, dataset: Demonstrations) -> list[Exposure]:
    """Return what each episode was to this checkpoint. None stands for a server."""
    if checkpoint is None:
        return ["unknown"] * len(dataset)
    record, keys = training_record(checkpoint), list(map(episode_key, dataset))
    held_out, trained = sides(record, dataset, keys)
    originals = [episode for episode, key in zip(dataset, keys, strict=True) if key in trained]
    if not trained.issuperset(keys):
        for own in _other_folders(data_folders(checkpoint), dataset):
            own_keys = list(map(episode_key, own))
            held_out, trained = map(set.union, (held_out, trained), sides(record, own, own_keys))
            originals += [episode for episode, key in zip(own, own_keys, strict=True) if key in trained]
    known = trained or ("config" in record and not record.get("data"))  # reinforcement may need no episodes
    other: Exposure = "new" if known else "unknown"
    if checkpoint.description.derivation:  # hardening may have learned from more
        trained |= sides({"split": read_run(checkpoint.run).get("split")}, dataset, keys)[1]
    found: list[Exposure] = [
        "trained" if key in trained else "held out" if key in held_out else other for key in keys
    ]
    new = [position for position, exposure in enumerate(found) if exposure == "new"]
    if new and originals:
        for position, cut in zip(new, _share_rows([dataset[at] for at in new], originals), strict=True):
            found[position] = "trained" if cut else "new"
    return found


def _other_folders(folders: Sequence[Path], given: Demonstrations) -> Iterator[Demonstrations]:
    """Yield the run's own data, where it still lies at the paths that training was given."""
    opened = {folder.expanduser().resolve() for folder in given.folders}
    for folder in folders:
        if folder.exists() and folder not in opened:
            with suppress(RobotstackError):  # the path may hold anything by now
                yield Demonstrations({folder: open_dataset(folder)})


def _share_rows(episodes: Sequence[Episode], originals: Sequence[Episode]) -> Iterator[bool]:
    """Tell of each episode whether it shares a recording with an original. Trimming changes a key."""
    hashes = list(map(_row_hashes, originals))
    lengths = np.array(list(map(len, hashes)))
    rows = np.concatenate(hashes)
    order = np.argsort(rows)
    rows, owners = rows[order], np.repeat(np.arange(len(hashes)), lengths)[order]
    for own in map(_row_hashes, episodes):
        matches = map(slice, np.searchsorted(rows, own), np.searchsorted(rows, own, side="right"))
        shared = np.bincount(np.concatenate([owners[each] for each in matches]), minlength=len(hashes))
        yield bool((shared >= _SHARED_ROWS * np.minimum(lengths, len(own))).any())


def _row_hashes(episode: Episode) -> np.ndarray:
    """Return a number for each distinct row."""
    return np.unique([hash(row.tobytes()) for row in motion(episode)])
