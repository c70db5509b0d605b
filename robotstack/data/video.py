"""This module writes MP4 files, with the codecs that PyAV's wheel carries."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import BinaryIO

import numpy as np


def write_video(
    file: BinaryIO, frames: Iterable[np.ndarray], rate_hz: float, pixels: str, **options: str
) -> None:
    """Encode uint8 RGB frames of one size as H.264. `pixels` and `options` are FFmpeg's."""
    import av
    from av.video.reformatter import Interpolation

    # FFmpeg's defaults would darken every frame by a level or two, and smear its colours.
    exact = Interpolation.AREA | Interpolation.ACCURATE_RND
    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(rate_hz).limit_denominator(1000)
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", **options})
        stream.pix_fmt = pixels
        for index, frame in enumerate(frames):
            if index == 0:
                stream.height, stream.width = frame.shape[:2]
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
            container.mux(stream.encode(picture.reformat(format=pixels, interpolation=exact)))
        container.mux(stream.encode())


def encode_video(frames: Iterable[np.ndarray], rate_hz: float) -> bytes:
    """Return an MP4 that browsers play. An odd last row or column is cut, as they need."""
    buffer = io.BytesIO()
    even = (frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2] for frame in frames)
    write_video(buffer, even, rate_hz, "yuv420p", crf="24")
    return buffer.getvalue()
