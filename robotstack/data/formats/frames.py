"""One camera's frames, from an array of pixels or of encoded images, as upright uint8 RGB."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.data import images
from robotstack.data.episode import UnreadableEpisode
from robotstack.data.formats.mapping import Orientation
from robotstack.data.formats.raw import Array, RawEpisode
from robotstack.data.hdf5 import damage_reported

_NOT_COLOUR = re.compile(r"depth|segment|(?<![a-z])(seg|mask|normals?)(?![a-z])|^next_obs", re.IGNORECASE)
_BOILERPLATE = {"obs", "observation", "observations", "images", "image", "rgb", "rgb_images", "sensor_data"}
_STEPS = {"upright": (1, 1), "upside-down": (-1, 1), "mirrored": (1, -1), "rotated": (-1, -1)}
_SHORTEST_IMAGE = 60  # bytes


def is_encoded(array: Array) -> bool:
    """Whether its rows could be the bytes of JPEG or PNG files."""
    if len(array.shape) == 1:
        return array.dtype.kind in "OSV"
    return len(array.shape) == 2 and array.dtype == np.uint8 and array.shape[1] >= _SHORTEST_IMAGE


def is_colour_camera(raw: RawEpisode, key: str) -> bool:
    array = raw.arrays[key]
    if _NOT_COLOUR.search(key) or not array.shape or not len(array):
        return False
    if not is_encoded(array):
        return len(array.shape) == 4 and array.dtype.kind in "uif" and _has_colour_axis(array.shape)
    try:
        rows = raw.detach(array)
    except ValueError:  # it was never filled
        return False
    return any(images.is_colour_image(_bytes(rows[row])) for row in (0, len(rows) - 1))


def _has_colour_axis(shape: tuple[int, ...]) -> bool:
    """A table of 3 x 4 or 4 x 4 matrices, such as a camera's poses, has none."""
    _, first, middle, last = shape
    return not 0 < middle <= 4 and (last in (3, 4) or first in (3, 4))


def camera_name(key: str) -> str:
    """`observation.images.top`, `obs/top_image` and `observation/top/rgb` are all `top`."""
    words = re.split("/" if "/" in key else r"\.", key)
    name = "_".join(word for word in words if word not in _BOILERPLATE) or words[-1]
    return re.sub(r"(?<=.)_(image|rgb)$", "", name) if "/" in key else name


@dataclass
class Frames:
    path: Path
    camera: str
    array: Array
    channels: slice
    """Of the array's second axis, which holds the channels if they come first."""
    swapped: bool
    """Whether the array, or an ordinary decoder, gives blue first."""
    orientation: Orientation

    def __post_init__(self) -> None:
        """Raises ValueError if the array holds no frames."""
        self._scale = 1.0
        if is_encoded(self.array):
            with damage_reported(self.path, f"the first frame of {self.camera}: "):
                self.size = images.encoded_size(self.stored(0))
            return
        if len(self.array.shape) not in (3, 4) or self.array.dtype.kind not in "uif":
            raise ValueError(f"{self.camera} is {self.array.dtype} {self.array.shape}, which are not frames")
        # Decoding a video's frame is slow, and its shape says as much.
        blank = np.broadcast_to(np.uint8(0), self.array.shape[1:])
        self.size = images.check_size(self._channels_last(blank).shape[:2])
        if self.array.dtype.kind == "f":
            samples = (self.array[row] for row in (0, len(self.array) // 2, len(self.array) - 1))
            self._scale = 255.0 if max(sample.max() for sample in samples) <= 1 else 1.0

    def stored(self, row: int) -> bytes:
        return _bytes(self.array[row])

    def read(self, row: int) -> np.ndarray:
        if is_encoded(self.array):
            # The zeros that pad a row do no harm, so its length need not be known.
            with damage_reported(self.path, f"frame {row} of {self.camera}: "):
                image = images.decode(self.stored(row), self.size, swapped=self.swapped)
        else:
            image = self._as_uint8(self._channels_last(self.array[row]), row)
            image = image[..., ::-1] if self.swapped else image
        down, across = _STEPS[self.orientation]
        return np.require(image[::down, ::across], requirements=("C", "W", "O"))

    def _channels_last(self, pixels: np.ndarray) -> np.ndarray:
        pixels = np.atleast_3d(pixels[self.channels])
        if pixels.shape[2] not in (1, 3, 4):
            pixels = pixels.transpose(1, 2, 0)
        if pixels.shape[2] not in (1, 3, 4):
            raise ValueError(
                f"{self.camera} has the shape {self.array.shape}, with no axis of 1, 3 or 4 channels"
            )
        return np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))

    def _as_uint8(self, pixels: np.ndarray, row: int) -> np.ndarray:
        if pixels.dtype == np.uint8:
            return pixels
        levels = np.rint(pixels.astype(np.float32) * self._scale)
        if not 0 <= levels.min() <= levels.max() <= 255:
            raise UnreadableEpisode(
                f"{self.path}: frame {row} of {self.camera} runs from {pixels.min():g} to {pixels.max():g}, "
                "and pixels must lie in 0 to 1 or 0 to 255. Name only the other cameras, with --cameras."
            )
        return levels.astype(np.uint8)


def _bytes(row: Any) -> bytes:
    return row.tobytes() if isinstance(row, np.ndarray | np.void) else row if isinstance(row, bytes) else b""
