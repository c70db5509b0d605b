"""Episodes as the probes see them: the rows that have frames, and those frames' features."""

from collections.abc import Callable, Sequence

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.data.dataset import open_dataset
from robotstack.data.episode import Episode
from robotstack.probes.config import EpisodeProbe
from robotstack.probes.lens import Lens
from robotstack.probes.run import NotApplicable

Moment = tuple[Episode, int]
"""An episode, and one of its rows."""


class Footage:
    def __init__(self, config: EpisodeProbe, lens: Lens) -> None:
        dataset, self._lens = open_dataset(config.folder()), lens
        if len(dataset) < (needed := config.demos or config.fewest):
            raise RobotstackError(f"{dataset.path} holds {len(dataset)} episodes, not {needed}. Record more.")
        self.episodes = dataset[: config.demos]
        self.cameras = config.cameras or tuple(dataset.cameras)
        if not self.cameras:
            raise NotApplicable("The episodes have no frames.")

    def features(
        self, moments: Sequence[Moment], change: Callable[[np.ndarray, int], np.ndarray] | None = None
    ) -> np.ndarray:
        """Moments x the cameras' pooled features. `change` is given each frame, and a number of its own."""

        def read(item: tuple[int, Moment, str]) -> np.ndarray:
            number, (episode, row), camera = item
            return change(episode.image(camera, row), number) if change else episode.image(camera, row)

        parts = [
            self._lens.map([(number, moment, camera) for number, moment in enumerate(moments, first)], read)
            for camera, first in zip(self.cameras, range(0, 2**31, len(moments)), strict=False)
        ]
        return np.hstack(parts)


def moments(episodes: Sequence[Episode], limit: int | None = None) -> list[Moment]:
    """Every row with frames, or `limit` of them that are evenly spread."""
    every = [(episode, int(row)) for episode in episodes for row in episode.frame_rows]
    if not every:
        raise NotApplicable("No row has a frame from every camera.")
    return [
        every[index]
        for index in np.linspace(0, len(every) - 1, min(len(every), limit or len(every)), dtype=int)
    ]


def values_at(chosen: Sequence[Moment], column: Callable[[Episode], np.ndarray]) -> np.ndarray:
    columns = {episode: column(episode) for episode in dict.fromkeys(episode for episode, _ in chosen)}
    return np.array([columns[episode][row] for episode, row in chosen])
