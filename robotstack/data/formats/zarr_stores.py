"""This module opens a Zarr store that nobody has vouched for, as a folder or zipped."""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zarr
from imagecodecs.numcodecs import register_codecs
from zarr.storage import LocalStore, StorePath, WrapperStore, ZipStore

from robotstack.core.files import MAX_JSON_BYTES, require_fetched
from robotstack.core.messages import RobotstackError
from robotstack.data.formats.evidence import find_clock
from robotstack.data.formats.presets import ZARR_MARK
from robotstack.data.formats.raw import (
    MAX_CACHED_BYTES,
    MAX_READ_BYTES,
    Array,
    Opener,
    RawEpisode,
    UnreadableEpisode,
    damage_reported,
    flattened,
)
from robotstack.data.formats.videos import Video, video_header

_METADATA = (".zgroup", ".zarray", ".zattrs", "zarr.json")
_IMAGE_CODECS = tuple(f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp"))
_PLAIN_CODECS = {
    *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "crc32", "crc32c", "adler32", "fletcher32"),
    *("bytes", "transpose", "shuffle", "delta", "quantize", "bitround", "sharding_indexed", "vlen-utf8"),
    "vlen-bytes",
}
"""These only decode data. A store can name any codec that is installed, and `pickle` would run its code."""
_reading = partial(damage_reported, also=(zipfile.BadZipFile, zlib.error, EOFError, AttributeError))


def open_store(path: Path) -> RawEpisode:
    """Return all of the store's arrays. None is read yet."""
    path = path.absolute()
    with _reading(path):
        documents = dict(_documents(path))
        folders = {name.parent for name in documents}
        roots = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
        if len(roots) != 1:
            fix = (
                "Unpack it, and give the dataset in it."
                if path.is_file()
                else "Copy it again, with its hidden files."
            )
            raise RobotstackError(f"{path} holds {len(roots)} Zarr stores, and not one. {fix}")
        arrays = {
            str(name.parent.relative_to(roots[0])): _ZarrArray.described(path, str(name.parent), about)
            for name, about in sorted(documents.items())
            if name.name == ".zarray" or (name.name == "zarr.json" and about["node_type"] == "array")
        }
        attributes = documents.get(roots[0] / "zarr.json", {}).get("attributes", {})
        attributes = flattened(documents.get(roots[0] / ".zattrs", attributes))
    return RawEpisode(path, "", arrays, attributes | {ZARR_MARK: True}, detach=_vetted)


@contextmanager
def with_videos(opener: Opener, number: int) -> Iterator[RawEpisode]:
    """Diffusion Policy's real robot keeps its frames beside the store, in videos/EPISODE/CAMERA.mp4."""
    with opener() as raw:
        videos, arrays = {}, raw.arrays
        if raw.path.name == "replay_buffer.zarr" and "data/timestamp" in arrays:
            rows = len(arrays["data/timestamp"])
            clock = find_clock(raw, rows, ["data/timestamp"])
            for path in sorted(raw.path.with_name("videos").glob(f"{number}/[!.]*.mp4")) if clock else ():
                assert clock
                header, rate = video_header(path), 1 / float(np.median(clock.gaps))
                # The cameras go on after the last row, and have several frames for each.
                held = math.ceil(min(rows, header.seconds * rate - 0.01))
                videos[f"data/camera_{path.stem}"] = Video(path, rate, (held, *header.size, 3))
        yield replace(raw, arrays=videos | arrays)


def _documents(path: Path) -> Iterator[tuple[PurePosixPath, dict[str, Any]]]:
    """Yield each file of metadata. zarr is not asked to, since it would load every codec that they name."""

    def parsed(name: str, size: int, read: Any) -> tuple[PurePosixPath, dict[str, Any]]:
        if size > MAX_JSON_BYTES:
            raise ValueError(f"{name} is over the limit of 64 MB")
        require_fetched(path / name)
        return PurePosixPath(name), dict(json.loads(read()))

    if path.is_file():
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if PurePosixPath(name := member.filename).name in _METADATA:
                    yield parsed(name, member.file_size, partial(archive.read, member))
        return
    for folder, inner, names in os.walk(path):
        if ".zarray" in names:
            inner.clear()  # they hold only chunks
        for file in (Path(folder, name) for name in _METADATA if name in names):
            yield parsed(file.relative_to(path).as_posix(), file.stat().st_size, file.read_bytes)


