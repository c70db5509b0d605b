"""This module holds all of an encoder but its weights, as plain data that a checkpoint can store."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from robotstack.core.config import Between, Bounded
from robotstack.core.messages import RobotstackError

Colour = tuple[float, float, float]
Interpolation = Literal["bilinear", "bicubic"]

IMAGENET_MEAN: Colour = (0.485, 0.456, 0.406)
IMAGENET_STD: Colour = (0.229, 0.224, 0.225)
MAX_SIDE, MAX_BLUR = 8192, 16  # pixels
PLUGIN_PREFIX = "plug-in:"

SEEN_SIDE = 224  # pixels a side, in Hu et al. 2023 and Burns et al. 2023
_BURNS_RENDERED = 256


@dataclass(frozen=True)
class Preprocessing(Bounded):
    """This says how a uint8 RGB frame becomes the network's input."""

    mean: Colour = IMAGENET_MEAN
    """Subtracted from red, green and blue on a scale of 0 to 1."""
    std: Colour = IMAGENET_STD
    size: Annotated[tuple[int, int], Between(1, MAX_SIDE)] | None = None
    """The height and width that the network sees. None keeps the frame's, to the nearest whole patch."""
    crop_from: int | None = None
    """Scale the shorter side to this, and cut `size` from the centre. None scales the whole frame."""
    interpolation: Interpolation = "bilinear"
    blur: Annotated[float, Between(0, MAX_BLUR)] = 0.0
    """The standard deviation, in the network's pixels, of a Gaussian blur that comes last."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(map(math.isfinite, (*self.mean, *self.std))) or min(self.std) <= 0:
            raise RobotstackError(f"mean {self.mean} and std {self.std} must be finite, and std above 0.")
        if self.crop_from is not None and not (self.size and max(self.size) <= self.crop_from <= MAX_SIDE):
            raise RobotstackError(f"crop_from is {self.crop_from}; it needs a size that fits inside it.")


@dataclass(frozen=True)
class EncoderConfig(Bounded):
    name: str
    """The name as the user gave it: `resnet18`, `timm:NAME`, `hf:REPO` or `scratch`."""
    architecture: str
    """timm's name for the network, transformers' model type, or `plug-in:` and the plug-in's name."""
    preprocessing: Preprocessing = Preprocessing()
    heads: Annotated[int, Between(0, 256)] | None = None
    """A ViT's attention heads, where they are not timm's default. No tensor's shape reveals them."""
    pool: str | None = None
    """timm's `global_pool`, where it is not the default."""
    projection: Annotated[int, Between(0, 65536)] = 0
    """The width of a trained linear layer that follows the pooling, as in VIP and CLIP; 0 for none."""
    position_grid: Annotated[int, Between(0, 256)] | None = None
    """The side, in patches, of a ViT's stored grid of positions, where it is not timm's default."""
    antialias_positions: bool = False
    """Whether that grid is resampled with antialiasing, as timm does, or without, as DINOv2 does."""
    transformers_config: dict[str, Any] | None = field(default=None, hash=False)
    """The model's config.json, for `hf:REPO`. None means that the architecture is timm's."""
    token_stride: Annotated[int, Between(1, MAX_SIDE)] | None = None
    """A timm network's tokens come from its last stage with at most so many pixels between them."""

    @property
    def is_from_plugin(self) -> bool:
        return self.architecture.startswith(PLUGIN_PREFIX)


def split_prefix(weights: str | Path) -> tuple[Path, str | None]:
    """`FILE#PREFIX` picks one of the networks in a file. A file's own name may hold a # too."""
    whole = Path(weights).expanduser()
    file, mark, prefix = str(whole).rpartition("#")
    if not mark or whole.exists() or not Path(file).is_file():
        return whole, None
    return Path(file), prefix.removesuffix(".") + "." if prefix else ""


def under_protocol(config: EncoderConfig, protocol: str | None, crop: bool) -> EncoderConfig:
    """Hu shows every encoder the whole frame. Burns shows some only the centre: those with `crop`."""
    if protocol not in ("hu", "burns"):
        return config
    size = config.preprocessing.size or (SEEN_SIDE, SEEN_SIDE)  # a network that takes one size keeps it
    if protocol == "hu":
        preprocessing = replace(config.preprocessing, size=size, interpolation="bilinear")
    else:
        crop_from = max(size) * _BURNS_RENDERED // SEEN_SIDE if crop else None
        preprocessing = replace(config.preprocessing, size=size, crop_from=crop_from)
    return replace(config, preprocessing=preprocessing)
