"""A policy's scene filter: one for each fixed camera, and the warnings that they give."""

import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from robotstack.core.progress import warn
from robotstack.core.robot import ImageSize
from robotstack.policies.scene_filter.camera import CameraFilter, Doubt
from robotstack.policies.scene_filter.corrector import Corrector
from robotstack.policies.tensors import read_tensors, require_same_layout, write_tensors

WARNING_PERIOD = 60.0  # seconds before the same warning is repeated


class SceneFilter:
    """Frames are filtered on the CPU, wherever the policy runs, so it is no submodule of the policy."""

    def __init__(self, cameras: Mapping[str, CameraFilter]) -> None:
        self.cameras = dict(cameras)
        self.correctors = nn.ModuleDict()
        """By a camera's position among the policy's. They lie on the policy's device."""
        self.doubts: dict[str, Doubt] = {}
        """The cameras whose latest frame could not be filtered, and why."""
        self._warned: dict[tuple[str, Doubt], float] = {}

    @classmethod
    def load(
        cls,
        path: Path,
        sizes: Mapping[str, ImageSize],
        joints: int,
        corrected: Mapping[int, tuple[int, ...]] | None = None,
    ) -> "SceneFilter":
        """`corrected` gives the shape of each corrected camera's features, by its position."""
        loaded = cls({camera: CameraFilter(size, joints) for camera, size in sizes.items()})
        loaded.correctors.update({str(index): Corrector(shape) for index, shape in (corrected or {}).items()})
        tensors = read_tensors(path)
        require_same_layout(tensors, loaded._modules().state_dict(), path)
        loaded._modules().load_state_dict(tensors)
        return loaded

    def save(self, path: Path) -> None:
        write_tensors(path, self._modules().state_dict())

    def __call__(self, camera: str, frame: np.ndarray, qpos: np.ndarray) -> np.ndarray:
        """What the policy is shown for a camera's uint8 RGB frame: the same array, if it needs no change."""
        if camera not in self.cameras:
            return frame
        filtered = self.cameras[camera](frame, qpos)
        self.doubts.pop(camera, None)
        if filtered.doubt:
            self.doubts[camera] = filtered.doubt
            self._warn(camera, filtered.doubt)
        return filtered.frame

    def corrected(self, features: list[Tensor], batch: Mapping[str, Tensor]) -> list[Tensor]:
        """Each camera's. In a prediction's batch, `changed.N` marks the frames that the filter changed."""
        return [
            self.correctors[str(index)](own, batch[f"changed.{index}"])
            if str(index) in self.correctors and f"changed.{index}" in batch
            else own
            for index, own in enumerate(features)
        ]

    def _warn(self, camera: str, doubt: Doubt) -> None:
        now = time.monotonic()
        if now - self._warned.get((camera, doubt), -WARNING_PERIOD) >= WARNING_PERIOD:
            self._warned[camera, doubt] = now
            warn(f"The camera {camera} {doubt.value}. Meanwhile the policy sees its frames unfiltered.")

    def _modules(self) -> nn.ModuleList:
        return nn.ModuleList([*self.cameras.values(), *self.correctors.values()])
