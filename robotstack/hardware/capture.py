"""This module captures each camera in a process of its own, into a ring of frames in shared memory.

The control process never waits for a camera once it has started.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from pkgutil import resolve_name

from robotstack.core.clock import Clock
from robotstack.core.messages import RobotstackError
from robotstack.core.process import Child
from robotstack.hardware.clock import yield_to_control_loop
from robotstack.hardware.config import CameraConfig
from robotstack.hardware.frame_ring import SLOTS, Frame, FrameRing, RingHandle

_SOURCES = {
    "realsense": "robotstack.hardware.realsense:RealSense",
    "webcam": "robotstack.hardware.webcam:Webcam",
    "virtual": "robotstack.hardware.virtual.camera:VirtualCamera",
}
"""A source is built as `Source(config, clock)` in its capture process, and has a `description` and `close`.

Its `read` waits for the next frame, whose image need only last until the next call. It returns None after
about half a real second, and raises a RobotstackError if the camera is known to be gone.
"""

STALE_AFTER = 0.15
"""Seconds. With a tick on top, a frozen camera is named within 200 ms."""
FIRST_FRAME_WITHIN = 5.0
"""Seconds from opening a camera."""
RECOVER_WITHIN = 1.0
"""Seconds that a camera is given between episodes, when a pause loses nothing."""
START_WITHIN = 120.0
"""Real seconds for the process to start and to open its camera."""


class Camera:
    """Each camera has its own capture process and ring, since an unplugged RealSense blocks for 15 s."""

    def __init__(self, name: str, config: CameraConfig, clock: Clock) -> None:
        self.name, self.config, self._clock = name, config, clock
        self.description = ""
        self.ring = FrameRing.create(config.size, max(SLOTS, SLOTS * config.fps // 30))
        self._failure: str | None = None
        self._child = Child("capture", _capture, config, clock, self.ring.handle, plugins=False)

    def wait_until_started(self) -> None:
        try:
            if not self._child.ready(START_WITHIN):
                raise RobotstackError("It did not open. Unplug it, plug it in again, and retry.")
            self.description = self._child.receive()
        except (RobotstackError, OSError) as error:
            raise RobotstackError(f"Camera {self.name}: {error}") from error

    def require_fresh(self) -> None:
        now = self._clock.now()  # first, so that a stall of this process cannot age the frame
        captured = self.ring.time(self.ring.count - 1)
        if now - captured > max(STALE_AFTER, 2.5 / self.config.fps):
            raise RobotstackError(
                f"Camera {self.name} has sent no frame for {(now - captured) * 1000:.0f} ms. {self._cause()}"
            )

    def close(self) -> None:
        self._child.close()
        self.ring.close()

    def _cause(self) -> str:
        if self._failure is None and self._child.ready():
            try:
                self._child.receive()
            except (RobotstackError, OSError) as error:
                self._failure = str(error)
        return self._failure or "It is frozen or unplugged: plug it in again, straight into a USB 3 port."


class Cameras:
    def __init__(self, configs: Mapping[str, CameraConfig], clock: Clock) -> None:
        self.watched: set[str] = set()
        """The cameras that `latest` checks, even where it copies no frame of theirs."""
        self._clock = clock
        with ExitStack() as stack:
            self._cameras = {
                name: stack.enter_context(closing(Camera(name, config, clock)))
                for name, config in configs.items()
            }
            for camera in self._cameras.values():
                camera.wait_until_started()
            self.close = stack.pop_all().close
        self.rings = {name: camera.ring.handle for name, camera in self._cameras.items()}

    def wait_for_frames_after(self, time: float) -> None:
        """Wait between episodes, so that no later observation shows an earlier scene."""
        give_up = time + RECOVER_WITHIN
        for camera in self._cameras.values():
            while camera.ring.time(camera.ring.count - 1) < time and self._clock.now() < give_up:
                self._clock.sleep(0.005)
            camera.require_fresh()

    def latest(self, names: Collection[str]) -> dict[str, Frame]:
        """Return copies of the newest frames. A camera that has been asked for stays watched."""
        self.watched.update(names)
        for name in sorted(self.watched):
            self._cameras[name].require_fresh()
        return {name: self._cameras[name].ring.latest() for name in names}


def _capture(parent: Connection, config: CameraConfig, clock: Clock, handle: RingHandle) -> None:
    yield_to_control_loop(clock)
    ring = FrameRing(handle)
    with closing(resolve_name(_SOURCES[config.kind])(config, clock)) as source:
        opened, last = clock.now(), -float("inf")
        while not parent.poll():  # the parent only ever hangs up
            frame = source.read()
            if frame is not None and frame.time > last:  # any other is a repeat
                if frame.image.shape != (*config.size, 3):
                    raise RobotstackError(
                        f"Its frames have the size {list(frame.image.shape[:2])}, not {list(config.size)}. "
                        "Give a size, as [height, width], that the camera has."
                    )
                ring.write(frame)
                last = frame.time
                if ring.count == 1:
                    parent.send(source.description)
            elif ring.count == 0 and clock.now() - opened > FIRST_FRAME_WITHIN:
                raise RobotstackError("It opened, but sends no frames. Unplug it and plug it in again.")
