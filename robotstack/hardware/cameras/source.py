"""What a kind of camera provides. A source lives in its capture process, and may block."""

from pkgutil import resolve_name
from typing import NamedTuple, Protocol

import numpy as np

from robotstack.core.clock import Clock
from robotstack.hardware.config import CameraConfig

_SOURCES = {
    "realsense": "robotstack.hardware.cameras.realsense:RealSense",
    "webcam": "robotstack.hardware.cameras.webcam:Webcam",
    "virtual": "robotstack.hardware.virtual.camera:VirtualCamera",
}


class Frame(NamedTuple):
    image: np.ndarray
    """Upright uint8 RGB, height x width x 3."""
    time: float
    """When it was captured, on the rig's clock."""


class CameraSource(Protocol):
    """Built as `Source(config, clock)`. Its errors are RobotstackErrors; the camera's name is added later."""

    description: str
    """For `rig check`: the model, the serial number and the link, as far as they are known."""

    def read(self) -> Frame | None:
        """Wait for the next frame. Return None if none came within about half a real second.

        The image need only last until the next call. A frame whose time is not past the last one's is
        a repeat, and is dropped. Raise if the camera is known to be gone.
        """

    def close(self) -> None: ...


def open_source(config: CameraConfig, clock: Clock) -> CameraSource:
    return resolve_name(_SOURCES[config.kind])(config, clock)
