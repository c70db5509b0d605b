"""This module holds an episode as its file has it: named arrays and attributes, with no meaning attached."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.files import MAX_JSON_BYTES, require_fetched
from robotstack.core.messages import RobotstackError

Array = Any
"""Anything with `shape`, `dtype`, `len`, and indexing by a row or by a slice of rows."""

MAX_ROWS, MAX_WIDTH, MAX_CAMERAS = 1_000_000, 100_000, 64
MAX_READ_BYTES = 512_000_000
"""The most that one array of numbers, one frame or one compressed chunk may take in memory."""
MAX_CACHED_BYTES = 32_000_000
JPEG_START, PNG_START = b"\xff\xd8\xff", b"\x89PNG"
_SHORTEST_IMAGE = 60  # bytes
_NOT_COLOUR = re.compile(r"depth|segment|(?<![a-z])(seg|mask|normals?)(?![a-z])|^next_obs", re.IGNORECASE)
_SELECTION = re.compile(r"(.+)\[(-?\d*)(:?)(-?\d*|[^\]]+)\]")


class UnreadableEpisode(RobotstackError):
    """The fault lies in one episode, so the others of its dataset may be sound."""


@contextmanager
def damage_reported(path: Path, part: str = "", also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn what h5py raises for a broken file, and `also` these errors, into a message that names it."""
    kinds: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, TypeError, RuntimeError, *also)
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        reason = os.strerror(error.errno or 0)
        raise UnreadableEpisode(f"Cannot read {path}: {reason}. Check the path.") from error
    except kinds as error:
        require_fetched(path, UnreadableEpisode)
        reason = part + str(error).partition("\n")[0]
        advice = "Restore it from a copy, or move it out of the folder."
        raise UnreadableEpisode(f"{path} is damaged or incomplete: {reason}. {advice}") from error


