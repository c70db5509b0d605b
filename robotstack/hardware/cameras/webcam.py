"""A webcam, through OpenCV."""

from pathlib import Path

from robotstack.core.clock import Clock
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.hardware.cameras.source import Frame
from robotstack.hardware.config import CameraConfig

_MAX_LATENCY = 0.5  # seconds


def connected(devices: Path = Path("/dev")) -> list[Path]:
    """Webcams by names that outlast a reboot: ALOHA's udev links, or else the system's own."""
    found: dict[Path, Path] = {}
    for link in [*sorted(devices.glob("CAM_*")), *sorted(devices.glob("v4l/by-id/*-video-index0"))]:
        if "RealSense" not in link.name:
            found.setdefault(link.resolve(), link)
    return list(found.values())


class Webcam:
    def __init__(self, config: CameraConfig, clock: Clock) -> None:
        require_extra("cv2", "hardware")
        import cv2

        self._cv2, self._clock = cv2, clock
        self.description = device = str(config.device)
        if not Path(device).exists():
            raise RobotstackError(
                f"{device} does not exist. Present: {', '.join(map(str, connected())) or 'none'}. "
                "Plug it in, or correct the device in the rig file."
            )
        cv2.setNumThreads(1)
        self._capture = cv2.VideoCapture(device)
        if not self._capture.isOpened():
            raise RobotstackError(
                f"{device} does not open as a camera. Close programs that use it, and join the group video."
            )
        self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, config.size[1])
        self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, config.size[0])
        self._capture.set(cv2.CAP_PROP_FPS, config.fps)
        self._capture.set(cv2.CAP_PROP_AUTOFOCUS, 0)

    def read(self) -> Frame | None:
        arrived, image = self._capture.read()
        if not arrived:
            raise RobotstackError(
                f"{self.description} stopped sending. Plug it in again, with at most two cameras on a hub."
            )
        # Video4Linux stamps a buffer on the monotonic clock; with any other stamp, its arrival must do.
        now, stamp = self._clock.now(), self._capture.get(self._cv2.CAP_PROP_POS_MSEC) / 1000
        captured = stamp if 0 <= now - stamp < _MAX_LATENCY else now
        return Frame(self._cv2.cvtColor(image, self._cv2.COLOR_BGR2RGB), captured)

    def close(self) -> None:
        self._capture.release()
