"""This module reads a user's own pictures, as phones and cameras save them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from robotstack.core.errors import RobotstackError
from robotstack.core.files import visible_entries
from robotstack.core.progress import notify
from robotstack.vision.images import to_image

SIDE = 192
MAX_PHOTOGRAPHS = 256
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".heic")


def open_picture(path: Path) -> Image.Image:
    """Open a picture upright, and in 8-bit RGB."""
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RobotstackError(
            f"Cannot read the picture {path} ({error}). Save it again as JPEG or PNG, or leave it out."
        ) from error


def photograph_files(folder: Path) -> list[Path]:
    folder = folder.expanduser()
    files = [path for path in visible_entries(folder) if path.suffix.lower() in _SUFFIXES]
    if not files:
        problem = "holds no JPEG or PNG file" if folder.exists() else "does not exist"
        raise RobotstackError(f"{folder} {problem}. Give a folder of photographs.")
    return files


def read_photographs(folder: Path | None) -> Tensor:
    """Return the middle square of each photograph: count x 3 x SIDE x SIDE, from 0 to 1."""
    if folder is None:
        return torch.zeros(0, 3, SIDE, SIDE)
    files = photograph_files(folder)
    if len(files) > MAX_PHOTOGRAPHS:
        notify(f"Using {MAX_PHOTOGRAPHS} of the {len(files)} photographs in {folder}.")
        files = [files[index * len(files) // MAX_PHOTOGRAPHS] for index in range(MAX_PHOTOGRAPHS)]
    return to_image(np.stack([np.asarray(ImageOps.fit(open_picture(path), (SIDE, SIDE))) for path in files]))
