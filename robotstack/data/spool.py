"""One camera's frames while an episode is being recorded."""

import tempfile
from pathlib import Path

import h5py
import numpy as np

from robotstack.core.robot import ImageSize

_COPY_BYTES = 4 << 20


class FrameSpool:
    """Keeps encoded frames in a file with no name, which a crash cannot leave behind.

    Once their total size is known they become one contiguous dataset, where any frame is a single read.
    """

    def __init__(self, folder: Path, encoding: str, size: ImageSize) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by `close`)
        self._attributes = {"encoding": encoding, "height": size[0], "width": size[1]}
        self._offsets = [0]
        self._times: list[float] = []
        self.numbers: dict[float, int] = {}
        """The latest frame with each capture time."""

    def append(self, data: bytes, time: float) -> int:
        self._file.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        self.numbers[time] = len(self._times)
        self._times.append(time)
        return self.numbers[time]

    def store(self, group: h5py.Group, index: list[int], final: int) -> None:
        group.attrs.update(self._attributes | {"final": final})
        group["index"] = np.array(index, np.int64)
        group["offsets"] = np.array(self._offsets, np.int64)
        group["time"] = np.array(self._times, np.float64)
        data = group.create_dataset("data", (self._offsets[-1],), np.uint8)
        self._file.seek(0)
        for start in range(0, len(data), _COPY_BYTES):
            data[start : start + _COPY_BYTES] = np.frombuffer(self._file.read(_COPY_BYTES), np.uint8)

    def close(self) -> None:
        self._file.raw.close()  # without flushing, which would fail again on a full disk
