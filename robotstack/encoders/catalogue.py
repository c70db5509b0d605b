"""The named encoders, read from catalogue.toml. Needs neither torch nor the network."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from robotstack.core.config import from_plain, read_toml
from robotstack.core.errors import RobotstackError, unknown_name
from robotstack.encoders.config import IMAGENET_MEAN, IMAGENET_STD, Colour, Interpolation

SCRATCH, CONVNET = "scratch", "convnet"
FAMILIES = {"timm": "timm:NAME", "hf": "hf:REPO", SCRATCH: "scratch:TIMM_NAME"}


@dataclass(frozen=True)
class Source:
    """Where weights are: a repository on the Hugging Face hub, or a URL."""

    repo: str | None = None
    files: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")
    """The first of these that the repository has is used."""
    url: str | None = None
    checksum: str | None = None
    """`md5:HEX` or `sha256:HEX`. Most authors publish only the first digits."""


@dataclass(frozen=True)
class Row:
    title: str
    architecture: str
    feature: str
    """What `pooled` returns, in words."""
    size: int
    """The length of that vector."""
    licence: str
    source: Source | None = None
    """None for an untrained encoder."""
    prefixes: tuple[str, ...] = ()
    """Where the authors' files keep the backbone: nested keys and name prefix, joined by dots."""
    heads: int | None = None
    pool: str | None = None
    projection: bool = False
    antialias_positions: bool = False
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    interpolation: Interpolation = "bilinear"
    burns_view: Literal["crop", "whole"] = "crop"
    """Under Burns's protocol: the centre 224 of 256 pixels, or the whole frame shrunk to 224."""
    papers: tuple[Literal["hu", "burns"], ...] = ()
    scores: dict[str, float] = field(default_factory=dict)
    """Published figures, in percent."""
    checked: Literal["weights", "layout", "untrained"] = "layout"
    """`weights`: the real file's features match a reference. `layout`: only a made-up file was loaded."""


@cache
def catalogue() -> Mapping[str, Row]:
    path = Path(__file__).with_name("catalogue.toml")
    return from_plain(dict[str, Row], read_toml(path), path)


def is_pretrained(name: str) -> bool:
    return name.partition(":")[0] not in (SCRATCH, CONVNET)


def check_encoder_name(name: str) -> None:
    """Refuse a name that is neither a row nor a well-formed `timm:`, `hf:` or `scratch:` name."""
    family, colon, rest = name.partition(":")
    if not colon or family not in FAMILIES:
        if name not in catalogue():
            raise unknown_name("encoder", name, [*catalogue(), *FAMILIES.values()])
    elif not re.fullmatch(r"\S.*" if family == "hf" else r"[\w.-]+", rest):
        example = "google/vit-base-patch16-224" if family == "hf" else "convnext_tiny"
        raise RobotstackError(
            f"The encoder {name!r} is not of the form {FAMILIES[family]}. Write it like {family}:{example}."
        )
