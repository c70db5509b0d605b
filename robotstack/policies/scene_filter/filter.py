"""A policy's scene filter: one for each fixed camera, and the alarms that they raise."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from robotstack.core.robot import ImageSize
from robotstack.policies.alarms import AlarmWarnings
from robotstack.policies.scene_filter.camera import CameraFilter, Doubt
from robotstack.policies.scene_filter.corrector import Corrector
from robotstack.policies.tensors import read_tensors, require_same_layout, write_tensors


class SceneFilter:
    """Frames are filtered on the CPU, wherever the policy runs, so it is no submodule of the policy."""

    def __init__(self, cameras: Mapping[str, CameraFilter]) -> None:
        self.cameras = dict(cameras)
        self.correctors = nn.ModuleDict()
        """By a camera's position among the policy's. They lie on the policy's device."""
        self.doubts: dict[str, Doubt] = {}
        """The cameras whose latest frame could not be filtered, and why."""
        self._warnings = AlarmWarnings()

    @property
    def alarms(self) -> tuple[str, ...]:
        """The doubts, as sentences."""
        return tuple(_alarm(camera, doubt) for camera, doubt in self.doubts.items())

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

    def __call__(self, camera: str, frame: np.ndarray, qpos: np.ndarray, quiet: bool = False) -> np.ndarray:
        """What the policy is shown for a camera's uint8 RGB frame: the same array, if it needs no change."""
        if camera not in self.cameras:
            return frame
        filtered = self.cameras[camera](frame, qpos)
        self.doubts.pop(camera, None)
        if filtered.doubt:
            self.doubts[camera] = filtered.doubt
            if not quiet:
                self._warnings.show([_alarm(camera, filtered.doubt)])
        return filtered.frame

    def corrected(self, features: list[Tensor], batch: Mapping[str, Tensor]) -> list[Tensor]:
        """Each camera's. In a prediction's batch, `changed.N` marks the frames that the filter changed."""
        return [
            self.correctors[str(index)](own, batch[f"changed.{index}"])
            if str(index) in self.correctors and f"changed.{index}" in batch
            else own
            for index, own in enumerate(features)
        ]

    def _modules(self) -> nn.ModuleList:
        return nn.ModuleList([*self.cameras.values(), *self.correctors.values()])


def _alarm(camera: str, doubt: Doubt) -> str:
    return f"The camera {camera} {doubt.value}."
