"""This module reads part of an MP4 file as an array of frames."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from robotstack.data.formats.raw import damage_reported
from robotstack.data.video import TO_RGB


class VideoHeader(NamedTuple):
    frames: int
    """0 where the file does not count them."""
    rate_hz: float
    seconds: float
    """When its last frame ends. Infinite where the file does not say."""
    size: tuple[int, int]


def video_header(path: Path) -> VideoHeader:
    with _opened(path) as (_, stream):
        rate = float(stream.guessed_rate or 0)
        end = float(((stream.start_time or 0) + stream.duration) * stream.time_base) if stream.duration else 0
        seconds = max(end, stream.frames / rate if rate else 0) or np.inf
        return VideoHeader(stream.frames, rate, seconds, (stream.height, stream.width))


@dataclass(frozen=True)
class Video:
    """Row n is the frame at `start` + n / `rate_hz` seconds of the file.

    It keeps nothing open, so it pickles. Rows in order are the quickest.
    """

    path: Path
    rate_hz: float
    shape: tuple[int, ...]
    start: float = 0.0
    dtype = np.dtype(np.uint8)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> np.ndarray:
        with damage_reported(self.path):
            waiting = _waiting_decoder(self, self.path.stat().st_mtime_ns, os.getpid(), threading.get_ident())
        decoder = waiting.get(row) or self._frames_from(row)
        waiting.clear()  # a decoder that fails is spent
        image = next(decoder)
        waiting[row + 1] = decoder
        return image

    def _frames_from(self, row: int) -> Iterator[np.ndarray]:
        with _opened(self.path) as (container, stream):
            # A video may have several frames for each row, of which only one is at the row's time.
            early = 0.5 * min(1, self.rate_hz / float(stream.guessed_rate or self.rate_hz))
            container.seek(int((self.start + row / self.rate_hz) / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                late = (frame.time - self.start) * self.rate_hz - row  # in rows
                if late > 0.5 or frame.is_corrupt:
                    break
                if late > -early:
                    yield frame.reformat(format="rgb24", interpolation=TO_RGB).to_ndarray()
                    row += 1
            raise ValueError(f"it has no frame at {self.start + row / self.rate_hz:.3f} s, for row {row}")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    with damage_reported(path), path.open("rb") as file:
        try:
            # Naming the format keeps out playlists, which would open other files.
            with av.open(file, "r", format="mp4") as container:
                yield container, container.streams.video[0]
        except (av.FFmpegError, IndexError) as error:
            raise ValueError(f"it is not a whole video ({getattr(error, 'strerror', error)})") from error


@lru_cache(16)
def _waiting_decoder(video: Video, modified: int, pid: int, thread: int) -> dict[int, Iterator[np.ndarray]]:
    """A decoder waits here under its next row. It keeps its place, so no two threads may share one."""
    return {}
