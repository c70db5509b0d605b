"""This module splits a table that holds many episodes, end to end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from robotstack.core.messages import RobotstackError
from robotstack.data.formats.mapping import DatasetMapping
from robotstack.data.formats.raw import (
    Array,
    Opener,
    RawEpisode,
    Table,
    UnreadableEpisode,
    require_equal_lengths,
)


def split_table(whole: RawEpisode, reopen: Opener, mapping: DatasetMapping) -> list[Opener]:
    """Return an opener for each episode, once the boundaries prove to fit the arrays."""
    cameras = whole.selected(entry.rpartition("=")[2] for entry in mapping.cameras or ())
    try:
        lengths = Table(whole, mapping.action).lengths | Table(whole, mapping.qpos).lengths
        lengths |= {key: len(whole.arrays[key]) for key in sorted(cameras) if whole.is_colour_camera(key)}
        require_equal_lengths({} if mapping.trim else lengths)
        ends = {total := min(lengths.values())}
        for key in sorted(whole.selected(mapping.episode_ends)):
            ends.update(_ends(whole, key, range(total, max(lengths.values()) + 1)))
    except ValueError as error:
        raise RobotstackError(f"{whole.label} cannot be read: {error}.") from error
    except UnreadableEpisode as error:  # no episode of it can be told from the next
        raise RobotstackError(str(error)) from error
    stops = sorted(end for end in ends if 0 < end <= total)
    longest = np.inf if mapping.trim else total
    return [partial(_open_rows, reopen, rows, total, longest) for rows in map(range, [0, *stops], stops)]


def _ends(whole: RawEpisode, key: str, lengths: range) -> list[int]:
    """The array flags each episode's last row, or lists the rows before which they end."""
    values = Table(whole, [key]).read(0, len(whole.arrays[key])).ravel()
    if len(values) in lengths and np.isin(values, (0, 1)).all():
        return (np.flatnonzero(values) + 1).tolist()
    if not len(values) or (values % 1).any() or (np.diff(values, prepend=0) < 0).any():
        problem = "is neither a flag for each row nor a rising list of rows"
    elif values[-1] not in lengths:
        problem = f"ends the last episode after {values[-1]:.0f} rows, and the arrays have {lengths[0]}"
    else:
        return values.astype(int).tolist()
    raise ValueError(
        f"/{key} {problem}, so the episodes would be cut in the wrong places. "
        "Correct that array, or name another with --episode-ends"
    )


@contextmanager
def _open_rows(reopen: Opener, rows: range, shortest: int, longest: float) -> Iterator[RawEpisode]:
    """Arrays of another length, such as the list of ends, describe the whole table and are not cut."""
    with reopen() as whole:

        def detach(array: Array) -> Array:
            return _Rows(whole.detach(array.table), rows) if isinstance(array, _Rows) else whole.detach(array)

        arrays = {
            key: _Rows(array, rows) if array.shape and shortest <= len(array) <= longest else array
            for key, array in whole.arrays.items()
        }
        yield replace(whole, part=f"rows {rows.start} to {rows.stop - 1}", arrays=arrays, detach=detach)


@dataclass(frozen=True)
class _Rows:
    table: Array
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.table.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: int | slice) -> Any:
        own = self.rows[rows]
        return self.table[own.start : own.stop] if isinstance(own, range) else self.table[own]
