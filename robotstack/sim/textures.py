"""This module makes surfaces, as square uint8 RGB images. A generated one never varies, and it tiles."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from robotstack.core.messages import RobotstackError

Colour = tuple[int, int, int]

_SIDE, _PHOTO_SIDE = 512, 1024


@lru_cache(maxsize=8)
def wood(colour: Colour, rings: int, seed: int) -> np.ndarray:
    """Return grain that runs along the rows, with this mean colour and this many rings across the image."""
    random = np.random.default_rng(seed)
    across = np.linspace(0, rings, _SIDE, endpoint=False)[:, None]
    growth = (across + 0.5 * _noise(random, 40, 110)) % 1  # a ring darkens slowly and ends sharply
    shade = 1 - 0.4 * growth**2 + 0.09 * _noise(random, 0.7, 30) + 0.06 * _noise(random, 12, 90)
    return _tinted(colour, shade)


def metal(colour: Colour, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    return _tinted(colour, 1 + 0.07 * _noise(random, 18, 18) + 0.05 * _noise(random, 2, 2))


def mosaic(colour: Colour, tiles: int, seed: int) -> np.ndarray:
    """Return `tiles` x `tiles` squares of varied shade, in pale grout."""
    shades = np.random.default_rng(seed).uniform(0.6, 1.3, (tiles, tiles))
    index, within = np.divmod(np.arange(_SIDE) * tiles / _SIDE, 1)
    grout = within < 0.1
    return _tinted(colour, np.where(grout[:, None] | grout, 1.6, shades[np.ix_(*[index.astype(int)] * 2)]))


@lru_cache(maxsize=16)
def packaging(colour: Colour, seed: int) -> np.ndarray:
    """Return a printed label: blots of white and of other colours on this one."""
    random = np.random.default_rng(seed)
    image = np.full((_SIDE, _SIDE, 3), colour, np.uint8)
    image[_noise(random, 40, 40) > 0.9] = random.integers(0, 256, 3)
    image[_noise(random, 10, 35) > 1.2] = 235
    return image


def photograph(path: Path) -> np.ndarray:
    """Return a user's picture, upright as a viewer shows it, and squashed into a square."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.asarray(image.convert("RGB").resize((_PHOTO_SIDE, _PHOTO_SIDE)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RobotstackError(
            f"Cannot read the photograph {path} ({error}). Give a JPEG or PNG file of under 170 megapixels."
        ) from error


def _noise(random: np.random.Generator, rows: float, columns: float) -> np.ndarray:
    """Return unit-variance noise, blurred over this many rows and columns."""
    frequency = 2 * np.pi * np.fft.fftfreq(_SIDE)
    blur = np.exp(-((rows * frequency[:, None]) ** 2 + (columns * frequency) ** 2) / 2)
    noise = np.fft.ifft2(np.fft.fft2(random.standard_normal((_SIDE, _SIDE))) * blur).real
    return (noise - noise.mean()) / noise.std()


def _tinted(colour: Colour, shade: np.ndarray) -> np.ndarray:
    return np.clip(shade[..., None] / shade.mean() * colour, 0, 255).round().astype(np.uint8)
