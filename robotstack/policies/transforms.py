"""A transform is a step between a robot and a policy's network, and a checkpoint stores its list of them.

Training, prediction, serving and export all run that one list, so they cannot disagree.
"""

import hashlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.config import from_plain, to_plain
from robotstack.core.features import IMAGES, QPOS
from robotstack.core.messages import RobotstackError
from robotstack.core.registry import TRANSFORMS
from robotstack.core.stamps import loaded_code_stamp
from robotstack.data.episode import Episode
from robotstack.policies.graphs import Batch
from robotstack.policies.info import AlarmWarnings
from robotstack.policies.transform_catalogue import StoredTransform

if TYPE_CHECKING:
    from robotstack.policies.base import Policy

_CHANGED = "changed."


@dataclass(frozen=True)
class NoSettings:
    pass


class Transform(nn.Module):
    """A subclass overrides the methods that it needs. Its buffers and parameters go into the checkpoint.

    Write it in torch, and draw no random numbers: it can then be exported, and its frames can be cached.
    """

    name: ClassVar[str]
    """Its name in `--transforms` and in checkpoints."""
    config_type: ClassVar[type] = NoSettings
    """The dataclass of its settings."""
    live_only: ClassVar[bool] = False
    """True if it makes a camera's frames look like recorded ones, so that those are left alone."""
    unexportable: ClassVar[str | None] = None
    """The reason, if it cannot be part of an ONNX file."""

    def __init__(self, config: Any, policy: "Policy") -> None:
        """Take the sizes that are needed from `policy`, and keep no reference to it."""
        super().__init__()
        self.config = config

    def fit(self, episodes: Sequence[Episode]) -> None:
        """Learn from the training episodes, as the earlier transforms show them, before a new run starts."""

    def frame(self, camera: str, frame: Tensor, qpos: Tensor) -> Tensor:
        """Return the frame to show, or this same tensor. Both are uint8, height x width x 3, on the CPU."""
        return frame

    def correct_features(self, camera: str, features: Tensor, changed: Tensor) -> Tensor:
        """Adjust the encoder's output in a prediction. `changed` is 1 for each frame that `frame` changed."""
        return features

    def inputs(self, batch: Batch) -> Batch:
        """Change `qpos`, `state` and, in training, `actions`. They are normalised afterwards."""
        return batch

    def outputs(self, actions: Tensor, batch: Batch) -> Tensor:
        """Undo on predicted actions what `inputs` does to demonstrated ones. `batch` is what `inputs` got."""
        return actions

    @property
    def alarms(self) -> tuple[str, ...]:
        """Return sentences that say why the latest observation should not be acted on."""
        return ()

    def alarm_flags(self) -> dict[str, Tensor]:
        """Return every alarm that it can raise, with whether it now holds, for an exported file to give."""
        return {}

    def migrated(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a checkpoint's tensors in today's layout."""
        return stored

    def device_modules(self) -> Iterable[nn.Module]:
        """Return what goes on the policy's device. By default, all of it, unless it works on frames."""
        return [] if self.overrides("frame") else [self]

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Transform, method)

    def stored(self) -> StoredTransform:
        return StoredTransform(self.name, to_plain(self.config), TRANSFORMS.plugin_of(self.name))


def build_transform(stored: StoredTransform, policy: "Policy", source: object) -> Transform:
    """Build an unfitted transform. A checkpoint can only name a registered one, and never code to run."""
    given, _ = TRANSFORMS.find(stored.name, stored.plugin)
    kind = pkgutil.resolve_name(given) if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, Transform)):
        raise RobotstackError(f"The transform {stored.name!r} is not a subclass of robotstack.Transform.")
    if getattr(kind, "name", None) != stored.name:  # or its checkpoints would not load
        raise RobotstackError(f'{kind.__name__} needs `name = "{stored.name}"`, as it was registered.')
    return kind(from_plain(kind.config_type, stored.config, source), policy).eval()


