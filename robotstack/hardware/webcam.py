"""This module reads a webcam through OpenCV."""

import math
from pathlib import Path

from robotstack.core.clock import Clock
from robotstack.core.messages import RobotstackError, require_extra
from robotstack.hardware.config import CameraConfig
from robotstack.hardware.frame_ring import Frame

_MAX_LATENCY = 0.5  # seconds


def connected(devices: Path = Path("/dev")) -> list[Path]:
    """List webcams by names that outlast a reboot: ALOHA's udev links, or else their USB ports.

    A name in by-id is the last resort, since cameras of one model often claim the same one.
    """
    by_id = sorted(devices.glob("v4l/by-id/*-video-index0"))
    by_port = sorted(devices.glob("v4l/by-path/*-usb*-video-index0"))
    realsenses = {link.resolve().name for link in by_id if "RealSense" in link.name}
    labels = devices.parent.glob("sys/class/video4linux/*/name")
    realsenses |= {label.parent.name for label in labels if "RealSense" in label.read_text()}
    found: dict[Path, Path] = {}
    for link in [*sorted(devices.glob("CAM_*")), *by_port, *by_id]:
        if link.resolve().name not in realsenses:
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
        # Any other backend would open a camera too, and ignore its settings.
        backend = cv2.CAP_V4L2 if Path(device).is_char_device() else cv2.CAP_ANY
        self._capture = cv2.VideoCapture(device, backend)
        if not self._capture.isOpened():
            raise RobotstackError(
                f"{device} does not open as a camera. Close programs that use it, and join the group video."
            )
        self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, config.size[1])
        self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, config.size[0])
        self._capture.set(cv2.CAP_PROP_FPS, config.fps)
        self._capture.set(cv2.CAP_PROP_AUTOFOCUS, 0)  # a camera with a fixed focus refuses this
        if config.exposure_ms is not None:
            self._set("exposure_ms", cv2.CAP_PROP_AUTO_EXPOSURE, 1)  # manual, in Video4Linux's menu
            self._set("exposure_ms", cv2.CAP_PROP_EXPOSURE, round(config.exposure_ms * 10))  # in 100 us
        if config.white_balance is not None:
            self._set("white_balance", cv2.CAP_PROP_AUTO_WB, 0)
            self._set("white_balance", cv2.CAP_PROP_WB_TEMPERATURE, config.white_balance)
        if config.focus is not None:
            self._set("focus", cv2.CAP_PROP_FOCUS, config.focus)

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

    def _set(self, key: str, control: int, value: int) -> None:
        """Video4Linux clamps a value without saying so, hence it is read back."""
        accepted = self._capture.set(control, value)
        if not accepted or not math.isclose(self._capture.get(control), value, rel_tol=0.1):
            self.close()
            raise RobotstackError(
                f"It does not take this {key}. Correct or remove that line in the rig file; "
                f"`v4l2-ctl -d {self.description} --list-ctrls` shows what it takes."
            )
