"""The scene filter is the transform that shows a policy its fixed cameras' views as they were recorded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robotstack.core.messages import RobotstackError
from robotstack.encoders.cache import feature_shape
from robotstack.policies.base import Policy
from robotstack.policies.transforms import Transform
from robotstack.training.hardening.alarms import Doubt, contrast
from robotstack.training.hardening.camera_filter import CameraFilter

_HIDDEN = 128
_VERSION_1_NAMES = {
    "scene": "scenes",
    "occupancy": "occupancy",
    "tolerance": "tolerance",
    "familiar_change": "usual_clutter",
    "beyond_rest": "areas",
    "least_foreground": "least_pixels",
    "most_objects": None,
}


@dataclass(frozen=True)
class SceneFilterConfig:
    cameras: tuple[str, ...] = ()
    """The fixed cameras, whose frames are filtered."""
    corrected: bool = False
    """Whether the features of the frames that it changes are corrected."""


class SceneFilter(Transform):
    name = "scene_filter"
    config_type = SceneFilterConfig

    def __init__(self, config: SceneFilterConfig, policy: Policy) -> None:
        super().__init__(config, policy)
        sizes, joints = policy.info.cameras, len(policy.info.joint_names)
        if not (set(config.cameras) <= set(sizes) and policy.encoder):
            raise RobotstackError("A scene filter needs the policy's fixed cameras, which `harden` finds.")
        self._all_cameras = tuple(sizes)
        self.least_contrast: Tensor = nn.Buffer(torch.zeros(len(sizes)))
        """With less, a camera counts as covered. Moving cameras have one too."""
        self._latest: dict[str, dict[Doubt, Tensor]] = {}
        corrected = [camera for camera in sizes if config.corrected and camera in config.cameras]
        filters = {camera: CameraFilter(sizes[camera], joints) for camera in config.cameras}
        shapes = {name: feature_shape(policy.encoder, policy.feature, sizes[name]) for name in corrected}
        self.set_parts(filters, {camera: FeatureAdapter(shape) for camera, shape in shapes.items()})

    def set_parts(
        self, cameras: Mapping[str, CameraFilter], correctors: Mapping[str, "FeatureAdapter"]
    ) -> None:
        """The stored file numbers these, the filters first, since a camera's name may hold a dot."""
        self.cameras, self.correctors = dict(cameras), dict(correctors)
        self.config = SceneFilterConfig(tuple(cameras), bool(correctors))
        self._modules.clear()
        for number, part in enumerate([*cameras.values(), *correctors.values()]):
            self.add_module(str(number), part)

    def frame(self, camera: str, frame: Tensor, qpos: Tensor) -> Tensor:
        doubts = {Doubt.COVERED: contrast(frame) < self.least_contrast[self._all_cameras.index(camera)]}
        if camera in self.cameras:
            frame, others = self.cameras[camera](frame, qpos)
            doubts |= {doubt: holds & ~doubts[Doubt.COVERED] for doubt, holds in others.items()}
        self._latest[camera] = doubts
        return frame

    def correct_features(self, camera: str, features: Tensor, changed: Tensor) -> Tensor:
        return self.correctors[camera](features, changed) if camera in self.correctors else features

    @property
    def doubts(self) -> dict[str, Doubt]:
        """Return the cameras whose latest frame should not be acted on, and the first reason for each."""
        latest = self._latest.copy()  # in training, other threads are filtering frames meanwhile
        return {camera: doubt for camera, own in latest.items() for doubt in reversed(own) if own[doubt]}

    @property
    def alarms(self) -> tuple[str, ...]:
        return tuple(sentence for sentence, holds in self.alarm_flags().items() if holds)

    def alarm_flags(self) -> dict[str, Tensor]:
        latest = self._latest.copy().items()
        return {f"The camera {name} {doubt.value}.": own[doubt] for name, own in latest for doubt in own}

    def migrated(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Version 1 had no test for a covered lens or a person, and kept its two backgrounds apart."""
        if "0.empty.scene" not in stored:
            return stored
        tensors = self.state_dict() | stored
        for number in range(len(self.cameras)):
            for old, new in _VERSION_1_NAMES.items():
                both = torch.stack([tensors.pop(f"{number}.{each}.{old}") for each in ("empty", "at_start")])
                if old in ("beyond_rest", "least_foreground"):  # of one object, which has any colour
                    tensors[f"{number}.{new}"][:, 0] = both[:, 0] if both.ndim > 1 else both
                elif new:
                    tensors[f"{number}.{new}"] = both
            for name in (f"{number}.segmenter.head.1.{kind}" for kind in ("weight", "bias")):
                # Whatever is no foreground was foreign to it. Each output has four rows.
                tensors[name] = torch.cat([stored[name], -stored[name][:4], -stored[name][:4]])
        return tensors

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
