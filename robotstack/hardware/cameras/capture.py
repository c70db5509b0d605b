"""A rig's cameras, as the control process sees them: it never waits for one once they have started."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection

from robotstack.core.clock import Clock
from robotstack.core.errors import RobotstackError
from robotstack.core.process import Child
from robotstack.hardware.cameras.ring import SLOTS, FrameRing, RingHandle
from robotstack.hardware.cameras.source import Frame, open_source
from robotstack.hardware.clock import yield_to_control_loop
from robotstack.hardware.config import CameraConfig

STALE_AFTER = 0.15
"""Seconds. With a tick on top, a frozen camera is named within 200 ms."""
FIRST_FRAME_WITHIN = 5.0
"""Seconds from opening a camera."""
RECOVER_WITHIN = 1.0
"""Seconds that a camera is given between episodes, when a pause loses nothing."""
START_WITHIN = 120.0
"""Real seconds for the process to start and to open its camera."""
NICENESS = 10


class Camera:
    """One capture process and its ring. A RealSense that is unplugged blocks for 15 s, hence one each."""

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

    def fresh_time(self) -> float:
        """When the newest frame was captured. A stale one is an error."""
        now = self._clock.now()  # first, so that a stall of this process cannot age the frame
        captured = self.ring.time(self.ring.count - 1)
        if now - captured > max(STALE_AFTER, 2.5 / self.config.fps):
            raise RobotstackError(
                f"Camera {self.name} has sent no frame for {(now - captured) * 1000:.0f} ms. {self._cause()}"
            )
        return captured

    def wait_for_frame_after(self, time: float) -> None:
        while self.ring.time(self.ring.count - 1) < time and self._clock.now() < time + RECOVER_WITHIN:
            self._clock.sleep(0.005)
        self.fresh_time()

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
        self._watched: set[str] = set()
        with ExitStack() as stack:
            self._cameras = {
                name: stack.enter_context(closing(Camera(name, config, clock)))
                for name, config in configs.items()
            }
            for camera in self._cameras.values():
                camera.wait_until_started()
            self._stack = stack.pop_all()

    @property
    def rings(self) -> dict[str, RingHandle]:
        """For `FrameReader`, in any process."""
        return {name: camera.ring.handle for name, camera in self._cameras.items()}

    def wait_for_frames_after(self, time: float) -> None:
        """So that no later observation shows an earlier scene. For use between episodes."""
        for camera in self._cameras.values():
            camera.wait_for_frame_after(time)

    def watch(self, names: Collection[str]) -> None:
        """Have every later `latest` check these cameras too, until `unwatch`. Copies no frame."""
        self._watched.update(names)

    def unwatch(self) -> None:
        self._watched.clear()

    def times(self, names: Collection[str]) -> dict[str, float]:
        """When each camera's newest frame was captured, without copying it. A stale one is an error."""
        return {name: self._cameras[name].fresh_time() for name in names}

    def latest(self, names: Collection[str]) -> dict[str, Frame]:
        """Copies of the newest frames. A camera that has been asked for stays watched."""
        self.watch(names)
        self.times(sorted(self._watched))
        return {name: self._cameras[name].ring.latest() for name in names}

    def close(self) -> None:
        self._stack.close()


def _capture(parent: Connection, config: CameraConfig, clock: Clock, handle: RingHandle) -> None:
    yield_to_control_loop(clock)
    ring = FrameRing(handle)
    with closing(open_source(config, clock)) as source:
        opened, last = clock.now(), -float("inf")
        while not parent.poll():  # the parent only ever hangs up
            frame = source.read()
            if frame is not None and frame.time > last:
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
