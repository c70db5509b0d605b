"""Copies a dataset without the rows in which the robot waits, at the start and the end of each episode."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from robotstack.core.errors import require_at_least
from robotstack.core.progress import notify, progress, warn
from robotstack.core.robot import Observation
from robotstack.data.array_episode import ArrayEpisode, FrameReader, described
from robotstack.data.dataset import episode_path
from robotstack.data.episode import Episode, EpisodeInfo
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.hdf5_episode import OBSERVED
from robotstack.data.native import NativeEpisode
from robotstack.data.native_rows import FIRST_ROW_NOTE, copy_rows
from robotstack.data.source import open_source
from robotstack.data.staging import write_dataset
from robotstack.datatools.motion import IDLE_TOLERANCE, moving_rows, poses
from robotstack.datatools.selection import NativeWriter


@dataclass(frozen=True)
class Cut:
    file: str
    rows: range
    """Those that are kept."""
    start_seconds: float
    end_seconds: float


def trim_dataset(
    folder: str | Path,
    out: str | Path | None,
    *,
    tolerance: float = IDLE_TOLERANCE,
    keep_before: float = 0.2,
    keep_after: float = 0.5,
    lossless: bool = False,
    mapping: MappingLike = None,
) -> list[Cut]:
    """The arguments are those of `robotstack data trim`. Without `out`, nothing is written."""
    require_at_least(0, tolerance=tolerance, keep_before=keep_before, keep_after=keep_after)
    source = open_source(folder, mapping)
    episodes = {number: entry.open() for number, entry in source.numbered().items()}
    source.require_mapping_used(source.first().rate_hz)
    source.require_settled("colours", "units", "rate")
    cuts = [_cut(episode, tolerance, keep_before, keep_after) for episode in episodes.values()]
    losses: dict[str, None] = {}

    def fill(stage: Path) -> None:
        writer = NativeWriter(stage, lossless)
        with progress("Trimming", len(cuts)) as advance:
            for (number, episode), cut in zip(episodes.items(), cuts, strict=True):
                if not isinstance(episode, NativeEpisode):
                    writer.write(number, _rows_of(episode, cut.rows))
                    losses.update(dict.fromkeys(writer.losses(episode)))
                elif not (path := episode_path(stage, number)).exists():
                    copy_rows(episode, cut.rows, path, _info(episode, cut.rows))
                advance()

    if out is not None:
        kept = {cut.file: [cut.rows.start, cut.rows.stop] for cut in cuts}
        settings = {"trimmed_to": kept, "lossless": lossless, "mapping": repr(mapping)}
        write_dataset(Path(out).expanduser(), [source.path], settings, fill)
    for remark in (*source.remarks(), *losses):
        notify(remark)
    return cuts


def _cut(episode: Episode, tolerance: float, keep_before: float, keep_after: float) -> Cut:
    length, rate = len(episode), episode.rate_hz
    if not (moving := moving_rows(poses(episode)[0], tolerance)):
        warn(f"{episode.name} never moves, and is kept whole. `data select --drop` leaves it out.")
        return Cut(episode.name, range(length), 0.0, 0.0)
    # An object may go on moving after the robot has stopped, and only then decide the outcome.
    flags = episode.step_success
    decided = 0 if flags is None else np.flatnonzero(np.diff(flags, prepend=flags[0])).max(initial=-1) + 1
    start = int(max(0, moving.start - np.round(keep_before * rate)))
    stop = int(min(length, max(moving.stop, decided) + np.round(keep_after * rate)))
    framed = episode.frame_rows  # a policy starts from the first row, so that one must have its frames
    start = int(framed[framed <= start].max(initial=0))
    stop = max(stop, int(framed[0]) + 1) if len(framed) else stop
    return Cut(episode.name, range(start, stop), start / rate, (length - stop) / rate)


def _info(episode: Episode, rows: range) -> EpisodeInfo:
    info = described(episode)
    first = info.notes.get(FIRST_ROW_NOTE, 0) + rows.start
    return dataclasses.replace(info, notes=info.notes | ({FIRST_ROW_NOTE: first} if first else {}))


def _rows_of(episode: Episode, rows: range) -> ArrayEpisode:
    """Of another tool's episode, which has frames on every row."""
    columns = episode.all_columns()

    def frame(camera: str, row: int) -> np.ndarray:
        return episode.image(camera, rows.start + row)

    def last() -> Observation | None:
        if rows.stop == len(episode):
            return episode.final
        seen = {name: columns[name][rows.stop] for name in OBSERVED if name in columns}
        return Observation(**seen, images={camera: frame(camera, len(rows)) for camera in episode.cameras})

    views = {name: FrameReader(size, partial(frame, name)) for name, size in episode.image_sizes.items()}
    kept = {name: values[rows.start : rows.stop] for name, values in columns.items()}
    return ArrayEpisode(episode.path, _info(episode, rows), kept, views, last=last)
