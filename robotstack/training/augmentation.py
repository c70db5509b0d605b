"""The random changes that an imitation training makes to its frames, and a frozen encoder's cache of them."""

import hashlib
import zlib
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.progress import notify
from robotstack.data.dataset import Dataset
from robotstack.data.episode import Episode
from robotstack.encoders.cache import CachedFeatures, cached_features
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import Policy
from robotstack.training.config import ImitationConfig
from robotstack.vision import augmentation
from robotstack.vision.foreground import foreground_finder
from robotstack.vision.frame_sample import FrameSample
from robotstack.vision.images import to_image
from robotstack.vision.photographs import SIDE, read_photographs
from robotstack.vision.textures import random_textures

Features = list[list[CachedFeatures]]
"""By episode and camera."""

_TEXTURES = 192


class Augmenter:
    """Works on the policy's device, with fixed shapes, so that it can be part of a CUDA graph."""

    def __init__(
        self,
        config: ImitationConfig,
        dataset: Sequence[Episode],
        policy: Policy,
        cameras: Collection[str] | None = None,
    ) -> None:
        """`cameras` are those whose frames are changed. By default, all of the policy's."""
        self._strengths = strengths = config.augmentation
        self.device = policy.accelerator.device
        self._keys = {f"frames.{index}": camera for index, camera in enumerate(policy.info.cameras)}
        self.cameras = tuple(policy.info.cameras if cameras is None else cameras)
        self._pictures = torch.zeros(0)
        if strengths.overlay or strengths.replace_background:
            with policy.accelerator.seeded(0):
                textures = random_textures(_TEXTURES, (SIDE, SIDE))
            photographs = read_photographs(config.backgrounds)
            if len(photographs):  # drawn as often as the textures, however few they are
                photographs = photographs.repeat(max(1, _TEXTURES // len(photographs)), 1, 1, 1)
            self._pictures = torch.cat([textures, photographs])
        self._finders: dict[str, nn.Module] = {}
        if strengths.replace_background:
            self._finders = {
                name: foreground_finder(FrameSample.read(dataset, name)) for name in self.cameras
            }
        digest = hashlib.sha256(repr(strengths).encode() + self._pictures.numpy().tobytes())
        self._digests = {camera: digest.copy() for camera in self.cameras}
        for camera, finder in self._finders.items():
            self._digests[camera].update(b"".join(buffer.numpy().tobytes() for buffer in finder.buffers()))
            finder.to(self.device)
        self._pictures = self._pictures.to(self.device)

    def __call__(self, batch: Batch) -> Batch:
        changed = {
            key: self.change(batch[key], camera)
            for key, camera in self._keys.items()
            if key in batch and camera in self.cameras
        }
        return batch | changed

    def change(self, frames: Tensor, camera: str) -> Tensor:
        """uint8, batch x height x width x 3."""
        strengths = self._strengths
        if strengths.replace_background:
            foreground = self._finders[camera](to_image(frames))
            frames = augmentation.replace_background(
                frames, foreground, self._pictures, strengths.replace_background
            )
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
        """Of all that decides how this camera's frames are changed."""
        return self._digests[camera].hexdigest()[:16]


def feature_views(
    config: ImitationConfig, policy: Policy, dataset: Dataset, augmenter: Augmenter
) -> list[Features] | None:
    """The recorded frames' features, and then each augmented view's. None if they are not cached."""
    if policy.encoder is None or not config.caches:
        return None
    cameras, accelerator = tuple(policy.info.cameras), policy.accelerator
    cache = partial(cached_features, policy.encoder, policy.feature, dataset)

    def encode_changed(camera: str, view: int, frames: np.ndarray) -> np.ndarray:
        # The frames themselves set the seed, so a view does not depend on what was cached before.
        with accelerator.seeded(zlib.crc32(frames.tobytes(), view)):
            changed = augmenter.change(torch.from_numpy(frames).to(accelerator.device), camera)
        return policy.encode(changed.cpu().numpy())

    recorded = cache(cameras, policy.encode, accelerator.arithmetic, config.cache_gb)
    if recorded is None:
        return None
    sizes = {
        name: sum(each[n].frames * each[n].frame_bytes for each in recorded) for n, name in enumerate(cameras)
    }
    gigabytes = (
        sum(sizes.values()) + config.augmented_views * sum(map(sizes.__getitem__, augmenter.cameras))
    ) / 1e9
    if gigabytes > config.cache_gb:
        notify(
            f"Augmented views would take {gigabytes:.1f} GB, over {config.cache_gb:g}. Encoding on the fly."
        )
        return None
    views = [recorded]
    for view in range(config.augmented_views):
        views.append([list(episode) for episode in recorded])
        for camera in augmenter.cameras:
            variant = f"{accelerator.arithmetic}-{augmenter.fingerprint(camera)}-{view}"
            changed = cache([camera], partial(encode_changed, camera, view), variant, config.cache_gb)
            if changed is None:
                return None
            for episode, (features,) in zip(views[-1], changed, strict=True):
                episode[cameras.index(camera)] = features
    return views
