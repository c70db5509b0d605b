"""This module registers transforms by name, the built-in ones included. It needs no torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from robotstack.core.messages import RobotstackError
from robotstack.core.registry import TRANSFORMS

if TYPE_CHECKING:
    from robotstack.policies.transforms import Transform

JPEG_MATCHING, RELATIVE_ACTIONS = "jpeg_matching", "relative_actions"
_CHECKPOINT_FILES = ("policy", "encoder", "training")


@dataclass(frozen=True)
class StoredTransform:
    """This is a transform's entry in policy.json. Any tensors that it has are in NAME.safetensors."""

    name: str
    config: dict[str, Any] = field(default_factory=dict)
    plugin: str | None = None
    """The plug-in that it came from. It is only ever shown, to a user who lacks it, and never run."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name) or self.name in _CHECKPOINT_FILES:
            raise RobotstackError(
                f"{self.name!r:.60} cannot name a transform, since it also names a file. "
                f"Use small letters, digits and _, and none of {', '.join(_CHECKPOINT_FILES)}."
            )

    @property
    def file(self) -> str:
        return f"{self.name}.safetensors"


def register_transform(
    transform: "type[Transform] | str", *, name: str | None = None, caution: str | None = None
) -> None:
    """Let `train --transforms NAME` put a transform in a policy, and let its checkpoints load.

    Args:
        transform: A subclass of `Transform`, or the text `module:name`.
        name: The class's `name`, for a class that is given as text.
        caution: A sentence to show before a policy with this transform first moves a real robot.
    """
    stored = StoredTransform(name or getattr(transform, "name", ""))
    TRANSFORMS.add(stored.name, (transform, caution))


def cautions(names: Iterable[object]) -> list[str]:
    """Return what a person at the robot should know about a policy with these transforms."""
    entries = (TRANSFORMS[name] for name in map(str, names) if name in TRANSFORMS)
    return [caution for _, caution in entries if caution]


def register_built_in_transforms() -> None:
    register_transform("robotstack.policies.jpeg:JpegMatching", name=JPEG_MATCHING)
    register_transform("robotstack.policies.relative:RelativeActions", name=RELATIVE_ACTIONS)
    register_transform(
        "robotstack.training.hardening.scene_filter:SceneFilter",
        name="scene_filter",
        caution="A hardened policy's scene filter can hide people and obstacles from it.",
    )


def list_version_1_transforms(description: dict[str, Any]) -> None:
    """Rewrite a policy.json of version 1, in which each built-in transform had a field of its own."""
    transforms: list[dict[str, Any]] = []
    if description["info"].pop("through_jpeg", False):
        transforms.append({"name": JPEG_MATCHING})
    if record := description.pop("hardening", None):
        description["derivation"] = {"source": record["source"], "augmented": record["augmented"]}
        if record["filtered"]:
            config = {"cameras": record["filtered"], "corrected": record.get("corrected", False)}
            transforms.append({"name": "scene_filter", "config": config})
    description["transforms"] = transforms
