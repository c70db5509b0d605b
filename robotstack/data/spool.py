"""What an episode's writer has been given so far. It waits on disk, so an hour takes no more memory."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from robotstack.core.robot import ImageSize

_IN_MEMORY_BYTES, _COPY_BYTES = 32 << 10, 1 << 20
_RECENT_FRAMES = 256


class ArraySpool:
    """An array that grows along its first axis, in a file with no name, which a crash cannot leave behind."""

    def __init__(self, folder: Path, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> None:
        """`shape` is that of one row."""
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115 (see `close`)
        self._dtype, self.shape, self._rows = np.dtype(dtype), shape, 0
        self._row_bytes = self._dtype.itemsize * int(np.prod(shape))

    def __len__(self) -> int:
        return self._rows

    def extend(self, rows: ArrayLike) -> None:
        values = np.asarray(rows, self._dtype)
        self._file.write(values.tobytes())
        self._rows += len(values)

    def read(self) -> np.ndarray:
        self._file.seek(0)
        return np.frombuffer(self._file.read(), self._dtype).reshape(len(self), *self.shape)

    def store(self, group: h5py.Group, name: str, dtype: DTypeLike | None = None) -> None:
        """As one contiguous dataset, in which any row is a single read."""
        dataset, start = group.create_dataset(name, (len(self), *self.shape), dtype or self._dtype), 0
        for block in self._blocks():
            dataset[start : start + len(block)] = block.astype(dataset.dtype, copy=False)
            start += len(block)

    def close(self) -> None:
        with suppress(OSError):  # it flushes, which fails again on a full disk
            self._file.close()

    def _blocks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        rows = max(_COPY_BYTES // max(self._row_bytes, 1), 1)
        while block := self._file.read(rows * self._row_bytes):
            yield np.frombuffer(block, self._dtype).reshape(-1, *self.shape)


class FrameSpool:
    """One camera's encoded frames, numbered from 0."""

    def __init__(self, folder: Path, encoding: str, size: ImageSize) -> None:
        self._attributes = {"encoding": encoding, "height": size[0], "width": size[1]}
        self._data = ArraySpool(folder, np.uint8)
        self._offsets, self._times = ArraySpool(folder, np.int64), ArraySpool(folder, np.float64)
        self._offsets.extend([0])
        self._recent: dict[float, int] = {}  # numbers by capture time, oldest first
        self._forgotten_until = -np.inf  # the latest time that has left them

    def append(self, data: bytes, time: float) -> int:
        number = len(self._times)
        self._data.extend(np.frombuffer(data, np.uint8))
        self._offsets.extend([len(self._data)])
        self._times.extend([time])
        self._recent[time] = number
        if len(self._recent) > _RECENT_FRAMES:
            del self._recent[oldest := next(iter(self._recent))]
            self._forgotten_until = max(self._forgotten_until, oldest)
        return number

    def has(self, time: float) -> bool:
        """Whether a frame has this capture time."""
        return time in self._recent or (time <= self._forgotten_until and time in self._times.read())

    def numbers_at(self, times: np.ndarray) -> np.ma.MaskedArray:
        """The latest frame with each of these capture times, masked where there is none."""
        captured = self._times.read()
        order = captured.argsort(kind="stable")
        numbers = order[np.searchsorted(captured[order], times, side="right") - 1]
        return np.ma.masked_array(numbers, captured[numbers] != times)

    def store(self, group: h5py.Group, index: ArrayLike, final: int) -> None:
        group.attrs.update(self._attributes | {"final": final})
        group["index"] = np.array(index, np.int64)
        self._offsets.store(group, "offsets")
        self._times.store(group, "time")
        self._data.store(group, "data")

    def close(self) -> None:
        for spool in (self._data, self._offsets, self._times):
            spool.close()
