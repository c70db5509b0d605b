"""This module opens HDF5 files that nobody has vouched for, finds their episodes, and reads their arrays."""

import io
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import h5py
import numpy as np

from robotstack.core.messages import RobotstackError
from robotstack.data.formats import raw
from robotstack.data.formats.presets import EXPORT_MARK
from robotstack.data.formats.raw import (
    MAX_CACHED_BYTES,
    MAX_READ_BYTES,
    Opener,
    RawEpisode,
    UnreadableEpisode,
    damage_reported,
)

SUFFIXES = (".hdf5", ".h5", ".hdf")
_EPISODE_GROUP = re.compile(r"(?:[^/]+/)?(?:demo|traj|trajectory|episode|ep)[_-]?\d+|(?:data/)?\d+", re.I)


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for reading, and refuse one with links into other files."""
    with damage_reported(path), h5py.File(path, "r", locking=False) as file:
        link = file.id.links.visit(
            lambda name, link: None if link.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else name,
            info=True,
        )
        if link:
            raise _outside(path, "/" + link.decode(errors="replace"))
        yield file


class _DeferredErrors(io.FileIO):
    """This file hides a failed write from HDF5, which cannot close a file after one, and then crashes."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error.with_traceback(None)
            return 0


@contextmanager
def write_hdf5(path: Path, mode: Literal["w", "r+"] = "w") -> Iterator[h5py.File]:
    """Create or change a file. A full disk raises OSError once the file is closed."""
    with _DeferredErrors(path, "w+" if mode == "w" else mode) as stream:
        try:
            with h5py.File(stream, mode) as file:
                yield file
        finally:
            if stream.error:
                raise stream.error


def _outside(path: Path, name: str) -> UnreadableEpisode:
    return UnreadableEpisode(
        f"{path} keeps {name} in another file, which robotstack does not follow. Save the data in this file."
    )


def list_groups(path: Path, pattern: str | None) -> tuple[dict[str, Opener], list[str]]:
    """Return the groups that hold an episode each, if there are any, and the names of what lies outside."""
    with open_hdf5(path) as file:
        level, wanted = [file], (pattern or "").strip("/")
        for _ in range(wanted.count("/") + 1 if pattern else 2):
            level = [child for group in level for child in group.values() if isinstance(child, h5py.Group)]
            names = [group.name.lstrip("/") for group in level]
            found = raw.matching(wanted, names) if pattern else filter(_EPISODE_GROUP.fullmatch, names)
            if groups := sorted(found, key=raw.natural_order):
                break
        if pattern and not groups:
            raise RobotstackError(
                f"No group of {path} matches {pattern!r}. Its top has {', '.join(list(file)[:20])}."
            )
        ancestors = {str(parent) for group in groups for parent in PurePosixPath(group).parents}
        beside = {str(PurePosixPath(parent, name)) for parent in ancestors for name in file[parent]}
    openers: dict[str, Opener] = {group: partial(open_group, path, group) for group in groups}
    return openers, sorted(beside - ancestors - set(groups))


@contextmanager
def open_group(path: Path, group: str = "") -> Iterator[RawEpisode]:
    # `list_groups` has looked for links to other files, which takes too long to repeat for each episode.
    with damage_reported(path, f"{group}: " if group else ""), h5py.File(path, "r", locking=False) as file:
        yield raw_episode(path, file, group)


def raw_episode(path: Path, file: h5py.File, group: str = "") -> RawEpisode:
    arrays: dict[str, h5py.Dataset] = {}

    def collect(name: bytes) -> None:
        item = top.get(name)
        # A single value is read as it stands, so it may not lie in another file. An array is vetted later.
        if isinstance(item, h5py.Dataset) and (
            item.shape or not (item.external or item.is_virtual or item.shape is None)
        ):
            arrays[name.decode(errors="replace")] = item

    top = file[group or "/"]
    top.id.links.visit(collect)
    attributes: dict[str, Any] = {}
    for name in [*reversed(PurePosixPath(group).parents), PurePosixPath(group)]:
        for key in (own := file[str(name)].attrs):
            with suppress(OSError, TypeError):  # of a type that h5py cannot read
                attributes[key] = own[key]
    detach = cache(lambda dataset: StoredArray(file, dataset.name.lstrip("/"), numeric=False))
    names, info = {}, json.loads(attributes.pop(EXPORT_MARK, "null"))
    if info:
        names = {"action": info["spec"]["action_names"], "observations/qpos": info["spec"]["joint_names"]}
    return RawEpisode(path, group, arrays, raw.flattened(attributes), names, info, detach)


