"""This module holds the settings with which a simulated robot is made."""

from dataclasses import dataclass
from typing import Annotated

from robotstack.core.config import Between, Bounded
from robotstack.core.robot import ImageSize, Quality

MIN_IMAGE_SIDE, MAX_IMAGE_SIDE = 16, 2048


@dataclass(frozen=True)
class SimOptions(Bounded):
    protocol: str | None = None
    """Whose cameras, episode length and success rule to follow. By default, the task's first."""
    image_size: Annotated[ImageSize, Between(MIN_IMAGE_SIDE, MAX_IMAGE_SIDE)] | None = None
    """Height and width of every camera. By default, the protocol's."""
    quality: Quality = "fast"
    shifts: tuple[str, ...] = ()
    """Changes to the scene, all applied together."""
    distractors: str = "generated"
    """`generated` shapes, `ycb` for the real meshes (downloaded), or a folder that holds those meshes."""
    state: bool = False
    """Whether observations carry the privileged `state`, and a `snapshot` to restore."""
