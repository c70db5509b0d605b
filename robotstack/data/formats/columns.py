"""A table of numbers that is made of one array, or of several side by side."""

import math
import re
from dataclasses import dataclass

import numpy as np

from robotstack.data.formats.mapping import Keys
from robotstack.data.formats.raw import Array, RawEpisode
from robotstack.data.hdf5_episode import MAX_WIDTH

_SELECTION = re.compile(r"(.+)\[(-?\d*)(:?)(-?\d*|[^\]]+)\]")


def select(raw: RawEpisode, pattern: str) -> tuple[dict[str, str], slice]:
    """The arrays and the columns that `name`, `name[3]` or `name[2:5]` stands for.

    An array's name in place of the end stands for that array's width.
    """
    if (found := raw.find(pattern)) or not (parts := _SELECTION.fullmatch(pattern)):
        return found, slice(None)
    name, start, colon, end = parts.groups()
    if end in raw.arrays:
        end = str(raw.arrays[end].shape[-1])
    if not re.fullmatch(r"(-?\d+)?", start + end if not colon else end) or start == "-":
        return {}, slice(None)
    if not colon:
        return raw.find(name), slice(int(start or 0), int(start or 0) + 1 or None)
    return raw.find(name), slice(int(start) if start else None, int(end) if end else None)


def is_table(array: Array) -> bool:
    return bool(array.shape) and array.dtype.kind in "biuf" and math.prod(array.shape[1:]) <= MAX_WIDTH


@dataclass(frozen=True)
class _Part:
    key: str
    array: Array
    columns: slice
    names: list[str]
    """As the file stores them; empty if it does not."""

    @property
    def numbers(self) -> range:
        return range(math.prod(self.array.shape[1:]))[self.columns]


class Table:
    """Making one raises ValueError if an array is no table of numbers."""

    def __init__(self, raw: RawEpisode, keys: Keys) -> None:
        self._parts = []
        for pattern in keys:
            found, columns = select(raw, pattern)
            for key in found:
                if not is_table(array := raw.arrays[key]):
                    raise ValueError(
                        f"/{key} is {array.dtype} {array.shape}, which is not an array of numbers by row"
                    )
                if columns != slice(None) and not range(math.prod(array.shape[1:]))[columns]:
                    raise ValueError(f"{pattern} takes no column of an array of the shape {array.shape}")
                names = raw.column_names.get(key, [])
                complete = len(set(names)) == len(names) == math.prod(array.shape[1:])
                self._parts.append(_Part(key, raw.detach(array), columns, names if complete else []))
        self.lengths = {part.key: len(part.array) for part in self._parts}
        self.width = sum(len(part.numbers) for part in self._parts)

    def __str__(self) -> str:
        return " and ".join(f"/{key}" for key in self.lengths)

    def read(self, start: int, stop: int) -> np.ndarray:
        """These rows, as float64."""
        parts = [part.array[start:stop].reshape(stop - start, -1)[:, part.columns] for part in self._parts]
        return np.hstack([np.empty((stop - start, 0)), *parts], dtype=np.float64)

    def names(self) -> tuple[str, ...] | None:
        """The columns' names in the file, or else those of their arrays; None for one array without names."""
        if len(self._parts) == 1 and not self._parts[0].names:
            return None
        for label in (lambda key: key.rpartition("/")[2], lambda key: key.replace("/", "_")):
            names = [
                part.names[number] if part.names else f"{label(part.key)}_{number}"
                for part in self._parts
                for number in part.numbers
            ]
            if len(set(names)) == len(names):
                return tuple(names)
        return None