class StoredArray:
    """This array knows where a dataset lies, and keeps nothing open, so it pickles and survives a fork.

    Uncompressed data that is contiguous, or chunked by whole rows, is read straight from its offset,
    without h5py's global lock. Anything else goes through h5py.
    """

    def __init__(self, file: h5py.File, name: str, *, numeric: bool = True) -> None:
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset):
            raise ValueError(f"it has no /{name}")
        self.name = name
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype = dataset.dtype
        self._path = Path(file.filename).absolute()
        self._file_size = self._path.stat().st_size
        if not self.shape or (numeric and self.dtype.kind not in "biuf"):
            raise ValueError(f"/{name} is not an array of numbers")
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._block_rows, self._offsets = self._locate(dataset, plain=not file.userblock_size)

    def _locate(self, dataset: h5py.Dataset, plain: bool) -> tuple[int, np.ndarray | None]:
        """Return the rows in a block, and the offset of each block if it can be read directly."""
        layout = dataset.id.get_create_plist()
        if layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
            raise _outside(self._path, "/" + self.name)
        total = self._row_bytes * len(self)
        chunks = dataset.chunks
        if chunks:
            needed = math.prod(-(-size // chunk) for size, chunk in zip(self.shape, chunks, strict=True))
            whole = dataset.id.get_num_chunks() >= needed
            self._require_small(math.prod(chunks) * self.dtype.itemsize)
        else:
            whole = total <= min(dataset.id.get_storage_size(), self._file_size)
        if not whole:
            raise ValueError(f"/{self.name} claims the shape {self.shape}, but does not hold that much data")
        if not total or not plain or layout.get_nfilters() or self.dtype.hasobject:
            return chunks[0] if chunks else 0, None
        if not chunks:
            offset = dataset.id.get_offset()  # None for a compact dataset, which lies in its header
            return len(self), None if offset is None else np.array([offset])
        if chunks[1:] != self.shape[1:]:
            return 0, None
        offsets: dict[int, int] = {}
        dataset.id.chunk_iter(lambda chunk: offsets.update({chunk.chunk_offset[0]: chunk.byte_offset}))
        return chunks[0], np.array([offsets[row] for row in range(0, len(self), chunks[0])])

    def _require_small(self, size: int) -> None:
        if size > MAX_READ_BYTES:
            limit = f"the limit is {MAX_READ_BYTES / 1e6:.0f} MB"
            raise ValueError(f"/{self.name} claims {size / 1e6:.0f} MB in one piece, and {limit}")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> Any:
        if isinstance(rows, slice):
            return self.read(*rows.indices(len(self))[:2])
        return self.read(rows, rows + 1)[0]

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return a new array of these rows, which by default are all."""
        stop = len(self) if stop is None else stop
        with damage_reported(self._path):
            if not 0 <= start <= stop <= len(self):
                raise ValueError(f"/{self.name} has no rows {start} to {stop}")
            self._require_small((stop - start) * self._row_bytes)
            rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
            if not rows.size:
                return rows
            if (status := self._path.stat()).st_size != self._file_size:
                raise ValueError("it has changed since it was opened")
            if self._offsets is not None:
                self._fill(rows, start, self._offsets)
                return rows
            if len(rows) == 1 and 0 < self._block_rows * self._row_bytes <= MAX_CACHED_BYTES:
                # A compressed chunk is inflated whole, so the rows after this one come free.
                first = start - start % self._block_rows
                block = _h5py_rows(self._path, self.name, first, first + self._block_rows, status.st_mtime_ns)
                return block[start - first : stop - first].copy()
            return _h5py_rows.__wrapped__(self._path, self.name, start, stop, status.st_mtime_ns)

    def _fill(self, rows: np.ndarray, start: int, offsets: np.ndarray) -> None:
        with self._path.open("rb", buffering=0) as file:
            while len(rows):
                block, skipped = divmod(start, self._block_rows)
                piece, rows = rows[: self._block_rows - skipped], rows[self._block_rows - skipped :]
                offset = int(offsets[block]) + skipped * self._row_bytes
                if os.preadv(file.fileno(), [piece.data], offset) != piece.nbytes:
                    raise ValueError(f"/{self.name} is cut short")
                start += len(piece)


@lru_cache(8)
def _h5py_rows(path: Path, name: str, start: int, stop: int, modified: int) -> np.ndarray:
    with h5py.File(path, "r", locking=False) as file:
        return file[name][start:stop]
