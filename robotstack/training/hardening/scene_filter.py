"""The scene filter is the transform that shows a policy its fixed cameras' views as they were recorded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robotstack.core.messages import RobotstackError
from robotstack.encoders.cache import feature_shape
from robotstack.policies.base import Policy
from robotstack.policies.transforms import Transform
from robotstack.training.hardening.camera_filter import CameraFilter, FallbackReason

_HIDDEN = 128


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
        self.doubts: dict[str, FallbackReason] = {}
        """The cameras whose latest frame could not be filtered, and why."""
        corrected = [camera for camera in sizes if config.corrected and camera in config.cameras]
        filters = {camera: CameraFilter(sizes[camera], joints) for camera in config.cameras}
        shapes = {name: feature_shape(policy.encoder, policy.feature, sizes[name]) for name in corrected}
        self.set_parts(filters, {camera: FeatureAdapter(shape) for camera, shape in shapes.items()})

    def set_parts(
        self, cameras: Mapping[str, CameraFilter], correctors: Mapping[str, "FeatureAdapter"]
    ) -> None:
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


class FeatureAdapter(nn.Module):
    """An adapter corrects one camera's features. It treats each token alone, and at first changes nothing."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of one frame's features."""
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(shape))
        self.spread: Tensor = nn.Buffer(torch.ones(shape[-1]))
        self.hidden = nn.Sequential(nn.Linear(shape[-1], _HIDDEN), nn.GELU())
        self.change = nn.Linear(_HIDDEN, shape[-1])
        for parameter in self.change.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, changed: Tensor) -> Tensor:
        """`changed` is 1 for each frame that the filter changed, and 0 for one that is to stay as it is."""
        change = self.spread * self.change(self.hidden((features - self.mean) / self.spread))
        return features + changed.reshape(-1, *[1] * self.mean.ndim) * change
