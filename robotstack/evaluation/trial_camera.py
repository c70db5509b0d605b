"""This module keeps a video of each rollout of a trial, and a photo of each placement to set it up by.

Files are named by rollout and by placement, never by run, so that looking at them leaves a trial blind.
"""

import math
from pathlib import Path

import numpy as np

from robotstack.core.files import write_bytes
from robotstack.core.loop import Transition, every
from robotstack.core.robot import Robot
from robotstack.data.images import decode_jpeg, encode_jpeg, jpeg_size
from robotstack.data.video import encode_video
from robotstack.reporting.pages import write_page

OVERLAY_PAGE, _OVERLAY = "overlay.html", "overlay.jpg"
_VIDEO_HZ, _VIDEO_WIDTH = 10, 320  # at most
_VIDEO_FRAMES = 600  # at most, since they wait in memory until the robot stands still


def video_path(folder: Path, rollout: int) -> Path:
    """`rollout` is its row in rollouts.jsonl, from 0."""
    return folder / "videos" / f"{rollout + 1}.mp4"


def photo_path(folder: Path, placement: int) -> Path:
    return folder / "placements" / f"{placement + 1}.jpg"


class VideoRecorder:
    """This films one rollout. In the control loop it only subsamples a frame and keeps it."""

    def __init__(self, camera: str, rate_hz: float, steps: int) -> None:
        period = max(math.ceil(rate_hz / _VIDEO_HZ), math.ceil(steps / _VIDEO_FRAMES))
        self.schedule = every(period, [camera])
        self._camera, self._rate_hz = camera, rate_hz / period
        self._frames: list[np.ndarray] = []

    def add(self, transition: Transition) -> None:
        if self.schedule(transition.index):
            image = transition.observation.images[self._camera]
            stride = math.ceil(image.shape[1] / _VIDEO_WIDTH)
            self._frames.append(image[::stride, ::stride].copy())

    def save(self, path: Path) -> None:
        if min(self._frames[0].shape[:2]) > 1:  # H.264 holds nothing smaller than 2 x 2
            write_bytes(path, encode_video(self._frames, self._rate_hz))


class Overlay:
    """This page shows the camera's view now over the placement as it was first set up."""

    def __init__(self, folder: Path, robot: Robot, camera: str) -> None:
        self._folder, self._robot, self._camera = folder, robot, camera
        self.page = folder / OVERLAY_PAGE
        write_page(self.page, "overlay.html", camera=camera, picture=_OVERLAY)

    def show(self, placement: int) -> None:
        now, photo = self._frame(), photo_path(self._folder, placement)
        stored = photo.read_bytes() if photo.exists() else None
        before = decode_jpeg(stored, jpeg_size(stored)) if stored else now
        write_bytes(self._folder / _OVERLAY, encode_jpeg(overlay(before, now), 85))

    def keep(self, placement: int) -> None:
        """The first set-up of a placement is the one that the others are to match."""
        if not (photo := photo_path(self._folder, placement)).exists():
            write_bytes(photo, encode_jpeg(self._frame(), 90))

    def _frame(self) -> np.ndarray:
        return self._robot.observe([self._camera]).images[self._camera]


def overlay(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Return an even blend, and beside it the frames' difference, which is black once they match."""
    if before.shape != now.shape:  # the camera's size was changed in mid-trial
        return now
    first = before.astype(np.int16)
    return np.hstack([(first + now) // 2, (2 * np.abs(first - now)).clip(max=255)]).astype(np.uint8)
