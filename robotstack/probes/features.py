"""This module gives the probes a frozen encoder's features, of any frames or of recorded episodes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from robotstack.core.messages import RobotstackError, progress
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode
from robotstack.encoders.base import Encoder
from robotstack.encoders.factory import make_encoder
from robotstack.policies.acceleration import Accelerator
from robotstack.probes.config import EpisodeProbe, NotApplicable, ProbeConfig

Item = TypeVar("Item")

Timestep = tuple[Episode, int]
"""An episode, and one of its rows."""


class FeatureExtractor:
    def __init__(self, encoder: Encoder, device: str = "auto") -> None:
        self.accelerator = Accelerator(device, eager=True)
        self.encoder = self.accelerator.place(encoder)

    @classmethod
    def of(cls, config: ProbeConfig) -> Self:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # for an untrained encoder
            return cls(make_encoder(config.encoder, weights=config.weights), config.device)

    @torch.no_grad()
    def map(
        self,
        items: Sequence[Item],
        read: Callable[[Item], np.ndarray],
        function: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return a row on the host for each item's frame: by default, its pooled features."""
        size, results = 128 if self.accelerator.on_gpu else 8, torch.empty(0)
        with (
            progress("Encoding", len(items), silent=len(items) < 200) as advance,
            ThreadPoolExecutor() as pool,
            self.accelerator.float32(),
        ):
            for start in range(0, len(items), size):
                frames = torch.from_numpy(np.stack(list(pool.map(read, items[start : start + size]))))
                rows = (function or self.encoder.pooled)(frames.to(self.accelerator.device))
                if not rows.isfinite().all():
                    name = self.encoder.config.name
                    raise RobotstackError(f"{name} gave NaN or infinity. Check its weights.")
                if start == 0:
                    results = torch.empty(len(items), *rows.shape[1:], dtype=rows.dtype)
                results[start : start + size] = rows
                advance(len(rows))
        return results


class EpisodeFeatures:
    def __init__(self, config: EpisodeProbe, extractor: FeatureExtractor) -> None:
        dataset, self._extractor = open_dataset(config.folder()), extractor
        if len(dataset) < (needed := config.demos or config.fewest):
            raise RobotstackError(f"{dataset.path} holds {len(dataset)} episodes, not {needed}. Record more.")
        self.episodes = dataset[: config.demos]
        self.cameras = config.cameras or tuple(dataset.cameras)
        if not self.cameras:
            raise NotApplicable("The episodes have no frames.")

    def features(self, timesteps: Sequence[Timestep]) -> np.ndarray:
        """Return timesteps x the cameras' pooled features."""

        def read(camera: str, timestep: Timestep) -> np.ndarray:
            return timestep[0].image(camera, timestep[1])

        return np.hstack([self._extractor.map(timesteps, partial(read, camera)) for camera in self.cameras])


def sample_timesteps(episodes: Sequence[Episode], limit: int | None = None) -> list[Timestep]:
    """Return every row with frames, or `limit` of them that are evenly spread."""
    every = [(episode, int(row)) for episode in episodes for row in episode.frame_rows]
    if not every:
        raise NotApplicable("No row has a frame from every camera.")
    count = min(len(every), limit or len(every))
    return [every[index] for index in np.linspace(0, len(every) - 1, count, dtype=int)]


def values_at(chosen: Sequence[Timestep], column: Callable[[Episode], np.ndarray]) -> np.ndarray:
    columns = {episode: column(episode) for episode in dict.fromkeys(episode for episode, _ in chosen)}
    return np.array([columns[episode][row] for episode, row in chosen])
