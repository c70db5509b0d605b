"""This module encodes frames as JPEG or PNG. Decoding raises ValueError for damage or a wrong size."""

import io
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import simplejpeg
from PIL import Image, JpegImagePlugin, PngImagePlugin

from robotstack.core.robot import ImageSize
from robotstack.data.formats.raw import PNG_START

MAX_SIDE = 8192
STORED_QUALITY = 90


@dataclass(frozen=True)
class Jpeg:
    """These are the settings with which frames were compressed. The defaults are our own."""

    quality: int = STORED_QUALITY
    subsampling: Literal["444", "422", "420"] = "444"
    """Ours keeps colour at its full resolution, since small coloured objects are what policies look for."""
    swapped: bool = False
    """Whether the encoder took red for blue, as ALOHA's does."""


def check_size(size: ImageSize) -> ImageSize:
    if not all(1 <= side <= MAX_SIDE for side in size):
        raise ValueError(f"it claims frames of {size[0]} x {size[1]}, and the limit is {MAX_SIDE} a side")
    return size


def encode_jpeg(image: np.ndarray, quality: int, subsampling: str = Jpeg.subsampling) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality, "RGB", subsampling, fastdct=False)


def as_stored(image: np.ndarray, jpeg: Jpeg = Jpeg()) -> np.ndarray:
    """Return the frame as it would be read back from an episode."""
    data = encode_jpeg(image[..., ::-1] if jpeg.swapped else image, jpeg.quality, jpeg.subsampling)
    return simplejpeg.decode_jpeg(data, "BGR" if jpeg.swapped else "RGB")


def jpeg_settings(data: bytes, swapped: bool) -> Jpeg:
    """A JPEG stores no quality, so this takes that of libjpeg whose table is nearest to the file's."""
    quality = int(np.abs(_tables_by_quality() - _brightness_table(data)).sum(1).argmin()) + 1
    subsampling = simplejpeg.decode_jpeg_header(data)[3]
    return Jpeg(quality, subsampling if subsampling in ("422", "420") else "444", swapped)


@cache
def _tables_by_quality() -> np.ndarray:
    blank = np.zeros((8, 8, 3), np.uint8)
    return np.array([_brightness_table(encode_jpeg(blank, quality)) for quality in range(1, 101)])


def _brightness_table(data: bytes) -> list[int]:
    try:
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data)).quantization[0]
    except SyntaxError as error:  # Pillow's word for a damaged file
        raise ValueError(error) from error


def encode_png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def jpeg_size(data: bytes) -> ImageSize:
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    return check_size((height, width))


def decode_jpeg(data: bytes, size: ImageSize, *, swapped: bool = False) -> np.ndarray:
    """Return RGB. `swapped` is for a JPEG whose writer took red for blue."""
    _require_size(jpeg_size(data), size)
    return simplejpeg.decode_jpeg(data, "BGR" if swapped else "RGB")


def decode_png(data: bytes, size: ImageSize) -> np.ndarray:
    try:
        with PngImagePlugin.PngImageFile(io.BytesIO(data)) as image:
            _require_size((image.height, image.width), size)
            return np.array(image.convert("RGB"))
    except (OSError, SyntaxError) as error:  # Pillow's two words for a damaged file
        raise ValueError(error) from error


def encoded_size(data: bytes) -> ImageSize:
    if data.startswith(PNG_START):
        return check_size((int.from_bytes(data[20:24]), int.from_bytes(data[16:20])))
    return jpeg_size(data)


def decode(data: bytes, size: ImageSize, *, swapped: bool = False) -> np.ndarray:
    if data.startswith(PNG_START):
        image = decode_png(data, size)
        return image[..., ::-1] if swapped else image
    return decode_jpeg(data, size, swapped=swapped)


def _require_size(found: ImageSize, size: ImageSize) -> None:
    if found != size:
        raise ValueError(f"it is {found[0]} x {found[1]}, not {size[0]} x {size[1]}")
