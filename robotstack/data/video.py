"""This module writes MP4 files, with the codecs that PyAV's wheel carries."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import BinaryIO

import numpy as np

# FFmpeg's defaults would darken every frame by a level or two, and smear its colours. These are libswscale's
# flags as numbers, since PyAV 15, which LeRobot installs, has no names for the last two.
_BICUBIC, _AREA, _FULL_CHR_H_INT, _ACCURATE_RND = 0x4, 0x20, 0x2000, 0x40000
TO_RGB = _BICUBIC | _FULL_CHR_H_INT | _ACCURATE_RND
_FROM_RGB = _AREA | _ACCURATE_RND


def write_video(
    file: BinaryIO, frames: Iterable[np.ndarray], rate_hz: float, pixels: str, **options: str
) -> None:
    """Encode uint8 RGB frames of one size as H.264. `pixels` and `options` are FFmpeg's."""
    import av

    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(rate_hz).limit_denominator(1000)
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", **options})
        stream.pix_fmt = pixels
        for index, frame in enumerate(frames):
            if index == 0:
                stream.height, stream.width = frame.shape[:2]
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
            container.mux(stream.encode(picture.reformat(format=pixels, interpolation=_FROM_RGB)))
        container.mux(stream.encode())


def encode_video(frames: Iterable[np.ndarray], rate_hz: float) -> bytes:
    """Return an MP4 that browsers play. An odd last row or column is cut, as they need."""
    buffer = io.BytesIO()
    even = (frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2] for frame in frames)
    write_video(buffer, even, rate_hz, "yuv420p", crf="24")
    return buffer.getvalue()
