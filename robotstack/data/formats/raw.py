"""An episode as its file holds it: named arrays and attributes, with no meaning attached yet."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.data.episode import EpisodeInfo

Array = Any
"""Anything with `shape`, `dtype`, `len`, and indexing by a row or by a slice of rows."""


@dataclass(frozen=True)
class RawEpisode:
    path: Path
    part: str
    """Where in the file it lies, such as `data/demo_3`. Empty if it has the file to itself."""
    arrays: dict[str, Array]
    attributes: dict[str, Any] = field(default_factory=dict)
    column_names: dict[str, list[str]] = field(default_factory=dict)
    """By array, where the file stores them."""
    info: EpisodeInfo | None = None
    """What robotstack's own export keeps beside an episode."""
    detach: Callable[[Array], Array] = lambda array: array
    """Gives an array that can still be read once the file is closed."""
    sidecar: Path | None = None
    """Another file that some of the attributes come from."""

    @property
    def label(self) -> str:
        return f"{self.path} ({self.part})" if self.part else str(self.path)

    def find(self, pattern: str) -> dict[str, str]:
        """The arrays that match, each with the text that `*` stood for. Of `a|b`, the first with a match."""
        if (literal := pattern.lstrip("/")) in self.arrays:
            return {literal: ""}
        for alternative in pattern.split("|"):
            if found := matching(alternative.lstrip("/"), self.arrays):
                return found
        return {}

    def value(self, pattern: str) -> Any:
        """The attribute of this name, or else the first value of such an array; None if there is neither."""
        for name in pattern.split("|"):
            value = self.attributes.get(name)
            if (array := self.arrays.get(name)) is not None:
                with suppress(ValueError):  # it was never filled
                    value = self.detach(array)[:1] if array.shape else array[()]
            if (value := _plain(value)) not in (None, ""):
                return value
        return None


Opener = Callable[[], AbstractContextManager[RawEpisode]]
"""Opens one episode. Its arrays can be read until the block ends."""


def matching(pattern: str, names: Iterable[str]) -> dict[str, str]:
    """`*` stands for any text without a slash, and `**` for any text."""
    expression = re.escape(pattern).replace(r"\*\*", "(.+)").replace(r"\*", "([^/]*)")
    matches = (re.fullmatch(expression, name) for name in names)
    return {match[0]: "_".join(match.groups()) for match in matches if match}


def flattened(values: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    """Nested tables, and those written as JSON text, under names such as `env_args.env_name`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, str | bytes):
            with suppress(ValueError, RecursionError):
                value = table if isinstance(table := json.loads(value), dict) else value
        if isinstance(value, Mapping):
            flat |= {f"{name}{separator}{key}": inner for key, inner in flattened(value, separator).items()}
        else:
            flat[str(name)] = value
    return flat


def natural_order(name: object) -> list[str | int]:
    """A key that sorts `demo_2` before `demo_10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return _plain(value[0]) if value else None
    return value.decode(errors="replace") if isinstance(value, bytes) else value
