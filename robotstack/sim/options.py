"""The settings with which a simulated robot is made."""

from dataclasses import dataclass

from robotstack.core.errors import RobotstackError
from robotstack.core.robot import ImageSize, Quality

MIN_IMAGE_SIDE, MAX_IMAGE_SIDE = 16, 2048


@dataclass(frozen=True)
class SimOptions:
    protocol: str | None = None
    """Whose cameras, episode length and success rule to follow. By default, the task's first."""
    image_size: ImageSize | None = None
    """Height and width of every camera. By default, the protocol's."""
    quality: Quality = "fast"
    shifts: tuple[str, ...] = ()
    """Changes to the scene, all applied together."""
    distractors: str = "generated"
    """`generated` shapes, `ycb` for the real meshes (downloaded), or a folder that holds those meshes."""
    state: bool = False
    """Whether observations carry the privileged `state`, and a `snapshot` to restore."""

    def __post_init__(self) -> None:
        if self.image_size and not all(MIN_IMAGE_SIDE <= side <= MAX_IMAGE_SIDE for side in self.image_size):
            raise RobotstackError(
                f"The image size is {self.image_size}; give a height and a width "
                f"from {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE}."
            )
