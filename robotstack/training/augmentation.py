"""This module makes the random changes that an imitation training applies to its frames."""

import hashlib
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from robotstack.core.features import IMAGES
from robotstack.data.episode import Episode
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import Policy
from robotstack.training.config import ImitationConfig
from robotstack.vision import augmentation
from robotstack.vision.frame_sample import FrameSample, foreground_finder
from robotstack.vision.images import to_image
from robotstack.vision.textures import SIDE, random_textures, read_photographs

_TEXTURES = 192


class Augmenter:
    """An augmenter works on the policy's device, with fixed shapes, so that a CUDA graph can hold it."""

    def __init__(
        self,
        config: ImitationConfig,
        dataset: Sequence[Episode],
        policy: Policy,
        cameras: Collection[str] | None = None,
    ) -> None:
        """`cameras` are those whose frames are changed. By default, those that it was tuned for, or all."""
        self._strengths = strengths = config.augmentation
        self.device = policy.accelerator.device
        tuned = policy.derivation.augmented if policy.derivation else ()
        self.cameras = tuple(cameras or tuned or policy.info.cameras)
        self._pictures = torch.zeros(0)
        if strengths.overlay or strengths.replace_background:
            with policy.accelerator.seeded(0):
                textures = random_textures(_TEXTURES, (SIDE, SIDE))
            photographs = read_photographs(config.backgrounds)
            if len(photographs):  # drawn as often as the textures, however few they are
                photographs = photographs.repeat(max(1, _TEXTURES // len(photographs)), 1, 1, 1)
            self._pictures = torch.cat([textures, photographs])
        masked = self.cameras if strengths.replace_background else ()
        self._finders = {name: foreground_finder(FrameSample.read(dataset, name)) for name in masked}
        digest = hashlib.sha256(repr(strengths).encode() + self._pictures.numpy().tobytes())
        self._digests = {camera: digest.copy() for camera in self.cameras}
        for camera, finder in self._finders.items():
            self._digests[camera].update(b"".join(buffer.numpy().tobytes() for buffer in finder.buffers()))
            finder.to(self.device)
        self._pictures = self._pictures.to(self.device)

    def __call__(self, batch: Batch) -> Batch:
        present = (camera for camera in self.cameras if IMAGES + camera in batch)
        return batch | {IMAGES + camera: self.change(batch[IMAGES + camera], camera) for camera in present}

    def change(self, frames: Tensor, camera: str) -> Tensor:
        """Augment uint8 frames, batch x height x width x 3."""
        strengths = self._strengths
        if strengths.replace_background:
            foreground = self._finders[camera](to_image(frames))
            chance = strengths.replace_background
            frames = augmentation.replace_background(frames, foreground, self._pictures, chance)
        if strengths.overlay:
            frames = augmentation.overlay(frames, self._pictures, strengths.overlay)
        if strengths.crop:
            frames = augmentation.random_crop(frames, strengths.crop)
        if strengths.shift_pixels:
            frames = augmentation.random_shift(frames, strengths.shift_pixels)
        if strengths.colour_jitter:
            frames = augmentation.colour_jitter(frames, strengths.colour_jitter)
        return frames

    def fingerprint(self, camera: str) -> str:
        """Return a hash of all that decides how this camera's frames are changed."""
        return self._digests[camera].hexdigest()[:16]
