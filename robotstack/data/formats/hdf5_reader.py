"""Finds the episodes in HDF5 files: one to a file, or one to a numbered group."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import h5py

from robotstack.core.errors import RobotstackError
from robotstack.data.formats.raw import Opener, RawEpisode, flattened, matching, natural_order
from robotstack.data.hdf5 import StoredArray, damage_reported, open_hdf5

_EPISODE_GROUP = re.compile(r"(?:[^/]+/)?(?:demo|traj|trajectory|episode|ep)[_-]?\d+|(?:data/)?\d+", re.I)


def episode_groups(file: h5py.File, pattern: str | None) -> list[str]:
    """The groups that hold an episode each; none if the whole file is one."""
    groups: list[str] = []
    level = [file]
    for _ in range(pattern.strip("/").count("/") + 1 if pattern else 2):
        level = [child for group in level for child in group.values() if isinstance(child, h5py.Group)]
        names = [group.name.lstrip("/") for group in level]
        groups = list(
            matching(pattern.strip("/"), names) if pattern else filter(_EPISODE_GROUP.fullmatch, names)
        )
        if groups:
            break
    if pattern and not groups:
        raise RobotstackError(
            f"No group of {file.filename} matches {pattern!r}. Its top has {', '.join(list(file)[:20])}."
        )
    return sorted(groups, key=natural_order)


def list_groups(path: Path, pattern: str | None) -> tuple[dict[str, Opener], list[str]]:
    """The episodes of a file that may hold many, and the names of whatever lies outside them."""
    with open_hdf5(path) as file:
        groups = episode_groups(file, pattern)
        ancestors = {str(parent) for group in groups for parent in PurePosixPath(group).parents}
        beside = {str(PurePosixPath(parent, name)) for parent in ancestors for name in file[parent]}
    openers: dict[str, Opener] = {group: partial(_open_group, path, group) for group in groups}
    return openers, sorted(beside - ancestors - set(groups))


@contextmanager
def _open_group(path: Path, group: str) -> Iterator[RawEpisode]:
    # `list_groups` has looked for links to other files, which takes too long to repeat for each episode.
    with damage_reported(path, f"{group}: "), h5py.File(path, "r", locking=False) as file:
        yield raw_episode(path, file, group)


def raw_episode(path: Path, file: h5py.File, group: str = "") -> RawEpisode:
    arrays: dict[str, h5py.Dataset] = {}

    def collect(name: bytes) -> None:
        item = top.get(name)
        # A single value is read as it stands, so it may not lie in another file. An array is vetted later.
        if isinstance(item, h5py.Dataset) and (
            item.shape or not (item.external or item.is_virtual or item.shape is None)
        ):
            arrays[name.decode(errors="replace")] = item

    top = file[group or "/"]
    top.id.links.visit(collect)
    attributes: dict[str, Any] = {}
    for name in [*reversed(PurePosixPath(group).parents), PurePosixPath(group)]:
        for key in (own := file[str(name)].attrs):
            with suppress(OSError, TypeError):  # of a type that h5py cannot read
                attributes[key] = own[key]
    return RawEpisode(path, group, arrays, flattened(attributes), detach=cache(_detached))


def _detached(dataset: h5py.Dataset) -> StoredArray:
    return StoredArray(dataset.file, dataset.name.lstrip("/"), numeric=False)
