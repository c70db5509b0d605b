"""A policy's scene filter: one for each fixed camera, and the warnings that they give."""

import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import nn

from robotstack.core.progress import warn
from robotstack.core.robot import ImageSize
from robotstack.policies.scene_filter.camera import CameraFilter, Doubt
from robotstack.policies.tensors import read_tensors, require_same_layout, write_tensors

WARNING_PERIOD = 60.0  # seconds before the same warning is repeated


class SceneFilter:
    """It runs on the CPU, wherever the policy does. That is why it is no submodule of the policy."""

    def __init__(self, cameras: Mapping[str, CameraFilter]) -> None:
        self.cameras = dict(cameras)
        self.doubts: dict[str, Doubt] = {}
        """The cameras whose latest frame could not be filtered, and why."""
        self._warned: dict[tuple[str, Doubt], float] = {}

    @classmethod
    def load(cls, path: Path, sizes: Mapping[str, ImageSize], joints: int) -> "SceneFilter":
        loaded, tensors = (
            cls({camera: CameraFilter(size, joints) for camera, size in sizes.items()}),
            read_tensors(path),
        )
        require_same_layout(tensors, loaded._modules().state_dict(), path)
        loaded._modules().load_state_dict(tensors)
        return loaded

    def save(self, path: Path) -> None:
        write_tensors(path, self._modules().state_dict())

    def __call__(self, camera: str, frame: np.ndarray, qpos: np.ndarray) -> np.ndarray:
        """What the policy is shown for a camera's frame. Both are uint8 RGB."""
        if camera not in self.cameras:
            return frame
        filtered = self.cameras[camera](frame, qpos)
        self.doubts.pop(camera, None)
        if filtered.doubt:
            self.doubts[camera] = filtered.doubt
            self._warn(camera, filtered.doubt)
        return filtered.frame

    def _warn(self, camera: str, doubt: Doubt) -> None:
        now = time.monotonic()
        if now - self._warned.get((camera, doubt), -WARNING_PERIOD) >= WARNING_PERIOD:
            self._warned[camera, doubt] = now
            warn(f"The camera {camera} {doubt.value}. Meanwhile the policy sees its frames unfiltered.")

    def _modules(self) -> nn.ModuleList:
        return nn.ModuleList(self.cameras.values())
