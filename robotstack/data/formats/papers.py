"""The pickled demonstrations of R3M, which Burns uses, and of Hu."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.core.pickles import read_pickle
from robotstack.core.process import physical_memory
from robotstack.data.episode import EpisodeInfo
from robotstack.data.formats.foreign import Camera, ForeignEpisode, Source, plain_spec
from robotstack.data.hdf5 import damage_reported

_CAMERA = "camera"
_MEMORY_SHARE = 1 / 3  # a pickle cannot be streamed: its bytes and its arrays are in memory at once


def read_paper_pickle(path: Path) -> Source:
    content = read_pickle(path, int(physical_memory() * _MEMORY_SHARE))
    parts = list(content) if isinstance(content, list | tuple) else []
    if parts and all(isinstance(part, Mapping) and "actions" in part for part in parts):
        name, count, read = "R3M", len(parts), lambda index: _r3m(parts[index])
    elif len(parts) == 4 and all(isinstance(part, list | tuple) or np.ndim(part) for part in parts):
        name, count, read = "Hu", len(parts[2]), lambda index: _hu(*(part[index] for part in parts))
    else:
        raise RobotstackError(
            f"{path} is neither R3M's list of episodes nor Hu's pixels, states, actions and rewards. "
            "Check the path."
        )

    def episode(index: int) -> ForeignEpisode:
        with damage_reported(path, f"episode {index}: "):
            columns, frames = read(index)
            if frames.ndim != 4 or frames.shape[3] != 3 or len(frames) != len(columns["action"]):
                raise ValueError(
                    f"its frames have the shape {frames.shape}, for {len(columns['action'])} rows"
                )
            if frames.dtype != np.uint8 and not (frames.min() >= 0 and 1 < frames.max() <= 255):
                raise ValueError("its frames are not from 0 to 255")
            view = Camera(frames.shape[1:3], lambda row: frames[row].round().astype(np.uint8))
            return ForeignEpisode(
                path, EpisodeInfo(plain_spec(columns, [_CAMERA], 1.0)), columns, {_CAMERA: view}
            )

    return Source(name, count, episode, ("colours", "rate"))


def _r3m(episode: Mapping[str, Any]) -> tuple[dict[str, Any], np.ndarray]:
    """Proprioception leads the observation, with as many numbers as the action in both suites."""
    actions, states = np.asarray(episode["actions"]), np.asarray(episode["observations"])
    columns = {"action": actions, "qpos": states[:, : actions.shape[-1]], "state": states}
    rewards = {"reward": np.ravel(episode["rewards"])} if "rewards" in episode else {}
    return columns | rewards, np.asarray(episode["images"])


def _hu(pixels: Any, states: Any, actions: Any, rewards: Any) -> tuple[dict[str, Any], np.ndarray]:
    """Pixels are stacks of frames, channels first, with the newest last."""
    columns = {"action": actions, "state": states, "reward": np.ravel(rewards)}
    return columns, np.asarray(pixels)[:, -3:].transpose(0, 2, 3, 1)