@dataclass(frozen=True)
class _ZarrArray:
    """This array keeps nothing open, so it pickles and survives a fork."""

    store: Path
    key: str
    metadata: str
    """As JSON. zarr is given this text, and never reads the store's own."""
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]
    refused_codecs: tuple[str, ...]
    modified: int

    @classmethod
    def described(cls, store: Path, key: str, about: dict[str, Any]) -> "_ZarrArray":
        if about["zarr_format"] == 2:
            codecs = [codec for codec in [about["compressor"], *(about.get("filters") or ())] if codec]
            names, kind, chunks = [codec["id"] for codec in codecs], about["dtype"], about["chunks"]
            if (compressor := about["compressor"]) and compressor["id"] in _IMAGE_CODECS:
                # The others are settings of the encoder, whose names have changed since UMI copied it.
                about = about | {"compressor": {k: v for k, v in compressor.items() if k in ("id", "planar")}}
        else:
            names, kind = list(_codec_names(about["codecs"])), about["data_type"]
            chunks = about["chunk_grid"]["configuration"]["chunk_shape"]
        refused = tuple(str(name) for name in names if name not in (*_PLAIN_CODECS, *_IMAGE_CODECS))
        shape, chunks = (tuple(map(int, sizes)) for sizes in (about["shape"], chunks))
        if min(shape, default=0) < 0 or min(chunks, default=1) < 1 or len(shape) != len(chunks):
            raise ValueError(f"{key} claims the shape {shape}, in chunks of {chunks}")
        dtype = np.dtype(kind if isinstance(kind, str) and kind != "string" else object)
        return cls(store, key, json.dumps(about), shape, dtype, chunks, refused, store.stat().st_mtime_ns)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if not self.shape:
            return None  # a single value, which no mapping needs
        if not isinstance(rows, slice):
            return self[rows : rows + 1][0]
        start, stop, _ = rows.indices(len(self))
        first, row_bytes = start - start % self.chunks[0], math.prod(self.shape[1:]) * self.dtype.itemsize
        with _reading(self.store, f"{self.key}: "):
            if max((stop - start) * row_bytes, math.prod(self.chunks) * self.dtype.itemsize) > MAX_READ_BYTES:
                raise ValueError(f"it claims over {MAX_READ_BYTES / 1e6:.0f} MB in one piece")
            if stop - first > self.chunks[0] or self.chunks[0] * row_bytes > MAX_CACHED_BYTES:
                return _opened(self, os.getpid())[start:stop]
            # A chunk is decoded whole, so its other rows come free.
            return _chunk_rows(self, first)[start - first : stop - first].copy()


def _vetted(array: Array) -> Array:
    """Only an array that is read is refused for its codec, so a store's other content does no harm."""
    if isinstance(array, _ZarrArray) and array.refused_codecs:
        raise ValueError(
            f"/{array.key} is stored with the codec {array.refused_codecs[0]}, which could run code, and was "
            "not decoded. Save it again with Blosc"
        )
    return array


def _codec_names(codecs: list[Any]) -> Iterator[str]:
    """In version 3, a shard has codecs within it."""
    for entry in codecs:
        codec: dict[str, Any] = {"name": entry} if isinstance(entry, str) else entry
        yield codec["name"].removeprefix("numcodecs.")
        for part in "codecs", "index_codecs":
            yield from _codec_names(codec.get("configuration", {}).get(part, []))


class _WholeStore(WrapperStore[Any]):
    """zarr fills an absent chunk with zeros, so half of a download would pass for black frames."""

    def __init__(self, path: Path) -> None:
        super().__init__(ZipStore(path) if path.is_file() else LocalStore(path, read_only=True))
        self._path = path

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        require_fetched(self._path / key, UnreadableEpisode)
        await self._ensure_open()  # which a ZipStore does not do for itself
        if (content := await super().get(key, prototype, byte_range)) is None:
            raise UnreadableEpisode(
                f"{self._path} lacks the chunk {key}. Download or copy it again. If its writer left out "
                "chunks that are all zeros, save it again with write_empty_chunks=True."
            )
        return content


@lru_cache(4)
def _store(path: Path, modified: int, pid: int) -> _WholeStore:
    """A zip's directory takes long to read, and its open file cannot be shared with a fork."""
    register_codecs(_IMAGE_CODECS, verbose=False)
    return _WholeStore(path)


@lru_cache(64)
def _opened(array: _ZarrArray, pid: int) -> Any:
    place = StorePath(_store(array.store, array.modified, pid), array.key)
    return zarr.Array.from_dict(place, json.loads(_vetted(array).metadata))


@lru_cache(16)
def _chunk_rows(array: _ZarrArray, first: int) -> np.ndarray:
    return _opened(array, os.getpid())[first : first + array.chunks[0]]
