"""Image files, as the vision benchmarks read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from robotstack.core.errors import RobotstackError
from robotstack.core.files import visible_entries

SIDE = 224
_BEFORE_CROP = 256
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


def image_files(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.suffix.lower() in _SUFFIXES]


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise RobotstackError(f"Cannot read the image {path} ({error}). Restore or remove it.") from error


def load_resized(path: Path) -> np.ndarray:
    with open_image(path) as image:
        return np.array(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def load_centre_crop(path: Path) -> np.ndarray:
    """ImageNet's usual view: the shorter side at 256 pixels, and the middle 224."""
    with open_image(path) as image:
        half, (x, y) = min(image.size) * SIDE / _BEFORE_CROP / 2, np.divide(image.size, 2)
        box = (x - half, y - half, x + half, y + half)
        return np.array(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