@contextmanager
def failed_write_reported(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise RobotstackError(f"Cannot write {path}: {reason}. Free some disk space, {advice}.") from error


def require_limits(rows: int, cameras: int) -> None:
    """Raise ValueError, as `require_finite` does too, so that the caller can name the file."""
    if not 1 <= rows <= MAX_ROWS:
        raise ValueError(f"it claims {rows:,} rows, and an episode has 1 to {MAX_ROWS:,}")
    if cameras > MAX_CAMERAS:
        raise ValueError(f"it claims {cameras} cameras, and the limit is {MAX_CAMERAS}")


def require_equal_lengths(lengths: Mapping[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"/{key} has {count} rows" for key, count in lengths.items())
        raise ValueError(
            f"its arrays differ in length: {counts}. If they start together, --trim cuts them to the shortest"
        )


def require_finite(label: object, values: Array) -> None:
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not finite.all():
        raise ValueError(f"it has NaN or infinity in {label}, first at row {finite.argmin()}")


@dataclass(frozen=True)
class RawEpisode:
    path: Path
    part: str
    """The place in the file, such as `data/demo_3`. It is empty if the episode has the file to itself."""
    arrays: dict[str, Array]
    attributes: dict[str, Any] = field(default_factory=dict)
    column_names: dict[str, list[str]] = field(default_factory=dict)
    """The names of each array's columns, where the file stores them."""
    exported_info: dict[str, Any] | None = None
    """The `EpisodeInfo` that our own export keeps beside an episode, as plain data."""
    detach: Callable[[Array], Array] = lambda array: array
    """A function that gives an array which can still be read once the file is closed."""
    sidecar: Path | None = None
    """Another file that some of the attributes come from."""

    @property
    def label(self) -> str:
        return f"{self.path} ({self.part})" if self.part else str(self.path)

    def with_sidecar(self, pattern: str) -> "RawEpisode":
        path = self.path.absolute().parent / pattern.format(self.path.stem)
        if not path.is_file() or path.stat().st_size > MAX_JSON_BYTES:
            return self
        with damage_reported(path):
            content = json.loads(path.read_text(encoding="utf-8-sig"))
        attributes = flattened(content) if isinstance(content, dict) else {"task": content}
        return replace(self, attributes=attributes | self.attributes, sidecar=path)

    def find(self, pattern: str) -> dict[str, str]:
        """Return the arrays that match, each with the text that `*` stood for. `a|b` falls back on `b`."""
        if (literal := pattern.lstrip("/")) in self.arrays:
            return {literal: ""}
        for alternative in pattern.split("|"):
            if found := matching(alternative.lstrip("/"), self.arrays):
                return found
        return {}

    def select(self, pattern: str) -> tuple[dict[str, str], slice]:
        """Return the arrays and the columns that `name`, `name[3]` or `name[2:5]` stands for.

        An array's name in place of the end stands for that array's width.
        """
        if (found := self.find(pattern)) or not (parts := _SELECTION.fullmatch(pattern)):
            return found, slice(None)
        name, start, colon, end = parts.groups()
        if end in self.arrays:
            end = str(self.arrays[end].shape[-1])
        if not re.fullmatch(r"(-?\d+)?", start + end if not colon else end) or start == "-":
            return {}, slice(None)
        if not colon:
            return self.find(name), slice(int(start or 0), int(start or 0) + 1 or None)
        return self.find(name), slice(int(start) if start else None, int(end) if end else None)

    def selected(self, patterns: Iterable[str] | None) -> set[str]:
        return {key for pattern in patterns or () for key in self.select(pattern)[0]}

    def is_colour_camera(self, key: str) -> bool:
        array = self.arrays[key]
        if _NOT_COLOUR.search(key) or not array.shape or not len(array):
            return False
        if not is_encoded(array):
            if len(array.shape) != 4 or array.dtype.kind not in "uif":
                return False
            # A camera's poses, as 3 x 4 or 4 x 4 matrices, are no frames.
            _, first, middle, last = array.shape
            return not 0 < middle <= 4 and (last in (3, 4) or first in (3, 4))
        try:
            rows = self.detach(array)
        except ValueError:  # it was never filled
            return False
        return any(_is_colour_image(row_bytes(rows[row])) for row in (0, len(rows) - 1))

    def value(self, pattern: str) -> Any:
        """Return the attribute of this name, or else the first value of such an array, or else None."""
        for name in pattern.split("|"):
            value = self.attributes.get(name)
            if (array := self.arrays.get(name)) is not None:
                with suppress(ValueError):  # it was never filled
                    value = self.detach(array)[:1] if array.shape else array[()]
            if (value := _plain(value)) not in (None, ""):
                return value
        return None


Opener = Callable[[], AbstractContextManager[RawEpisode]]
"""A function that opens one episode, whose arrays can be read until the block ends."""


class Table:
    """A table is the numbers of some arrays, side by side. Making one raises ValueError for other content."""

    def __init__(self, raw: RawEpisode, patterns: Iterable[str] | None) -> None:
        self._parts: list[tuple[str, Array, slice]] = []
        self._stored_names: dict[str, list[str]] = {}
        for pattern in patterns or ():
            found, columns = raw.select(pattern)
            for key in found:
                if not is_table(array := raw.arrays[key]):
                    raise ValueError(
                        f"/{key} is {array.dtype} {array.shape}, which is not an array of numbers by row"
                    )
                if columns != slice(None) and not _columns(array)[columns]:
                    raise ValueError(f"{pattern} takes no column of an array of the shape {array.shape}")
                names = raw.column_names.get(key)
                if names and len(set(names)) == len(names) == len(_columns(array)):
                    self._stored_names[key] = names
                self._parts.append((key, raw.detach(array), columns))
        self.lengths = {key: len(array) for key, array, _ in self._parts}
        self.rows = min(self.lengths.values(), default=0)
        self.width = sum(len(_columns(array)[columns]) for _, array, columns in self._parts)

    def __str__(self) -> str:
        return " and ".join(f"/{key}" for key in self.lengths)

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [array[start:stop].reshape(stop - start, -1)[:, columns] for _, array, columns in self._parts]
        return np.hstack([np.empty((stop - start, 0)), *parts], dtype=np.float64)

    def names(self) -> tuple[str, ...]:
        """Return the columns' names in the file, or else their arrays'. One array alone gives no names."""
        if len(self._parts) == 1 and not self._stored_names:
            return ()
        for label in (lambda key: key.rpartition("/")[2], lambda key: key.replace("/", "_")):
            names = [
                self._stored_names[key][number] if key in self._stored_names else f"{label(key)}_{number}"
                for key, array, columns in self._parts
                for number in _columns(array)[columns]
            ]
            if len(set(names)) == len(names):
                return tuple(names)
        return ()


def _columns(array: Array) -> range:
    return range(math.prod(array.shape[1:]))


def is_table(array: Array) -> bool:
    return bool(array.shape) and array.dtype.kind in "biuf" and math.prod(array.shape[1:]) <= MAX_WIDTH


def is_encoded(array: Array) -> bool:
    """Return whether the array's rows could be the bytes of JPEG or PNG files."""
    if len(array.shape) == 1:
        return array.dtype.kind in "OSV"
    return len(array.shape) == 2 and array.dtype == np.uint8 and array.shape[1] >= _SHORTEST_IMAGE


def row_bytes(row: Any) -> bytes:
    return row.tobytes() if isinstance(row, np.ndarray | np.void) else row if isinstance(row, bytes) else b""


def _is_colour_image(data: bytes) -> bool:
    """Depth is stored as a PNG in grey, whose colour type is 0 or 4."""
    return data.startswith(JPEG_START) or (data.startswith(PNG_START) and data[25:26] not in b"\0\4")


def matching(pattern: str, names: Iterable[str]) -> dict[str, str]:
    """Return the names that match, where `*` stands for any text without a slash, and `**` for any text."""
    expression = re.escape(pattern).replace(r"\*\*", "(.+)").replace(r"\*", "([^/]*)")
    matches = (re.fullmatch(expression, name) for name in names)
    return {match[0]: "_".join(match.groups()) for match in matches if match}


def flattened(values: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    """Unnest tables, and those written as JSON text, into names such as `env_args.env_name`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, str | bytes):
            with suppress(ValueError, RecursionError):
                value = table if isinstance(table := json.loads(value), dict) else value
        if isinstance(value, Mapping):
            flat |= {f"{name}{separator}{key}": inner for key, inner in flattened(value, separator).items()}
        else:
            flat[str(name)] = value
    return flat


def natural_order(name: object) -> list[str | int]:
    """Return a key that sorts `demo_2` before `demo_10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return _plain(value[0]) if value else None
    return value.decode(errors="replace") if isinstance(value, bytes) else value
