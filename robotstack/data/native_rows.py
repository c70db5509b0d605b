"""Copies a stretch of one of our episode files. Its frames keep their bytes and their capture times."""

from contextlib import closing
from pathlib import Path

import h5py
import numpy as np

from robotstack.core.files import atomic_path
from robotstack.data.dataset import open_episode
from robotstack.data.episode import COLUMNS, NO_FRAME, Episode, EpisodeInfo
from robotstack.data.hdf5 import write_hdf5
from robotstack.data.hdf5_episode import OBSERVED, column_path
from robotstack.data.native import NativeEpisode
from robotstack.data.spool import FrameSpool
from robotstack.data.writer import encode_info

FIRST_ROW_NOTE = "trimmed_from_row"
"""The row of the recording at which a trimmed episode begins, if that is not its first."""


def copy_rows(episode: NativeEpisode, rows: range, path: Path, info: EpisodeInfo) -> None:
    """The row that follows them becomes the final observation."""
    episode.verify()  # or damage would pass into a file with a new and valid fingerprint
    with atomic_path(path) as partial, h5py.File(episode.path) as source:
        with write_hdf5(partial) as file:
            file.attrs.update({**source.attrs, "info": encode_info(info)})
            for name in (name for name in COLUMNS if column_path(name) in source):
                column = source[column_path(name)]
                file[column_path(name)] = column[rows.start : rows.stop]
                if name in OBSERVED and rows.stop < len(episode):
                    file[f"final/{name}"] = column[rows.stop : rows.stop + 1]
                elif f"final/{name}" in source:
                    file[f"final/{name}"] = source[f"final/{name}"][:]
            for camera in episode.cameras:
                group = f"frames/{camera}"
                _copy_frames(episode, camera, rows, source[group], file.create_group(group), path.parent)
        fingerprint = Episode.fingerprint(open_episode(partial))
        with write_hdf5(partial, "r+") as file:
            file.attrs.modify("fingerprint", fingerprint)


def _copy_frames(
    episode: NativeEpisode, camera: str, rows: range, source: h5py.Group, group: h5py.Group, scratch: Path
) -> None:
    wanted = np.append(episode.frame_index(camera), source.attrs["final"])[rows.start : rows.stop + 1]
    times, renumbered = source["time"][:], {NO_FRAME: NO_FRAME}
    with closing(FrameSpool(scratch, source.attrs["encoding"], episode.image_size(camera))) as spool:
        for number in np.unique(wanted[wanted != NO_FRAME]).tolist():
            renumbered[number] = spool.append(episode.stored_frame(camera, number), times[number])
        *index, final = (renumbered[number] for number in wanted.tolist())
        spool.store(group, index, final)
