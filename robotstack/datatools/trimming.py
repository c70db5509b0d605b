"""This module copies a dataset without the rows in which the robot waits, at each episode's start and end."""

import dataclasses
from pathlib import Path
from typing import Annotated

import numpy as np
import tyro

from robotstack.core.config import NonNegative, bounded
from robotstack.core.messages import warn
from robotstack.data.episode import FIRST_ROW_NOTE, Episode
from robotstack.data.formats.mapping import DatasetMapping, MappingLike
from robotstack.data.motion import Motion
from robotstack.data.source import open_source
from robotstack.datatools.writers.native import copy_episodes

_STORED_ORDER = """preset files episode_groups episode_ends action qpos cameras applied_action qvel effort
base_action state reward success time rate units keep_units colours orientation actions action_offset trim
joint_names action_names gripper_action task task_key intervention"""


@dataclasses.dataclass(frozen=True)
class Cut:
    file: str
    rows: range
    """The rows that are kept."""
    start_seconds: float
    end_seconds: float


@bounded
def trim_dataset(
    folder: str | Path,
    out: str | Path | None = None,
    *,
    tolerance: NonNegative | None = None,
    keep_before: NonNegative = 0.2,
    keep_after: NonNegative = 0.5,
    lossless: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
    mapping: MappingLike = None,
) -> list[Cut]:
    """Copy a dataset without the idle rows at the start and the end of each episode.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's. It is not changed.
        out: A new or empty folder. Without one, the cuts are only listed.
        tolerance: The robot is idle while it is this near its first or last pose, in the data's units.
            By default 0.02 radians, or as much in other units, and more for a joint that trembles.
        keep_before: Seconds to keep before it starts to move.
        keep_after: Seconds to keep after it has stopped.
        lossless: Store another tool's frames as PNG, and not as JPEG. Our own are copied as they are.
    """
    source = open_source(folder, mapping)
    episodes = {number: source.openers[name]() for number, name in source.numbered().items()}
    source.require_mapping_used()
    source.require_settled("colours", "units", "rate")
    cuts = {number: _cut(episode, tolerance, keep_before, keep_after) for number, episode in episodes.items()}
    if out is None:
        source.report()
        return list(cuts.values())
    for number, episode in episodes.items():
        notes = episode.info.notes
        if first := notes.get(FIRST_ROW_NOTE, 0) + cuts[number].rows.start:
            episode.info = dataclasses.replace(episode.info, notes=notes | {FIRST_ROW_NOTE: first})
    kept = {cut.file: [cut.rows.start, cut.rows.stop] for cut in cuts.values()}
    described = repr(mapping)
    if isinstance(mapping, DatasetMapping):  # a rerun compares this text, so it may not follow the class
        fields = dict.fromkeys(_STORED_ORDER.split()) | source.given.settings()
        described = f"DatasetMapping({', '.join(f'{name}={value!r}' for name, value in fields.items())})"
    settings = {"trimmed_to": kept, "lossless": lossless, "mapping": described}
    copy_episodes(episodes, [source], out, settings, {n: cut.rows for n, cut in cuts.items()}, lossless)
    return list(cuts.values())


def _cut(episode: Episode, tolerance: float | None, keep_before: float, keep_after: float) -> Cut:
    length, rate = len(episode), episode.rate_hz
    if not (moving := Motion.of(episode).moving_rows(tolerance)):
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
