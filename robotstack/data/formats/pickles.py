"""This module finds the episodes in a pickle, such as those of R3M, which Burns uses, and of Hu."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.messages import RobotstackError
from robotstack.core.pickles import read_pickle
from robotstack.core.process import physical_memory
from robotstack.data.formats.raw import Opener, RawEpisode, flattened

SUFFIXES = (".pkl", ".pickle")
_UNNAMED = ("pixels", "states", "actions", "rewards")  # four lists of episodes, in Hu's order
_MEMORY_FRACTION = 1 / 3  # a pickle cannot be streamed: its bytes and its arrays are in memory at once


def list_pickled(path: Path) -> dict[str, Opener]:
    content = read_pickle(path, int(physical_memory() * _MEMORY_FRACTION))
    parts = list(content) if isinstance(content, list | tuple) else [content]
    if len(parts) == len(_UNNAMED) and all(isinstance(part, list | tuple) or np.ndim(part) for part in parts):
        parts = [
            {name: part[index] for name, part in zip(_UNNAMED, parts, strict=True) if index < len(part)}
            for index in range(max(map(len, parts)))
        ]
    if not all(isinstance(part, Mapping) for part in parts):
        raise RobotstackError(
            f"{path} holds a {type(content).__name__}, not episodes. A pickle must hold a dict of arrays, a "
            f"list of such dicts, or four lists of {', '.join(_UNNAMED)}."
        )
    return {f"episode {index}": partial(_open, path, index, part) for index, part in enumerate(parts)}


def _open(path: Path, index: int, episode: Mapping[str, Any]) -> nullcontext[RawEpisode]:
    arrays, attributes = {}, {}
    for name, value in flattened(episode, "/").items():
        if isinstance(value, list | tuple | np.ndarray):
            arrays[name] = np.empty(len(value) if np.iterable(value) else (), object)
            with suppress(ValueError):  # rows of different shapes can only be named
                arrays[name] = np.asarray(value)
        else:
            attributes[name] = value
    return nullcontext(RawEpisode(path, f"episode {index}", arrays, attributes))
