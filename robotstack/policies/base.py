"""A policy takes one observation and gives a chunk of actions, both in the robot's units."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.features import IMAGES, QPOS, STATE, TASK, Feature
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Observation
from robotstack.encoders.base import Encoder
from robotstack.monitor.model import Monitor
from robotstack.policies.acceleration import Accelerator, Batch, memory_advice
from robotstack.policies.errors import broken_method
from robotstack.policies.info import AlarmWarnings, PolicyInfo, WarmUpObservation
from robotstack.policies.reader import CODE_SIZE, SentenceReader
from robotstack.policies.runs import Derivation
from robotstack.policies.transforms import Transform, TransformList

ENCODED = "encoded."
"""In a batch, this and a camera's name hold the encoder's output, in place of the camera's frames."""
GPU_BATCH = 8
"""Batches are padded to this on a GPU. Rounding depends on a batch's size, and results must not."""


class Policy(nn.Module, ABC):
    """A policy is a network over batches, which are dicts of tensors under the names of its features.

    - `qpos` and `state` are batch x values, not yet normalised. Either may have no values.
    - `images.CAMERA` is uint8, batch x height x width x 3; or `encoded.CAMERA` is the encoder's output.
    - With several tasks, `task` is the number of each row's. `vector` turns it into the task's code.
    - In training, `actions` is batch x chunk x actions, and `padded` is true past an episode's end.
    """

    method: ClassVar[str]
    """Its name in commands and checkpoints."""
    config_type: ClassVar[type]
    feature: ClassVar[Literal["tokens", "pooled"]] = "pooled"
    """Which of the encoder's outputs it takes."""
    deterministic: ClassVar[bool] = False
    """True promises that a prediction draws no random numbers, which lets a GPU make several at once."""
    qpos_mean: Tensor
    qpos_std: Tensor
    state_mean: Tensor
    state_std: Tensor
    action_mean: Tensor
    action_std: Tensor
    task_codes: Tensor

    def __init__(self, config: Any, info: PolicyInfo, encoder: Encoder | None) -> None:
        super().__init__()
        self.config = config
        self.info = info
        self.encoder = encoder
        """None for a policy on privileged state."""
        self.chunk = 1
        """Actions in one prediction."""
        self.reference_frames: dict[str, np.ndarray] = {}
        """What each camera showed at the start of a demonstration, where that is known."""
        self.derivation: Derivation | None = None
        self.monitor: Monitor | None = None
        """What watches its rollouts. It changes no prediction."""
        self.transform_list = TransformList()
        """These are no submodules, since those that work on frames stay on the CPU."""
        self.batch_alarms: list[tuple[str, ...]] = []
        """After `predict_batch`, the alarms of each of its observations."""
        self._collated_alarms: Sequence[tuple[str, ...]] = ()
        sizes = {QPOS: len(info.joint_names), STATE: info.state_size, "action": len(info.action_names)}
        for name, size in sizes.items():
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))
        self.vector_size = sizes[QPOS] + sizes[STATE]
        self.reader = SentenceReader(info)
        self._doubts: tuple[str, ...] = ()
        self._doubt_warnings = AlarmWarnings()
        if info.tasks:
            self.register_buffer("task_codes", torch.eye(len(info.tasks), CODE_SIZE))
            self.vector_size += CODE_SIZE
        self._use(Accelerator("cpu"))

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return normalised actions, batch x chunk x actions."""

    def predict(self, observation: Observation, *, seed: int | None = None) -> np.ndarray:
        """Return steps x actions, in robot units. The first step belongs to this observation.

        A policy that samples with torch gives the same chunk for the same `seed`, any integer from 0 up.
        """
        with self.accelerator.seeded(seed):
            return self._predict([observation])[0]

    def predict_batch(
        self, observations: Sequence[Observation], *, seeds: Sequence[int | None] | None = None
    ) -> list[np.ndarray]:
        """Return a chunk for each observation and its seed. No chunk depends on the rest of the batch."""
        chunks: list[np.ndarray] = []
        self.batch_alarms = []
        if self.deterministic and self.accelerator.on_gpu:
            for start in range(0, len(observations), GPU_BATCH):
                chunks.extend(self._predict(observations[start : start + GPU_BATCH], GPU_BATCH))
                self.batch_alarms += self._collated_alarms
            return chunks
        seeds = [None] * len(observations) if seeds is None else seeds
        for observation, seed in zip(observations, seeds, strict=True):
            with self.accelerator.seeded(seed):  # here, since a subclass's own `predict` may take no seed
                chunks.append(self.predict(observation))
            self.batch_alarms.append(self.alarms)
        return chunks

    def preprocess(self, observation: Observation) -> Observation:
        """Return the observation with the frames that the network is shown, at the cameras' own sizes."""
        shown = self._transformed(observation, live=True)
        images = {camera: shown[IMAGES + camera].numpy() for camera in self.info.cameras}
        return replace(observation, images=images)

    @property
    def alarms(self) -> tuple[str, ...]:
        """Return why it doubts the latest observation, whose chunk no real robot should then play."""
        return (*self.transform_list.alarms, *self._doubts)

    def watcher(self) -> Callable[[Observation], tuple[str, ...]] | None:
        """Return a function from an observation to its frames' alarms, or None if no transform raises any.

        It has its own copy of the transforms, so it changes no prediction, and another thread may call it.
        """
        if not any(transform.overrides("alarms") for transform in self.transform_list):
            return None
        own = TransformList(copy.deepcopy(list(self.transform_list)))

        @torch.no_grad()
        def watch(observation: Observation) -> tuple[str, ...]:
            own.frames(self._checked(observation))
            return own.alarms

        return watch

    def set_transforms(self, transforms: Iterable[Transform]) -> None:
        """Replace the list. Each transform also becomes an attribute under its name, where that is free."""
        for old in self.transform_list:
            if vars(self).get(old.name) is old:
                del vars(self)[old.name]
        self.transform_list = TransformList(transforms)
        vars(self).update({each.name: each for each in self.transform_list if not hasattr(self, each.name)})

    def run_on(self, accelerator: Accelerator) -> Self:
        self._use(accelerator)
        for transform in self.transform_list:
            for module in transform.device_modules():
                accelerator.place(module)
        return accelerator.place(self)

    def set_scale(self, name: Literal["qpos", "state", "action"], mean: np.ndarray, std: np.ndarray) -> None:
        self.get_buffer(f"{name}_mean").copy_(torch.tensor(mean))
        self.get_buffer(f"{name}_std").copy_(torch.tensor(std))

    def vector(self, batch: Batch) -> Tensor:
        """Return the joints and the state, normalised, and then any task's code: batch x vector_size."""
        qpos = (batch[QPOS] - self.qpos_mean) / self.qpos_std
        code = [self.task_codes[batch[TASK]]] if self.info.tasks else []
        return torch.cat([qpos, (batch[STATE] - self.state_mean) / self.state_std, *code], 1)

    def targets(self, batch: Batch) -> Tensor:
        """Return the demonstrated actions, normalised."""
        return (batch["actions"] - self.action_mean) / self.action_std

    def see(self, batch: Batch) -> list[Tensor]:
        """Return each camera's features. Cameras of one size pass through the encoder as one batch."""
        cameras = self.info.cameras
        if self.encoder is None or all(ENCODED + camera in batch for camera in cameras):
            return [batch[ENCODED + camera].float() for camera in cameras]
        features: dict[str, Tensor] = {}
        frozen = not any(parameter.requires_grad for parameter in self.encoder.parameters())
        for size in dict.fromkeys(cameras.values()):
            alike = [camera for camera in cameras if cameras[camera] == size]
            frames = torch.cat([batch[IMAGES + camera] for camera in alike])
            # A frozen encoder stays out of bf16, so that training sees the features that predictions will.
            with torch.autocast(frames.device.type, enabled=False) if frozen else nullcontext():
                encoded = getattr(self.encoder, self.feature)(frames)
            features.update(zip(alike, encoded.chunk(len(alike)), strict=True))
        return [self.transform_list.correct_features(camera, features[camera], batch) for camera in cameras]

    @torch.no_grad()
    def encode(self, frames: np.ndarray) -> np.ndarray:
        """Return the features that this policy takes, for a batch of uint8 frames."""
        with self.accelerator.float32():
            on_device = torch.from_numpy(frames).to(self.accelerator.device)
            return getattr(self.encoder, self.feature)(on_device).float().cpu().numpy()

    def collate(self, observations: Sequence[Observation], live: bool = True) -> Batch:
        """Check the observations, transform their frames, and stack them on the host.

        Frames that are not `live` come from a recording.
        """
        shown = [(self._transformed(each, live) | self._read(each), self.alarms) for each in observations]
        rows, self._collated_alarms = zip(*shown, strict=True)
        batch = {}
        for name, first in rows[0].items():
            room = torch.empty(len(rows), *first.shape, dtype=first.dtype, pin_memory=self.accelerator.on_gpu)
            batch[name] = torch.stack([row[name] for row in rows], out=room)
        return batch

    def robot_actions(self, batch: Batch) -> Tensor:
        """Return batch x chunk x actions in robot units, for a batch such as `collate` gives."""
        return self.transform_list.around(self._unnormalised, batch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Make a copy predict with its own weights."""
        super().__setstate__(state)
        self._use(self.accelerator)

    def _use(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._act = accelerator.graphed(self._in_float32)

    def _in_float32(self, batch: Batch) -> Batch:
        with self.accelerator.float32():
            return {"actions": self.robot_actions(batch)}

    def _unnormalised(self, batch: Batch) -> Tensor:
        actions = self(batch)
        wanted = len(batch[QPOS]), self.chunk, len(self.info.action_names)
        found = tuple(actions.shape) if isinstance(actions, Tensor) else type(actions).__name__
        if found != wanted:
            raise broken_method(
                self.method, f"forward returns {found}, not a tensor of batch x chunk x actions, {wanted}"
            )
        return actions.float() * self.action_std + self.action_mean

    @torch.no_grad()
    def _predict(self, observations: Sequence[Observation], rows: int = 1) -> np.ndarray:
        """The network gets at least `rows`. Padding comes after `collate`, whose work on frames is slow."""
        batch = self.collate(observations)
        if len(observations) < rows:
            repeated = torch.arange(rows) % len(observations)
            batch = {name: values[repeated] for name, values in batch.items()}
        if self.training:
            self.eval()
        with memory_advice("Free it of other work, or choose another --device."):
            return self._act(batch)["actions"][: len(observations)].cpu().numpy()

    @torch.no_grad()
    def _transformed(self, observation: Observation, live: bool) -> Batch:
        shown = self.transform_list.frames(self._checked(observation), live)
        if not isinstance(observation, WarmUpObservation):
            self.transform_list.warn()
        return shown

    def _read(self, observation: Observation) -> Batch:
        if not self.info.tasks:
            return {}
        task, doubt = self.reader.read(observation.task)
        self._doubts = (doubt,) if doubt else ()
        if not isinstance(observation, WarmUpObservation):
            self._doubt_warnings.show(self._doubts)
        return {TASK: torch.tensor(task)}

    def _checked(self, observation: Observation) -> Batch:
        given = {QPOS: torch.zeros(0), STATE: torch.zeros(0)}
        for name, feature in self.info.features.items():
            if feature.kind != "text":
                given[name] = torch.from_numpy(self._checked_copy(name, feature, observation.feature(name)))
        return given

    def _checked_copy(self, name: str, feature: Feature, value: np.ndarray | None) -> np.ndarray:
        if feature.kind == "image":
            camera, image = name.removeprefix(IMAGES), np.array(value, order="C")
            if value is None:
                raise RobotstackError(
                    f"The observation has no image from {camera}. "
                    f"Observe the policy's cameras: {', '.join(self.info.cameras)}."
                )
            if (image.dtype, image.shape) != (feature.dtype, feature.shape):
                raise RobotstackError(
                    f"The image from {camera} is {image.dtype} {image.shape}. "
                    f"The policy takes uint8 RGB of shape {feature.shape}."
                )
            return image
        vector = np.array(() if value is None else value, feature.dtype)
        if feature.shape and vector.shape != feature.shape:
            raise RobotstackError(
                f"The policy takes {feature.shape[0]} numbers as {name}, and got the shape {vector.shape}."
            )
        if not np.isfinite(vector).all():
            raise RobotstackError(
                f"The observation's {name} holds NaN or infinity. Check the robot's sensors."
            )
        return vector


class ImitationPolicy(Policy):
    """The imitation trainer can train a policy of this class."""

    @abstractmethod
    def losses(self, batch: Batch) -> Batch:
        """Return scalars to log. `loss` is the one to minimise, and is a mean over the batch."""

    def fit_scales(self, qpos: np.ndarray, state: np.ndarray, actions: np.ndarray) -> None:
        """Set the normalisation from the training rows."""
        for name, rows in ((QPOS, qpos), (STATE, state), ("action", actions)):
            # The floor keeps a joint that never moves from turning an encoder's tick into a leap.
            std = rows.std(0, dtype=np.float64).clip(min=0.01)
            self.set_scale(name, rows.mean(0, dtype=np.float64), std)  # type: ignore[arg-type]

    def fit_features(self, batches: Iterable[Batch]) -> None:
        """Take statistics of the encoder's output, if the policy uses any."""

    def fit_episodes(self, frames: Iterable[Batch], motion: np.ndarray) -> None:
        """Learn from how episodes differ, after `fit_features`.

        Args:
            frames: A batch for each of some episodes, spread over its first half, from its first sample on.
            motion: For each of those episodes, the least, the greatest and the mean of every action.
                With several tasks, its actions at some evenly spaced moments follow.
        """

    def fit_sightings(
        self,
        frames: Iterable[Batch],
        places: list[np.ndarray],
        real: Iterable[Batch],
        starts: list[np.ndarray],
    ) -> None:
        """Learn where objects are. This takes the place of `fit_episodes` if generated episodes tell.

        Args:
            frames: Batches of generated samples.
            places: For each camera, those samples x objects x (row, column), from 0 to 1, or NaN if unknown.
            real: Batches of any real robot's samples that are learned beside them, its first frames first.
            starts: For each camera, where the twin would show the objects of those first frames, likewise.
        """

    def condensed(self, batch: Batch) -> Batch:
        """Return what `forward` can take in place of cached features, if a fixed step makes those smaller."""
        return {}

    def training_kernels(self) -> AbstractContextManager[None]:
        """Return a context for the forward and backward passes of an update."""
        return nullcontext()

    def restart_training(self) -> None:
        """Get a trained policy ready for a new run, without changing what it predicts."""

    def output_layer(self) -> nn.Linear | None:
        """Return the layer, with a bias, whose output is the normalised actions, if there is such a one."""
        return None
