"""The scene filter is the transform that shows a policy its fixed cameras' views as they were recorded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robotstack.core.errors import RobotstackError
from robotstack.encoders.cache import feature_shape
from robotstack.policies.base import Policy
from robotstack.policies.transforms import Transform
from robotstack.training.hardening.camera_filter import CameraFilter, Doubt
from robotstack.training.hardening.corrector import Corrector


@dataclass(frozen=True)
class SceneFilterConfig:
    cameras: tuple[str, ...] = ()
    """The fixed cameras, whose frames are filtered."""
    corrected: bool = False
    """Whether the features of the frames that it changes are corrected."""


class SceneFilter(Transform):
    name = "scene_filter"
    config_type = SceneFilterConfig
    unexportable = "part of it runs outside PyTorch's graph"

    def __init__(self, config: SceneFilterConfig, policy: Policy) -> None:
        super().__init__(config, policy)
        sizes, joints = policy.info.cameras, len(policy.info.joint_names)
        if not (config.cameras and set(config.cameras) <= set(sizes) and policy.encoder):
            raise RobotstackError("A scene filter needs the policy's fixed cameras, which `harden` finds.")
        self.doubts: dict[str, Doubt] = {}
        """The cameras whose latest frame could not be filtered, and why."""
        corrected = [camera for camera in sizes if config.corrected and camera in config.cameras]
        self.set_parts(
            {camera: CameraFilter(sizes[camera], joints) for camera in config.cameras},
            {
                name: Corrector(feature_shape(policy.encoder, policy.feature, sizes[name]))
                for name in corrected
            },
        )

    def set_parts(self, cameras: Mapping[str, CameraFilter], correctors: Mapping[str, Corrector]) -> None:
        """The stored file numbers these, the filters first, since a camera's name may hold a dot."""
        self.cameras, self.correctors = dict(cameras), dict(correctors)
        self.config = replace(self.config, corrected=bool(correctors))
        for number, part in enumerate([*cameras.values(), *correctors.values()]):
            self.add_module(str(number), part)

    def frame(self, camera: str, frame: Tensor, qpos: Tensor) -> Tensor:
        if camera not in self.cameras:
            return frame
        pixels = frame.numpy()
        filtered = self.cameras[camera](pixels, qpos.numpy())
        self.doubts.pop(camera, None)
        if filtered.doubt:
            self.doubts[camera] = filtered.doubt
        return frame if filtered.frame is pixels else torch.from_numpy(filtered.frame)

    def correct_features(self, camera: str, features: Tensor, changed: Tensor) -> Tensor:
        return self.correctors[camera](features, changed) if camera in self.correctors else features

    @property
    def alarms(self) -> tuple[str, ...]:
        doubts = self.doubts.copy()  # in training, other threads are filtering frames meanwhile
        return tuple(f"The camera {camera} {doubt.value}." for camera, doubt in doubts.items())

    def device_modules(self) -> Iterable[nn.Module]:
        return self.correctors.values()
