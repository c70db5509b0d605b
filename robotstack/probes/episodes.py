"""Episodes as the probes see them: the rows that have frames, and those frames' features."""

from collections.abc import Callable, Sequence

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode
from robotstack.probes.config import EpisodeProbe
from robotstack.probes.features import FeatureExtractor
from robotstack.probes.run import NotApplicable

Timestep = tuple[Episode, int]
"""An episode, and one of its rows."""


class EpisodeFeatures:
    def __init__(self, config: EpisodeProbe, extractor: FeatureExtractor) -> None:
        dataset, self._extractor = open_dataset(config.folder()), extractor
        if len(dataset) < (needed := config.demos or config.fewest):
            raise RobotstackError(f"{dataset.path} holds {len(dataset)} episodes, not {needed}. Record more.")
        self.episodes = dataset[: config.demos]
        self.cameras = config.cameras or tuple(dataset.cameras)
        if not self.cameras:
            raise NotApplicable("The episodes have no frames.")

    def features(
        self, timesteps: Sequence[Timestep], perturb: Callable[[np.ndarray, int], np.ndarray] | None = None
    ) -> np.ndarray:
        """Timesteps x the cameras' pooled features. `perturb` gets each frame, and a number of its own."""

        def read(item: tuple[int, Timestep, str]) -> np.ndarray:
            number, (episode, row), camera = item
            return perturb(episode.image(camera, row), number) if perturb else episode.image(camera, row)

        parts = []
        for index, camera in enumerate(self.cameras):
            numbered = enumerate(timesteps, index * len(timesteps))
            parts.append(self._extractor.map([(number, step, camera) for number, step in numbered], read))
        return np.hstack(parts)


def sample_timesteps(episodes: Sequence[Episode], limit: int | None = None) -> list[Timestep]:
    """Every row with frames, or `limit` of them that are evenly spread."""
    every = [(episode, int(row)) for episode in episodes for row in episode.frame_rows]
    if not every:
        raise NotApplicable("No row has a frame from every camera.")
    return [
        every[index]
        for index in np.linspace(0, len(every) - 1, min(len(every), limit or len(every)), dtype=int)
    ]


def values_at(chosen: Sequence[Timestep], column: Callable[[Episode], np.ndarray]) -> np.ndarray:
    columns = {episode: column(episode) for episode in dict.fromkeys(episode for episode, _ in chosen)}
    return np.array([columns[episode][row] for episode, row in chosen])
