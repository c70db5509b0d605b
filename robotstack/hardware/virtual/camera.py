"""This module renders a virtual camera in its capture process, from a pose in a shared file."""

import json
import time
from pathlib import Path

import numpy as np

from robotstack.core.clock import Clock
from robotstack.core.messages import RobotstackError
from robotstack.hardware.config import CameraConfig
from robotstack.hardware.frame_ring import Frame

VIEWS = ("top", "front", "left_wrist", "right_wrist")
MAX_VIEWS = 16
CONDITIONS = ("working", "frozen", "unplugged")
POSE_FILE, RENDERING_FILE = "pose", "rendering.json"
SHARED = np.dtype(
    [
        ("qpos", np.float64, 1024),  # the arms, and as much of the rest as the scene's objects need
        ("seed", np.int64),  # of the episode
        ("began", np.float64),  # when it did, on the rig's clock; infinite before the first
        ("due", np.float64, MAX_VIEWS),  # when each camera's next frame is, on the rig's clock
        ("seen_at", np.float64, MAX_VIEWS),  # when it said so, on the machine's; 0 unless it is running
        ("condition", np.int8, MAX_VIEWS),
    ],
    align=True,
)


class VirtualCamera:
    """This is a camera source whose `device` is the virtual rig's folder, and its `serial` a view's name."""

    def __init__(self, config: CameraConfig, clock: Clock) -> None:
        folder, self._view = Path(str(config.device)), str(config.serial)
        if not (folder / POSE_FILE).exists():
            raise RobotstackError("Its virtual rig has stopped. Start one with `robotstack rig virtual`.")
        self._shared = np.memmap(folder / POSE_FILE, SHARED, "r+")[0]
        rendering = json.loads((folder / RENDERING_FILE).read_text())
        if self._view not in (views := rendering.get("views", VIEWS)):
            raise RobotstackError(
                f"No camera has the serial number {self._view}. Present: {', '.join(views)}."
            )
        self._index = views.index(self._view)
        self.description = f"virtual, {'rendered' if rendering['rendered'] else 'a test pattern'}"
        self._clock, self._period, self._due = clock, 1 / config.fps, 0.0
        self._scene, self._image = None, _pattern(config.size, self._index)
        if rendering["rendered"]:
            from robotstack.hardware.virtual.scene import TASK, open_scene

            shifts, task = tuple(rendering["shifts"]), rendering.get("task", TASK)
            self._scene, self._seed = open_scene(shifts, config.size, rendering["kit"], task), 0
            self._image = self._scene.draw(self._view)

    def read(self) -> Frame | None:
        index = self._index
        self._due = self._due or self._clock.now()
        self._shared["due"][index], self._shared["seen_at"][index] = self._due, time.monotonic()
        self._clock.sleep(self._due - self._clock.now())
        now = self._clock.now()
        self._due = max(self._due + self._period, now)
        condition = CONDITIONS[self._shared["condition"][index]]
        if condition == "unplugged":
            raise RobotstackError("It was unplugged. Plug it in again.")
        if condition == "frozen":
            return None
        if self._scene is None:
            self._image[:8] = np.roll(self._image[:8], 1, axis=1)  # so that no two frames are the same
            return Frame(self._image, now)
        if moving := self._scene.shifts_move:
            if (seed := int(self._shared["seed"])) != self._seed:
                self._seed = seed
                self._scene.restart_moving_shifts(seed)
            self._scene.data.time = now - self._shared["began"]
        qpos = self._shared["qpos"][: self._scene.model.nq]
        if moving or np.abs(self._scene.data.qpos - qpos).max() > 1e-4:  # radians or metres
            self._scene.data.qpos = qpos
            self._image = self._scene.draw(self._view)
        return Frame(self._scene.develop(self._image, self._view, now), now)

    def close(self) -> None:
        self._shared["seen_at"][self._index] = 0
        if self._scene:
            self._scene.close()


def _pattern(size: tuple[int, int], seed: int) -> np.ndarray:
    """Draw blocks under a sensor's noise, which cost a JPEG encoder about as much as a real view."""
    random = np.random.default_rng(seed)
    rows, columns = (np.arange(side) * 12 // side for side in size)
    blocks = random.integers(20, 235, (12, 12, 3))[rows][:, columns]
    return (blocks + random.integers(-4, 5, blocks.shape)).astype(np.uint8)
