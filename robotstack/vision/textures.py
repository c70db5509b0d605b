"""This module supplies backgrounds for augmentation: random textures and shapes, and a user's photographs.

Images are floats from 0 to 1, count x 3 x height x width. No simulator uses them.
"""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from robotstack.core.files import visible_entries
from robotstack.core.messages import RobotstackError, notify
from robotstack.core.robot import ImageSize
from robotstack.vision.images import to_image

SIDE = 192
MAX_PHOTOGRAPHS = 256
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".heic")


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)


def random_colours(count: int) -> Tensor:
    """Return count x 3 x 1 x 1, from grey to saturated and from dark to light."""
    hues = torch.rand(count, 3, 1, 1)
    vivid = (hues.mean(1, keepdim=True) + uniform(0, 2.5, count, 1, 1, 1) * (hues - 0.5)).clamp(0, 1)
    paleness = uniform(-2, 1, count, 1, 1, 1).clamp(min=0)
    return torch.lerp((vivid * uniform(0.2, 1.5, count, 1, 1, 1)).clamp(0, 1), torch.ones(()), paleness)


def random_textures(count: int, size: ImageSize) -> Tensor:
    """Draw clouds, grain, stripes, checks and blots, at any scale, angle and contrast."""
    along, across = _turned_axes(count, size)
    scale = 2 ** uniform(-5, -0.5, count, 1, 1)  # features a pixel
    stretch = 2 ** uniform(-5, 2, count, 1, 1).clamp(max=0)
    along, across = along * scale * stretch, across * scale
    clouds = _noise(along, across) + uniform(0, 0.7, count, 1, 1, 1) * _noise(3 * along, 3 * across)
    bend = clouds[:, 0] * uniform(-1, 2, count, 1, 1).clamp(min=0)
    stripes = torch.sin(2 * across + bend)
    patterns = torch.stack([clouds[:, 0], stripes, stripes * torch.sin(2 * along), clouds[:, 0] - 0.6], 1)
    pattern = patterns[torch.arange(count), torch.randint(4, (count,))][:, None]
    sharpness = 2 ** uniform(0, 4, count, 1, 1, 1)
    base = random_colours(count)
    shade = base * uniform(0.3, 1.7, count, 1, 1, 1)
    other = torch.where(torch.rand(count, 1, 1, 1) < 0.5, shade, random_colours(count))
    contrast = uniform(0, 1.5, count, 1, 1, 1).clamp(max=1)
    images = torch.lerp(base, other, (pattern * sharpness).sigmoid() * contrast)
    blots = (clouds[:, 1:2] > uniform(0.4, 3, count, 1, 1, 1)).float()
    images = torch.lerp(images, random_colours(count), blots)
    return (images * (1 + uniform(0, 0.2, count, 1, 1, 1) * clouds[:, 2:])).clamp(0, 1)


def random_shapes(
    count: int, size: ImageSize, smallest: float, largest: float, length: float | None = None
) -> Tensor:
    """Return count x 1 x height x width: the mask of one box or ellipse each. Half-lengths are in pixels.

    With a `length`, the bounds are those of the breadth alone.
    """
    along, across = _turned_axes(count, size)
    extent = smallest * (largest / smallest) ** torch.rand(count, 1, 1)
    breadth = extent if length else (extent * uniform(0.3, 1, count, 1, 1)).clamp(min=smallest)
    along, across = along.abs() / (length or extent), across.abs() / breadth
    reach = torch.where(torch.rand(count, 1, 1) < 0.6, along.maximum(across), along.hypot(across))
    return ((1 - reach) * breadth + 0.5).clamp(0, 1)[:, None]


def _turned_axes(count: int, size: ImageSize) -> tuple[Tensor, Tensor]:
    """Return each pixel's coordinates from a random point, at a random angle that is sometimes square."""
    rows = torch.arange(size[0])[:, None] - uniform(0, size[0], count, 1, 1)
    columns = torch.arange(size[1]) - uniform(0, size[1], count, 1, 1)
    turns = uniform(0, 4, count, 1, 1)
    angle = torch.where(torch.rand(count, 1, 1) < 0.3, turns.round(), turns) * math.pi / 2
    return columns * angle.cos() + rows * angle.sin(), rows * angle.cos() - columns * angle.sin()


def _noise(x: Tensor, y: Tensor) -> Tensor:
    """Return three channels of smooth noise, with about one feature a unit."""
    lattice = torch.randn(len(x), 3, 32, 32)
    grid = torch.stack([x, y], -1) / 16
    return functional.grid_sample(lattice, grid, padding_mode="reflection", align_corners=False)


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


def read_photographs(folder: Path | None) -> Tensor:
    """Return the middle square of each photograph: count x 3 x SIDE x SIDE, from 0 to 1."""
    if folder is None:
        return torch.zeros(0, 3, SIDE, SIDE)
    folder = folder.expanduser()
    files = [path for path in visible_entries(folder) if path.suffix.lower() in _SUFFIXES]
    if not files:
        problem = "holds no JPEG or PNG file" if folder.exists() else "does not exist"
        raise RobotstackError(f"{folder} {problem}. Give a folder of photographs.")
    if len(files) > MAX_PHOTOGRAPHS:
        notify(f"Using {MAX_PHOTOGRAPHS} of the {len(files)} photographs in {folder}.")
        files = [files[index * len(files) // MAX_PHOTOGRAPHS] for index in range(MAX_PHOTOGRAPHS)]
    return to_image(np.stack([np.asarray(ImageOps.fit(open_picture(path), (SIDE, SIDE))) for path in files]))
