"""This module leaves out frames that are so close to others that encoding them adds only time."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from robotstack.data.episode import NO_FRAME, Episode, seen_rows

_LEAST_RATE = 5.0  # frames a second; a grasp can begin and end between sparser ones


def thinned(episodes: Sequence[Episode], cameras: Sequence[str], max_frames: int | None) -> list[Episode]:
    """Return the episodes with about `max_frames` frames a camera in all. Every action stays a target."""
    if not (max_frames and cameras):
        return list(episodes)
    rows = [seen_rows(episode, cameras) for episode in episodes]
    wanted, result = math.ceil(sum(map(len, rows)) / max_frames), []
    for episode, own in zip(episodes, rows, strict=True):
        spacing = np.median(np.diff(own)) if len(own) > 1 else math.inf
        stride = min(wanted, int(episode.rate_hz / _LEAST_RATE / spacing))
        result.append(_ThinnedEpisode(episode, own[::stride]) if stride > 1 else episode)
    return result


class _ThinnedEpisode(Episode):
    def __init__(self, episode: Episode, rows: np.ndarray) -> None:
        self.path, self.info, self.rate_hz = episode.path, episode.info, episode.rate_hz
        self.joint_names, self.action_names = episode.joint_names, episode.action_names
        self.image_sizes = episode.image_sizes
        self._episode, self._rows = episode, rows
        self._numbers = {camera: episode.frame_index(camera)[rows] for camera in episode.cameras}

    def __len__(self) -> int:
        return len(self._episode)

    def column(self, name: str) -> np.ndarray | None:
        return self._episode.column(name)

    def frame_index(self, camera: str) -> np.ndarray:
        index = np.full(len(self), NO_FRAME)
        index[self._rows] = np.where(self._numbers[camera] == NO_FRAME, NO_FRAME, np.arange(len(self._rows)))
        return index

    def frame(self, camera: str, number: int) -> np.ndarray:
        return self._episode.frame(camera, int(self._numbers[camera][number]))

    def fingerprint(self) -> str:
        return hashlib.sha256(self._episode.fingerprint().encode() + self._rows.tobytes()).hexdigest()
