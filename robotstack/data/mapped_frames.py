"""This module turns another tool's array of pixels, or of encoded images, into upright RGB frames."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robotstack.core.features import Readings
from robotstack.data import images
from robotstack.data.formats.raw import (
    JPEG_START,
    Array,
    UnreadableEpisode,
    damage_reported,
    is_encoded,
    row_bytes,
)

_STEPS = {"upright": (1, 1), "upside-down": (-1, 1), "mirrored": (1, -1), "rotated": (-1, -1)}
_BYTES: Readings = (0.0, 255.0)
_OVERSHOOT = 0.25  # of the range; a sharp resize of floats rings this far past black and white
_DARKEST = 16  # of 255; floats whose brightest pixel is darker may as well be in another range


@dataclass
class MappedFrames:
    """Making one raises ValueError if the array holds no frames."""

    episode: str
    path: Path
    camera: str
    array: Array
    channels: slice
    """The part of the array's second axis, which holds the channels if they come first."""
    swapped: bool
    """Whether the array, or an ordinary decoder, gives blue first."""
    orientation: str
    levels: Readings | None
    """The values of black and of white. Unless they are given, the episode's own pixels must show them."""

    def __post_init__(self) -> None:
        self.jpeg: images.Jpeg | None = None
        if is_encoded(self.array):
            with damage_reported(self.path, f"the first frame of {self.camera}: "):
                self.size = images.encoded_size(first := row_bytes(self.array[0]))
                self.jpeg = (
                    images.jpeg_settings(first, self.swapped) if first.startswith(JPEG_START) else None
                )
            return
        if len(self.array.shape) not in (3, 4) or self.array.dtype.kind not in "uif":
            raise ValueError(f"{self.camera} is {self.array.dtype} {self.array.shape}, which are not frames")
        # Decoding a video's frame is slow, and its shape says as much.
        blank = np.broadcast_to(np.uint8(0), self.array.shape[1:])
        self.size = images.check_size(self._channels_last(blank).shape[:2])
        if self.array.dtype != np.uint8 and len(self.array):
            self._find_levels()

    def read(self, row: int) -> np.ndarray:
        if is_encoded(self.array):
            # The zeros that pad a row do no harm, so its length need not be known.
            with damage_reported(self.path, f"frame {row} of {self.camera}: "):
                image = images.decode(row_bytes(self.array[row]), self.size, swapped=self.swapped)
        else:
            image = self._as_uint8(self._channels_last(self.array[row]), row)
            image = image[..., ::-1] if self.swapped else image
        down, across = _STEPS[self.orientation]
        return np.require(image[::down, ::across], requirements=("C", "W", "O"))

    def _find_levels(self) -> None:
        rows = {0, len(self.array) // 2, len(self.array) - 1}
        samples = {row: self._channels_last(self.array[row]) for row in sorted(rows)}
        if self.levels is None and self.array.dtype.kind == "f":
            brightest = max(samples, key=lambda row: samples[row].max())
            if (pixels := samples[brightest]).max() <= 1 + _OVERSHOOT:
                self.levels = (0.0, 1.0)
            elif _may_be_fractions(pixels):
                raise self._out_of_range(pixels, brightest)
        for row, pixels in samples.items():
            self._as_uint8(pixels, row)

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
        if pixels.dtype == np.uint8 and not self.levels:
            return pixels
        black, white = self.levels or _BYTES
        values = (pixels.astype(np.float32) - black) * (255 / (white - black))
        spare = 255 * _OVERSHOOT if pixels.dtype.kind == "f" else 0.5
        if not -spare <= values.min() <= values.max() <= 255 + spare:
            raise self._out_of_range(pixels, row)
        return np.rint(values).clip(0, 255).astype(np.uint8)

    def _out_of_range(self, pixels: np.ndarray, row: int) -> UnreadableEpisode:
        return UnreadableEpisode(
            f"{self.episode}: frame {row} of {self.camera} runs from {pixels.min():g} to {pixels.max():g}, "
            "which does not fit its range. Give the values of black and of white, as in --pixel-range -1 1, "
            "or name only the other cameras, with --cameras."
        )


def _may_be_fractions(pixels: np.ndarray) -> bool:
    """Tell whether floats that pass 1 would be black as 0 to 255, but for a few hot pixels at most."""
    usual, bright = np.percentile(pixels, [50, 99])
    return bool((pixels % 1).any() and (pixels.max() < _DARKEST or (usual > 0 and bright <= 1 + _OVERSHOOT)))
