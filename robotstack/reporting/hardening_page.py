"""The page that `harden` writes gives its checks, and shows frames before and after the filter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from robotstack.data.images import STORED_QUALITY, encode_jpeg
from robotstack.reporting.pages import data_uri, write_page

HARDENING_PAGE = "hardening.html"
Treatment = Literal["neither", "filter", "augmentation", "both"]
TREATMENTS: dict[Treatment, str] = {
    "neither": "no treatment",
    "filter": "the filter",
    "augmentation": "augmentation",
    "both": "the filter and augmentation",
}


@dataclass(frozen=True)
class Comparison:
    change: str
    before: np.ndarray
    after: np.ndarray
    doubt: str | None = None
    """Why the filter doubts this frame, in words that continue "The camera"."""


@dataclass(frozen=True)
class ActionErrors:
    """These are mean errors against the demonstrated actions, in units of those actions' spread."""

    unchanged: float
    changed: float


@dataclass(frozen=True)
class Survival:
    """This counts the sightings of an object or an arm that lost half of their pixels to the filter."""

    change: str
    lost: int
    sightings: int


@dataclass(frozen=True)
class CameraSection:
    camera: str
    treatment: Treatment
    errors: Mapping[Treatment, ActionErrors]
    """For each treatment that was tried, with this camera's frames alone changed."""
    notes: Sequence[str]
    """Sentences that say what could not be done for it, and why."""
    alarms: Sequence[str]
    """What it watches for."""
    survival: Sequence[Survival] = ()
    comparisons: Sequence[Comparison] = ()
    empty_scene: np.ndarray | None = None

    @property
    def verdict(self) -> str:
        before, after = self.errors["neither"], self.errors[self.treatment]
        if self.treatment == "neither":
            return f"The camera {self.camera} is left as it is, since no treatment did better without harm."
        return (
            f"The camera {self.camera} gets {TREATMENTS[self.treatment]}. The held-out error goes from "
            f"{before.changed:.3f} to {after.changed:.3f} on changed frames, and from "
            f"{before.unchanged:.3f} to {after.unchanged:.3f} on unchanged ones."
        )


@dataclass(frozen=True)
class Evidence:
    cameras: Sequence[CameraSection]
    source: ActionErrors
    hardened: ActionErrors
    """These two are with every camera's frames changed at once."""
    held_out: Sequence[str]
    """The names of the episodes that hardening did not learn from."""
    unseen: int
    """How many of them the source did not learn from either."""


def write_hardening_page(path: Path, source: str, evidence: Evidence) -> None:
    def picture(frame: np.ndarray) -> str:
        return data_uri(encode_jpeg(frame, STORED_QUALITY), "image/jpeg")

    write_page(path, "hardening.html", source=source, evidence=evidence, picture=picture, names=TREATMENTS)
