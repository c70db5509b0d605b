"""This module keeps a camera's latest frames in shared memory. One process writes, and nobody waits.

The memory has no name in the file system, so the kernel frees it with the last process that has it
open, however that process ends.
"""

import os
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from robotstack.core.robot import ImageSize

SLOTS = 64
"""Two seconds at 30 fps: how far a reader may fall behind."""


class Frame(NamedTuple):
    image: np.ndarray
    """Upright uint8 RGB, height x width x 3."""
    time: float
    """When it was captured, on the rig's clock."""


@dataclass(frozen=True)
class RingHandle:
    """A handle is picklable. Another process can attach with it for as long as the rig is open."""

    path: str
    size: ImageSize
    slots: int

    @property
    def layout(self) -> np.dtype:
        images = ("images", np.uint8, (self.slots, *self.size, 3))
        return np.dtype([("count", np.int64), ("times", np.float64, (self.slots,)), images])


class FrameRing:
    """Frames are numbered from 0. `FrameRing(handle)` attaches to a ring that exists."""

    def __init__(self, handle: RingHandle, descriptor: int | None = None) -> None:
        self.handle, self._owned = handle, descriptor
        shared = np.asarray(np.memmap(handle.path, handle.layout, "r+"))
        self._count, self._times, self._images = shared["count"], shared["times"][0], shared["images"][0]

    @classmethod
    def create(cls, size: ImageSize, slots: int = SLOTS) -> Self:
        descriptor = os.memfd_create("robotstack-frames")
        handle = RingHandle(f"/proc/{os.getpid()}/fd/{descriptor}", size, slots)
        os.ftruncate(descriptor, handle.layout.itemsize)
        return cls(handle, descriptor)

    @property
    def count(self) -> int:
        """Return how many frames have been written."""
        return int(self._count[0])

    @property
    def oldest(self) -> int:
        """Return the number of the oldest frame that is whole: the one before it is being overwritten."""
        return max(self.count - self.handle.slots + 1, 0)

    def write(self, frame: Frame) -> None:
        slot = self.count % self.handle.slots
        self._images[slot], self._times[slot] = frame
        self._count[0] += 1

    def time(self, number: int) -> float:
        return float(self._times[number % self.handle.slots])

    def read(self, number: int) -> Frame | None:
        """Return a copy of a frame that has been written, or None if it has been overwritten since."""
        frame = Frame(self._images[number % self.handle.slots].copy(), self.time(number))
        return frame if number >= self.oldest else None

    def latest(self) -> Frame:
        """Return a copy of the newest frame. There must be one."""
        while (frame := self.read(self.count - 1)) is None:
            pass
        return frame

    def close(self) -> None:
        """End the handle's validity. The memory goes with the last ring that is attached to it."""
        if self._owned is not None:
            os.close(self._owned)
            self._owned = None


class FrameReader:
    """A reader gives every frame of a ring in order, from the one that was the newest at time `since`."""

    def __init__(self, handle: RingHandle, since: float = float("inf")) -> None:
        self._ring = ring = FrameRing(handle)
        self._next = max(ring.count - 1, 0)
        while self._next > ring.oldest and ring.time(self._next) > since:
            self._next -= 1
        self.last_time = -float("inf")
        """The time of the frame that was read last."""
        self.missed = 0
        """Frames that were overwritten before this reader came to them."""

    def read(self) -> Frame | None:
        """Return the next frame without waiting, or None if it has not been captured yet."""
        while self._next < self._ring.count:
            frame = self._ring.read(self._next)
            self._next += 1
            if frame is not None:
                self.last_time = frame.time
                return frame
            self.missed += 1
        return None
