"""Frames to an H.264 video that browsers play, with the encoder that PyAV's wheel carries."""

import io
from collections.abc import Iterable
from fractions import Fraction

import numpy as np


def encode_video(frames: Iterable[np.ndarray], rate_hz: float) -> bytes:
    """An MP4 of uint8 RGB frames of one size. An odd last row or column is cut, as H.264 needs."""
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        rate = Fraction(rate_hz).limit_denominator(1000)
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "crf": "24"})
        for index, frame in enumerate(frames):
            even = np.ascontiguousarray(frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2])
            if index == 0:
                stream.height, stream.width = even.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()
