"""This module writes a folder in our own format. Frames that are ours already keep their bytes."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from robotstack.core.files import atomic_path
from robotstack.core.messages import notify, progress
from robotstack.data.dataset import episode_path, open_episode
from robotstack.data.episode import COLUMNS, NO_FRAME, OBSERVED, Episode, column_path, spec_of
from robotstack.data.formats.hdf5 import write_hdf5
from robotstack.data.mapped_episode import MappedEpisode
from robotstack.data.native import NativeEpisode
from robotstack.data.source import Source
from robotstack.data.writer import EpisodeWriter, FrameSpool, encode_info, store_fingerprint
from robotstack.datatools.writers.staging import write_dataset


@dataclasses.dataclass(frozen=True)
class NativeWriter:
    folder: Path
    lossless: bool = False

    def write(self, number: int, episode: Episode, rows: range | None = None) -> None:
        if (path := episode_path(self.folder, number)).exists():
            return
        if not isinstance(episode, NativeEpisode):
            with EpisodeWriter(path, spec_of(episode), lossless=self.lossless) as writer:
                writer.add_episode(episode, rows)
                writer.save(episode.info)
        elif rows:
            _copy_rows(episode, rows, path)
        else:
            _copy_file(episode, path)

    def losses(self, episode: Episode) -> Iterator[str]:
        if isinstance(episode, NativeEpisode):
            yield "robotstack's own episodes are copied, with their frames as they are."
        elif episode.cameras and not self.lossless:
            yield "Frames become JPEG. `data convert --lossless` keeps them exactly."


def copy_episodes(
    episodes: Mapping[int, Episode],
    sources: Sequence[Source],
    out: str | Path,
    settings: Mapping[str, Any],
    rows: Mapping[int, range] | None = None,
    lossless: bool = False,
) -> None:
    """Write a folder of these episodes, or of these rows of each. A file that can stand alone is copied."""
    losses: list[str] = []

    def fill(stage: Path) -> None:
        writer = NativeWriter(stage, lossless)
        with progress("Copying", len(episodes)) as advance:
            for number, episode in episodes.items():
                if rows or (isinstance(episode, MappedEpisode) and not episode.self_contained):
                    writer.write(number, episode, rows[number] if rows else None)
                    losses.extend(writer.losses(episode) if isinstance(episode, MappedEpisode) else ())
                elif not (path := episode_path(stage, number)).exists():
                    _copy_file(episode, path)
                advance()

    write_dataset(out, [source.path for source in sources], settings, fill)
    for remark in dict.fromkeys([*(remark for source in sources for remark in source.remarks()), *losses]):
        notify(remark)


def _copy_file(episode: Episode, path: Path) -> None:
    """Copy the file. One of our own takes the `info` that the episode has been given since it was opened."""
    with atomic_path(path) as partial:
        shutil.copyfile(episode.path, partial)
        if isinstance(episode, NativeEpisode) and episode.info != open_episode(partial).info:
            with write_hdf5(partial, "r+") as file:
                file.attrs["info"] = encode_info(episode.info)


def _copy_rows(episode: NativeEpisode, rows: range, path: Path) -> None:
    """Copy these rows, and make the next the final observation. Frames keep their capture times."""
    episode.verify()  # or damage would pass into a file with a new and valid fingerprint
    with atomic_path(path) as partial, h5py.File(episode.path) as source:
        with write_hdf5(partial) as file:
            file.attrs.update({**source.attrs, "info": encode_info(episode.info)})
            for name in (name for name in COLUMNS if column_path(name) in source):
                column = source[column_path(name)]
                file[column_path(name)] = column[rows.start : rows.stop]
                if name in OBSERVED and rows.stop < len(episode):
                    file[f"final/{name}"] = column[rows.stop : rows.stop + 1]
                elif f"final/{name}" in source:
                    file[f"final/{name}"] = source[f"final/{name}"][:]
            for camera, size in episode.image_sizes.items():
                group = source[f"frames/{camera}"]
                wanted = np.append(group["index"], group.attrs["final"])[rows.start : rows.stop + 1]
                times, renumbered = group["time"][:], {NO_FRAME: NO_FRAME}
                with closing(FrameSpool(path.parent, group.attrs["encoding"], size)) as spool:
                    for number in np.unique(wanted[wanted != NO_FRAME]).tolist():
                        renumbered[number] = spool.append(episode.stored_frame(camera, number), times[number])
                    *index, final = (renumbered[number] for number in wanted.tolist())
                    spool.store(file.create_group(group.name), index, final)
        store_fingerprint(partial)
