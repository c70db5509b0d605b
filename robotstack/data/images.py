"""This module encodes frames as JPEG or PNG. Decoding raises ValueError for damage or a wrong size."""

import io

import numpy as np
import simplejpeg
from PIL import Image, PngImagePlugin

from robotstack.core.robot import ImageSize
from robotstack.data.formats.raw import PNG_START

MAX_SIDE = 8192
STORED_QUALITY = 90


def check_size(size: ImageSize) -> ImageSize:
    if not all(1 <= side <= MAX_SIDE for side in size):
        raise ValueError(f"it claims frames of {size[0]} x {size[1]}, and the limit is {MAX_SIDE} a side")
    return size


def encode_jpeg(image: np.ndarray, quality: int) -> bytes:
    # Colour keeps its full resolution, since small coloured objects are what policies look for.
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality, "RGB", "444", fastdct=False)


def as_stored(image: np.ndarray) -> np.ndarray:
    """Return the frame as it would be read back from an episode."""
    return simplejpeg.decode_jpeg(encode_jpeg(image, STORED_QUALITY), "RGB")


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
