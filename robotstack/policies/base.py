"""The interface of every policy: one observation in, a chunk of actions out, both in robot units."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.errors import RobotstackError
from robotstack.core.robot import Observation
from robotstack.data.images import as_stored
from robotstack.encoders.base import Encoder
from robotstack.policies.acceleration import Accelerator, Batch, memory_advice
from robotstack.policies.alarms import WarmUpObservation
from robotstack.policies.errors import broken_method
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Hardening
from robotstack.policies.scene_filter.filter import SceneFilter

GPU_BATCH = 8
"""Batches are padded to this on a GPU. Rounding depends on a batch's size, and results must not."""


class Policy(nn.Module, ABC):
    """A network over batches, which are dicts of tensors in robot units:

    - `qpos` and `state`: batch x values. Either may have no values.
    - `frames.N`, uint8 batch x height x width x 3, for the Nth camera; or `features.N`, the encoder's output.
    - In training, `actions`: batch x chunk x actions; `padded`: batch x chunk, true past an episode's end.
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
        self.hardening: Hardening | None = None
        self.scene_filter: SceneFilter | None = None
        """What a hardened policy's fixed cameras are seen through."""
        sizes = {"qpos": len(info.joint_names), "state": info.state_size, "action": len(info.action_names)}
        for name, size in sizes.items():
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))
        self.vector_size = sizes["qpos"] + sizes["state"]
        self._use(Accelerator("cpu"))

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Normalised actions, batch x chunk x actions."""

    @property
    def alarms(self) -> tuple[str, ...]:
        """Sentences that say why it doubts the latest observation, whose chunk no real robot should play."""
        return self.scene_filter.alarms if self.scene_filter else ()

    def run_on(self, accelerator: Accelerator) -> Self:
        self._use(accelerator)
        if self.scene_filter:
            accelerator.place(self.scene_filter.correctors)
        return accelerator.place(self)

    def predict(self, observation: Observation, *, seed: int | None = None) -> np.ndarray:
        """Steps x actions, in robot units. The first step belongs to this observation.

        A policy that samples with torch gives the same chunk for the same `seed`, any integer from 0 up.
        """
        with self.accelerator.seeded(seed):
            return self._predict([observation])[0]

    def predict_batch(
        self, observations: Sequence[Observation], *, seeds: Sequence[int | None] | None = None
    ) -> list[np.ndarray]:
        """A chunk for each observation and its seed. No chunk depends on the rest of the batch."""
        chunks: list[np.ndarray] = []
        if self.deterministic and self.accelerator.on_gpu:
            for start in range(0, len(observations), GPU_BATCH):
                chunks.extend(self._predict(observations[start : start + GPU_BATCH], GPU_BATCH))
            return chunks
        seeds = [None] * len(observations) if seeds is None else seeds
        for observation, seed in zip(observations, seeds, strict=True):
            with self.accelerator.seeded(seed):  # here, since a subclass's own `predict` may take no seed
                chunks.append(self.predict(observation))
        return chunks

    def checked_forward(self, batch: Batch) -> Tensor:
        """As `forward`, with one message for a result that breaks the interface."""
        actions = self(batch)
        wanted = len(batch["qpos"]), self.chunk, len(self.info.action_names)
        found = tuple(actions.shape) if isinstance(actions, Tensor) else type(actions).__name__
        if found != wanted:
            raise broken_method(
                self.method, f"forward returns {found}, not a tensor of batch x chunk x actions, {wanted}"
            )
        return actions

    def set_scale(self, name: Literal["qpos", "state", "action"], mean: np.ndarray, std: np.ndarray) -> None:
        self.get_buffer(f"{name}_mean").copy_(torch.tensor(mean))
        self.get_buffer(f"{name}_std").copy_(torch.tensor(std))

    def vector(self, batch: Batch) -> Tensor:
        """The joints and the state, normalised: batch x vector_size."""
        qpos = (batch["qpos"] - self.qpos_mean) / self.qpos_std
        return torch.cat([qpos, (batch["state"] - self.state_mean) / self.state_std], 1)

    def targets(self, batch: Batch) -> Tensor:
        """The demonstrated actions, normalised."""
        return (batch["actions"] - self.action_mean) / self.action_std

    def see(self, batch: Batch) -> list[Tensor]:
        """Each camera's features. Cameras of one size pass through the encoder as one batch."""
        sizes = list(self.info.cameras.values())
        if self.encoder is None or "features.0" in batch:
            return [batch[f"features.{index}"].float() for index in range(len(sizes))]
        features: dict[int, Tensor] = {}
        frozen = not any(parameter.requires_grad for parameter in self.encoder.parameters())
        for size in dict.fromkeys(sizes):
            alike = [index for index, other in enumerate(sizes) if other == size]
            frames = torch.cat([batch[f"frames.{index}"] for index in alike])
            # A frozen encoder stays out of bf16, so that training sees the features that predictions will.
            with torch.autocast(frames.device.type, enabled=False) if frozen else nullcontext():
                encoded = getattr(self.encoder, self.feature)(frames)
            features.update(zip(alike, encoded.chunk(len(alike)), strict=True))
        seen = [features[index] for index in range(len(sizes))]
        return self.scene_filter.corrected(seen, batch) if self.scene_filter else seen

    @torch.no_grad()
    def encode(self, frames: np.ndarray) -> np.ndarray:
        """The features that this policy takes, for a batch of uint8 frames."""
        with self.accelerator.float32():
            features = getattr(self.encoder, self.feature)(
                torch.from_numpy(frames).to(self.accelerator.device)
            )
        return features.float().cpu().numpy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy predicts with its own weights."""
        super().__setstate__(state)
        self._use(self.accelerator)

    def _use(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._act = accelerator.graphed(self._actions)

    def _actions(self, batch: Batch) -> Batch:
        with self.accelerator.float32():
            return {"actions": self.checked_forward(batch).float() * self.action_std + self.action_mean}

    def collate(self, observations: Sequence[Observation], live: bool = True) -> Batch:
        """Checked, and on the host. Frames that are not `live` were stored, and so are compressed already."""
        rows = [self._inputs(observation, live) for observation in observations]
        batch = {}
        for name, first in rows[0].items():
            dtype = torch.uint8 if first.dtype == np.uint8 else torch.float32
            batch[name] = torch.empty(
                len(rows), *first.shape, dtype=dtype, pin_memory=self.accelerator.on_gpu
            )
            np.stack([row[name] for row in rows], out=batch[name].numpy())
        return batch

    @torch.no_grad()
    def _predict(self, observations: Sequence[Observation], rows: int = 1) -> np.ndarray:
        """The network gets at least `rows`. Padding comes after `collate`, whose work on frames is slow."""
        batch = self.collate(observations)
        if len(observations) < rows:
            batch = {name: _padded(values, rows) for name, values in batch.items()}
        if self.training:
            self.eval()
        with memory_advice("Free it of other work, or choose another --device."):
            return self._act(batch)["actions"][: len(observations)].cpu().numpy()

    def _inputs(self, observation: Observation, live: bool) -> dict[str, np.ndarray]:
        inputs = {
            "qpos": _checked_vector("qpos", observation.qpos, len(self.info.joint_names)),
            "state": _checked_vector("state", observation.state, self.info.state_size),
        }
        for index, (camera, size) in enumerate(self.info.cameras.items()):
            if camera not in observation.images:
                raise RobotstackError(
                    f"The observation has no image from {camera}. "
                    f"Observe the policy's cameras: {', '.join(self.info.cameras)}."
                )
            image = np.asarray(observation.images[camera])
            if image.dtype != np.uint8 or image.shape != (*size, 3):
                raise RobotstackError(
                    f"The image from {camera} is {image.dtype} {image.shape}. "
                    f"The policy takes uint8 RGB of shape {(*size, 3)}."
                )
            if live and self.info.through_jpeg:
                image = as_stored(image)
            if self.scene_filter:
                quiet = isinstance(observation, WarmUpObservation)
                raw, image = image, self.scene_filter(camera, image, inputs["qpos"], quiet)
                inputs[f"changed.{index}"] = np.array(image is not raw, np.float32)
            inputs[f"frames.{index}"] = image
        return inputs


class ImitationPolicy(Policy):
    """A policy that the imitation loop can train."""

    @abstractmethod
    def losses(self, batch: Batch) -> Batch:
        """Scalars to log. `loss` is the one to minimise, and is a mean over the batch."""

    def fit_scales(self, qpos: np.ndarray, state: np.ndarray, actions: np.ndarray) -> None:
        """Set the normalisation from the training rows."""
        for name, rows in (("qpos", qpos), ("state", state), ("action", actions)):
            # The floor keeps a joint that never moves from turning an encoder's tick into a leap.
            std = rows.std(0, dtype=np.float64).clip(min=0.01)
            self.set_scale(name, rows.mean(0, dtype=np.float64), std)  # type: ignore[arg-type]

    def fit_features(self, batches: Iterable[Batch]) -> None:
        """Take statistics of the encoder's output, if the policy uses any."""

    def training_kernels(self) -> AbstractContextManager[None]:
        """Around the forward and backward passes of an update."""
        return nullcontext()

    def restart_training(self) -> None:
        """Get a trained policy ready for a new run, without changing what it predicts."""

    def output_layer(self) -> nn.Linear | None:
        """The layer, with a bias, whose output is the normalised actions. None if they pass through more."""
        return None


def _padded(values: Tensor, rows: int) -> Tensor:
    """With copies of the first row."""
    padded = torch.empty(rows, *values.shape[1:], dtype=values.dtype, pin_memory=values.is_pinned())
    padded[: len(values)], padded[len(values) :] = values, values[0]
    return padded


def _checked_vector(name: str, values: np.ndarray | None, size: int) -> np.ndarray:
    vector = np.asarray(values if size and values is not None else (), np.float32)
    if vector.shape != (size,):
        raise RobotstackError(f"The policy takes {size} numbers as {name}, and got the shape {vector.shape}.")
    if not np.isfinite(vector).all():
        raise RobotstackError(f"The observation's {name} holds NaN or infinity. Check the robot's sensors.")
    return vector
