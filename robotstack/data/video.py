"""Frames to and from MP4 files, with the codecs that PyAV's wheel carries."""

import io
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from robotstack.data.hdf5 import damage_reported


def _converted(frame: Any, pixels: str) -> Any:
    """FFmpeg's defaults would darken every frame by a level or two, and smear its colours."""
    from av.video.reformatter import Interpolation as Flags

    chroma = Flags.BICUBIC | Flags.FULL_CHR_H_INT if pixels == "rgb24" else Flags.AREA
    return frame.reformat(format=pixels, interpolation=chroma | Flags.ACCURATE_RND)


def write_video(
    file: BinaryIO, frames: Iterable[np.ndarray], rate_hz: float, pixels: str, **options: str
) -> None:
    """H.264 of uint8 RGB frames of one size. `pixels` and `options` are FFmpeg's."""
    import av

    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(rate_hz).limit_denominator(1000)
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", **options})
        stream.pix_fmt = pixels
        for index, frame in enumerate(frames):
            if index == 0:
                stream.height, stream.width = frame.shape[:2]
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
            container.mux(stream.encode(_converted(picture, pixels)))
        container.mux(stream.encode())


def encode_video(frames: Iterable[np.ndarray], rate_hz: float) -> bytes:
    """An MP4 that browsers play. An odd last row or column is cut, as they need."""
    buffer = io.BytesIO()
    even = (frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2] for frame in frames)
    write_video(buffer, even, rate_hz, "yuv420p", crf="24")
    return buffer.getvalue()


@dataclass(frozen=True)
class VideoArray:
    """One episode's frames, from `start` to `end` seconds of a file. With no `end` they are all of it.

    It keeps nothing open, so it pickles. Rows in order are the quickest.
    """

    path: Path
    rate_hz: float
    shape: tuple[int, ...]
    """As the dataset's metadata claims, until it is `measured`."""
    start: float
    end: float | None
    dtype = np.dtype(np.uint8)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> np.ndarray:
        with damage_reported(self.path):
            version = self.path.stat().st_mtime_ns
        return _reader(self, version, os.getpid(), threading.get_ident()).frame(row)

    def measured(self) -> "VideoArray":
        with _opened(self.path) as (_, stream):
            rows = stream.frames or len(self)
            if self.end is not None:
                rows = round((self.end - self.start) * self.rate_hz)
            return replace(self, shape=(rows, stream.height, stream.width, 3))


@lru_cache(16)
def _reader(video: VideoArray, version: int, process: int, thread: int) -> "VideoReader":
    """A decoder keeps its place in the file, so no two threads or processes may share one."""
    return VideoReader(video.path, video.rate_hz, video.start)


class VideoReader:
    def __init__(self, path: Path, rate_hz: float, start: float) -> None:
        self._path, self._rate, self._start = path, rate_hz, start
        self._decoding: Generator[np.ndarray, None, None] | None = None
        self._next_row = -1

    def frame(self, row: int) -> np.ndarray:
        if self._decoding is None or row != self._next_row:
            self._decoding = self._frames_from(row)
        self._next_row = -1  # a decoder that fails is spent
        image = next(self._decoding)
        self._next_row = row + 1
        return image

    def _frames_from(self, row: int) -> Generator[np.ndarray, None, None]:
        with _opened(self._path) as (container, stream):
            container.seek(int((self._start + row / self._rate) / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                late = (frame.time - self._start) * self._rate - row  # in frames
                if late > 0.5 or frame.is_corrupt:
                    break
                if late > -0.5:
                    yield _converted(frame, "rgb24").to_ndarray()
                    row += 1
            raise ValueError(f"it has no frame at {self._start + row / self._rate:.3f} s, for row {row}")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    with damage_reported(path), path.open("rb") as file:
        try:
            # Naming the format keeps out playlists, which would open other files.
            with av.open(file, "r", format="mp4") as container:
                yield container, container.streams.video[0]
        except (av.FFmpegError, IndexError) as error:
            raise ValueError(f"it is not a whole video ({getattr(error, 'strerror', error)})") from error
