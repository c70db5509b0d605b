"""This module keeps a frozen encoder's features on disk, so that each frame is encoded once."""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from robotstack.core.files import atomic_path, cache_folder
from robotstack.core.messages import RobotstackError, notify, progress
from robotstack.core.robot import ImageSize
from robotstack.data.episode import NO_FRAME, Episode
from robotstack.encoders.base import Encoder
from robotstack.encoders.download import is_full_disk
from robotstack.encoders.timm_models import PerCameraEncoder

Feature = Literal["tokens", "pooled"]
Encode = Callable[[np.ndarray], np.ndarray]
"""A function from uint8 frames, batch x height x width x 3, to their float32 features."""

# Grids are large, and need less precision.
_DTYPES: dict[Feature, np.dtype] = {"tokens": np.dtype("<f2"), "pooled": np.dtype("<f4")}
_SPARE_DISK = 2_000_000_000  # bytes left free for checkpoints
_BATCH = 8


@dataclass(frozen=True)
class CachedFeatures:
    """This is one camera of one episode: a bare array, with a row for each frame. It keeps no file open."""

    path: Path
    shape: tuple[int, ...]
    """The shape of one frame's features."""
    dtype: np.dtype
    frames: int

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, number: int) -> np.ndarray:
        with self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), self.frame_bytes, number * self.frame_bytes)
        return np.frombuffer(data, self.dtype).reshape(self.shape)


def feature_shape(encoder: Encoder, feature: Feature, size: ImageSize) -> tuple[int, ...]:
    return (*encoder.grid(size), encoder.token_dim) if feature == "tokens" else (encoder.pooled_dim,)


def cached_features(
    encoder: Encoder,
    feature: Feature,
    episodes: Sequence[Episode],
    cameras: Sequence[str],
    encode: Encode,
    arithmetic: str,
    limit_gb: float,
) -> list[list[CachedFeatures]] | None:
    """Return features by episode and camera, encoding what is missing, or None if they would not fit.

    `arithmetic` names the precision in which `encode` works, since that changes the features too.
    """
    if isinstance(encoder, PerCameraEncoder):
        notify("This encoder takes all cameras at once, so its features are not cached. Encoding on the fly.")
        return None
    shapes = {camera: feature_shape(encoder, feature, episodes[0].image_size(camera)) for camera in cameras}
    values = sum(_frame_count(each, name) * math.prod(shapes[name]) for each in episodes for name in cameras)
    gigabytes = values * _DTYPES[feature].itemsize / 1e9
    if gigabytes > limit_gb:
        notify(f"Features would take {gigabytes:.1f} GB, over --cache-gb {limit_gb:g}. Encoding on the fly.")
        return None

    folder = cache_folder("features") / "v1" / f"{encoder.fingerprint()[:32]}-{feature}-{arithmetic}"
    entries: list[list[CachedFeatures]] = []
    missing = []
    for episode in episodes:
        entries.append([])
        for camera in cameras:
            path = folder / hashlib.sha256(f"{episode.fingerprint()} {camera}".encode()).hexdigest()[:32]
            entry = CachedFeatures(path, shapes[camera], _DTYPES[feature], _frame_count(episode, camera))
            entries[-1].append(entry)
            if not path.is_file() or path.stat().st_size != entry.frames * entry.frame_bytes:
                missing.append((entry, partial(episode.frame, camera)))
    if not missing:
        return entries
    needed = sum(entry.frames * entry.frame_bytes for entry, _ in missing)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if needed + _SPARE_DISK <= shutil.disk_usage(folder).free:
            _encode_missing(missing, encode, encoder)
            return entries
    except OSError as error:
        if not is_full_disk(error):  # a quota does not show as missing free space
            raise
    notify(f"The disk of {folder} lacks room for {needed / 1e9:.1f} GB of features. Encoding on the fly.")
    return None


def _encode_missing(
    missing: Sequence[tuple[CachedFeatures, Callable[[int], np.ndarray]]], encode: Encode, encoder: Encoder
) -> None:
    with (
        progress("Encoding frames", sum(entry.frames for entry, _ in missing)) as advance,
        ThreadPoolExecutor() as pool,
    ):
        for entry, frame in missing:
            with atomic_path(entry.path) as path, path.open("wb") as file:
                for start in range(0, entry.frames, _BATCH):
                    frames = np.stack(list(pool.map(frame, range(start, min(start + _BATCH, entry.frames)))))
                    features = encode(frames)
                    if not np.abs(features).max() <= np.finfo(entry.dtype).max:
                        raise RobotstackError(
                            f"The features of {encoder.config.name} are too large to cache, or not finite. "
                            "Check its weights, or train with --cache-gb 0."
                        )
                    file.write(features.astype(entry.dtype).tobytes())
                    advance(len(frames))


def _frame_count(episode: Episode, camera: str) -> int:
    return int(episode.frame_index(camera).max(initial=NO_FRAME)) + 1
