"""The page that `harden` writes shows what each camera sees, beside what the policy is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from robotstack.data.images import STORED_QUALITY, encode_jpeg
from robotstack.reporting.pages import data_uri, write_page

HARDENING_PAGE = "hardening.html"


@dataclass(frozen=True)
class Comparison:
    change: str
    before: np.ndarray
    after: np.ndarray
    doubt: str | None = None
    """Why the filter gave up on this frame, in words that continue "The camera"."""


@dataclass(frozen=True)
class CameraSection:
    camera: str
    treatment: Literal["filtered", "augmented", "uncovered"]
    comparisons: Sequence[Comparison]
    empty_scene: np.ndarray | None = None


def write_hardening_page(path: Path, source: str, sections: Sequence[CameraSection]) -> None:
    def picture(frame: np.ndarray) -> str:
        return data_uri(encode_jpeg(frame, STORED_QUALITY), "image/jpeg")

    write_page(path, "hardening.html", source=source, sections=sections, picture=picture)