class TransformList:
    """This holds one policy's transforms, in the order in which an observation passes through them."""

    def __init__(self, transforms: Iterable[Transform] = ()) -> None:
        self._transforms = tuple(transforms)
        self._warnings = AlarmWarnings()

    def __iter__(self) -> Iterator[Transform]:
        return iter(self._transforms)

    @property
    def alarms(self) -> tuple[str, ...]:
        return tuple(alarm for transform in self for alarm in transform.alarms)

    def warn(self) -> None:
        """Show the alarms of the latest observation, unless they were shown lately."""
        self._warnings.show(self.alarms)

    def frames(self, observation: Batch, live: bool = True) -> Batch:
        """Transform the frames of one observation, whose tensors have no batch axis.

        Args:
            observation: `qpos`, and any of the cameras' frames.
            live: False for frames that were recorded.
        """
        result = dict(observation)
        for transform in (each for each in self if live or not each.live_only):
            for name in (name for name in observation if name.startswith(IMAGES)):
                camera, before = name.removeprefix(IMAGES), result[name]
                result[name] = after = transform.frame(camera, before, observation[QPOS])
                if not isinstance(after, Tensor) or (after.shape, after.dtype) != (before.shape, torch.uint8):
                    raise RobotstackError(
                        f"The transform {transform.name!r} must return a uint8 tensor of the frame's own "
                        f"shape, {tuple(before.shape)}."
                    )
                if transform.overrides("correct_features"):
                    changed = torch.tensor(False) if after is before else (after != before).any()
                    result[f"{_CHANGED}{transform.name}.{camera}"] = changed.float()
        return result

    def correct_features(self, camera: str, features: Tensor, batch: Batch) -> Tensor:
        for transform in self:
            if (changed := batch.get(f"{_CHANGED}{transform.name}.{camera}")) is not None:
                features = transform.correct_features(camera, features, changed)
        return features

    def inputs(self, batch: Batch) -> Batch:
        for transform in self:
            batch = transform.inputs(batch)
        return batch

    def around(self, network: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Return the network's actions, with each transform's `inputs` before it and `outputs` after it."""
        received = []
        for transform in self:
            received.append((transform, batch))
            batch = transform.inputs(batch)
        actions = network(batch)
        for transform, own in reversed(received):
            actions = transform.outputs(actions, own)
        return actions

    def episodes(self, episodes: Sequence[Episode], joints: int) -> list[Episode]:
        """Return the episodes with the frames that the network is shown. The policy takes `joints`."""
        acting = [each for each in self if each.overrides("frame") and not each.live_only]
        if not acting:
            return list(episodes)
        digest = hashlib.sha256()
        for transform in acting:  # the code counts too, so that an edited plug-in gets no stale features
            digest.update(repr(transform.stored()).encode())
            code = loaded_code_stamp([type(transform).__module__], TRANSFORMS.source_of(transform.name))
            digest.update(code.encode())
            for tensor in transform.state_dict().values():
                digest.update(tensor.cpu().numpy().tobytes())
        return [_TransformedEpisode(episode, self, digest.hexdigest(), joints) for episode in episodes]


class _TransformedEpisode(Episode):
    def __init__(self, episode: Episode, transforms: TransformList, digest: str, joints: int) -> None:
        self.path, self.info, self.rate_hz = episode.path, episode.info, episode.rate_hz
        self.joint_names, self.action_names = episode.joint_names, episode.action_names
        self.image_sizes = episode.image_sizes
        self._episode, self._transforms, self._digest = episode, transforms, digest
        self._qpos = torch.tensor(episode.qpos[:, :joints], dtype=torch.float32)
        self._index = {camera: episode.frame_index(camera) for camera in episode.cameras}

    def __len__(self) -> int:
        return len(self._episode)

    def column(self, name: str) -> np.ndarray | None:
        return self._episode.column(name)

    def frame_index(self, camera: str) -> np.ndarray:
        return self._index[camera]

    @torch.no_grad()
    def frame(self, camera: str, number: int) -> np.ndarray:
        row = int(np.argmax(self._index[camera] == number))
        frame = torch.from_numpy(np.array(self._episode.frame(camera, number)))
        shown = self._transforms.frames({QPOS: self._qpos[row], IMAGES + camera: frame}, live=False)
        self._transforms.warn()
        return shown[IMAGES + camera].numpy()

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._episode.fingerprint()} {self._digest}".encode()).hexdigest()
