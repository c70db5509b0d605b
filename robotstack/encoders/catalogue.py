"""This module names the encoders of catalogue.toml and of plug-ins. It needs neither torch nor a network."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from robotstack.core.config import from_plain, read_toml
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.registry import ENCODERS
from robotstack.encoders.config import IMAGENET_MEAN, IMAGENET_STD, Colour, Interpolation, Preprocessing

SCRATCH, CONVNET = "scratch", "convnet"
FAMILIES = {"timm": "timm:NAME", "hf": "hf:REPO", SCRATCH: "scratch:TIMM_NAME"}


@dataclass(frozen=True)
class Source:
    """A source says where weights are: a repository on the Hugging Face hub, or a URL."""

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

    @property
    def pretrained(self) -> bool:
        return self.source is not None


@dataclass(frozen=True)
class RegisteredEncoder:
    """This holds what `register_encoder` was given."""

    factory: Callable[..., Any]
    title: str
    preprocessing: dict[str, Any]
    """The fields of `Preprocessing` that were given."""
    patch: int | None
    weights: str | None
    pretrained: bool


def register_encoder(
    name: str,
    factory: Callable[..., Any],
    *,
    title: str = "",
    mean: Colour | None = None,
    std: Colour | None = None,
    input_size: int | tuple[int, int] | None = None,
    patch: int | None = None,
    weights: str | Path | None = None,
    pretrained: bool = False,
) -> None:
    """Add an encoder that every command accepts by this name.

    Args:
        name: One word, for `--encoder`.
        factory: Called with no argument, it returns an `Encoder` or a plain torch module. A module takes
            normalised images, batch x 3 x height x width, and returns a feature map (batch x channels x
            rows x columns), a vector (batch x channels) or a ViT's tokens (batch x tokens x channels).
            A factory with a `pretrained` parameter gets False when its weights are about to be replaced.
        title: A few words for `robotstack list encoders`.
        mean: Subtracted from red, green and blue, on a scale of 0 to 1. By default ImageNet's.
        std: Divides them afterwards. By default ImageNet's.
        input_size: The height and width to which frames are resized. By default they keep their own.
        patch: The side of a patch in pixels, for a module that returns a ViT's tokens.
        weights: A file of weights to load, as `--weights` takes it.
        pretrained: True if the factory loads weights itself, so that the seeds of a study share features.
    """
    if not callable(factory) or hasattr(factory, "_parameters"):
        raise RobotstackError(
            f"The factory of the encoder {name!r} is a {type(factory).__name__} object. "
            "Give a class, or a function that returns a new network each time."
        )
    if name == "state" or ":" in str(name):
        raise RobotstackError(
            f"An encoder cannot be called {name!r}: `state` and names with a colon are taken. Choose another."
        )
    if patch is not None and not (isinstance(patch, int) and patch > 0):
        raise RobotstackError(f"The patch of the encoder {name!r} is {patch!r}. Give its side in pixels.")
    size = (input_size, input_size) if isinstance(input_size, int) else input_size
    options = {"mean": mean, "std": std, "size": size}
    given = {key: value for key, value in options.items() if value is not None}
    checked = from_plain(Preprocessing, given, f"The encoder {name!r}")
    entry = RegisteredEncoder(
        factory,
        title,
        preprocessing={key: getattr(checked, key) for key in given},
        patch=patch,
        weights=None if weights is None else str(weights),
        pretrained=pretrained or weights is not None,
    )
    ENCODERS.add(name, entry)


def register_built_in_encoders() -> None:
    for name, row in catalogue().items():
        ENCODERS.add(name, row)


@cache
def catalogue() -> Mapping[str, Row]:
    """Return the built-in encoders."""
    path = Path(__file__).with_name("catalogue.toml")
    return from_plain(dict[str, Row], read_toml(path), path)


def is_pretrained(name: str) -> bool:
    """Return whether the encoder has the same weights under every seed."""
    return ENCODERS[name].pretrained if name in ENCODERS else not name.startswith(f"{SCRATCH}:")


def check_encoder_name(name: str) -> None:
    """Refuse a name that is neither registered nor a well-formed `timm:`, `hf:` or `scratch:` name."""
    family, colon, rest = name.partition(":")
    if not colon or family not in FAMILIES:
        if name not in ENCODERS:
            raise unknown_name("encoder", name, [*ENCODERS, *FAMILIES.values()])
    elif not re.fullmatch(r"\S.*" if family == "hf" else r"[\w.-]+", rest):
        example = "google/vit-base-patch16-224" if family == "hf" else "convnext_tiny"
        raise RobotstackError(
            f"The encoder {name!r} is not of the form {FAMILIES[family]}. Write it like {family}:{example}."
        )
