"""Finds the files of a dataset, and those beside them that are left out."""

import os
import re
import shlex
from collections import Counter
from pathlib import Path

import h5py

from robotstack.core.errors import RobotstackError
from robotstack.core.files import visible_entries
from robotstack.data.formats import pickle_reader
from robotstack.data.formats.mapping import MAPPING_FILE
from robotstack.data.formats.notes import listing
from robotstack.data.formats.raw import natural_order
from robotstack.data.staging import ORIGIN_FILE, SKIPPED_FILE

EPISODE_NAME = re.compile(r"episode_([0-9]+)\.(?:hdf5|h5)", re.IGNORECASE)
KNOWN = (
    "HDF5 files of robotstack, ALOHA, AgileX, RoboTwin, robomimic, LIBERO, Isaac Lab, ManiSkill, D4RL or any "
    "other layout; a LeRobot folder; a pickle of R3M, Burns or Hu"
)
_HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
_DEPTH = 4  # levels of folders to search


def numbered_files(folder: Path) -> dict[int, Path]:
    """The files named `episode_<n>.hdf5`, by number and in order."""
    files: dict[int, Path] = {}
    for entry in visible_entries(folder):
        if match := EPISODE_NAME.fullmatch(entry.name):
            number = int(match[1])
            if number in files:
                raise RobotstackError(f"{files[number]} and {entry} are both episode {number}. Rename one.")
            files[number] = entry
    return dict(sorted(files.items()))


def find_files(path: Path, pattern: str | None) -> tuple[list[Path], list[Path]]:
    """The files to read, in order, and the HDF5 files that are left out."""
    if not path.is_dir():
        if path.suffix.lower() not in (*_HDF5_SUFFIXES, *pickle_reader.SUFFIXES) and not h5py.is_hdf5(path):
            raise RobotstackError(f"{path} is in no known format. Give {KNOWN}.")
        if pattern:
            raise RobotstackError(
                f"--files chooses among a folder's files, and {path} is a file. Leave it out."
            )
        return [path], []
    every = _hdf5_files(path, _DEPTH)
    files = _matching(path, pattern) if pattern else _usual(path, every)
    return files, sorted(set(every) - set(files), key=natural_order)


def other_files(path: Path, known: list[Path]) -> list[str]:
    """The names in a folder that are none of these files, nor lead to one, nor are our own records."""
    taken = {file.relative_to(path).parts[0] for file in known if file != path}
    taken |= {MAPPING_FILE, ORIGIN_FILE, SKIPPED_FILE}
    return [entry.name for entry in visible_entries(path) if entry.name not in taken] if path.is_dir() else []


def _matching(folder: Path, pattern: str) -> list[Path]:
    if Path(pattern).is_absolute() or ".." in Path(pattern).parts or re.search(r"[^/]\*\*|\*\*[^/]", pattern):
        raise RobotstackError(f"--files is {pattern!r}. Give a pattern within the folder, as in '**/*.hdf5'.")
    files = [file for file in folder.glob(pattern) if file.is_file() and not file.name.startswith(".")]
    if not files:
        raise RobotstackError(f"No file in {folder} matches {pattern!r}. Check --files.")
    return sorted(files, key=natural_order)


def _usual(folder: Path, every: list[Path]) -> list[Path]:
    """`episode_<n>.hdf5`; else the folder's other HDF5 files; else those below it, if they are one set."""
    if files := list(numbered_files(folder).values()) or [file for file in every if file.parent == folder]:
        return files
    if not every:
        held = listing(entry.name for entry in visible_entries(folder))
        fix = (
            f"It holds {held}. Give {KNOWN}."
            if held
            else "Check the path, or fill it with `robotstack record`."
        )
        raise RobotstackError(f"{folder} holds no episodes. {fix}")
    folders = Counter(file.parent for file in every)
    numbered = any(EPISODE_NAME.fullmatch(file.name) for file in every)
    # Folders that differ only in their numbers hold one episode each, and not one task each.
    one_each = len(every) == len(folders) and len({re.sub(r"\d+", "", str(inner)) for inner in folders}) == 1
    if (one_each and len(every) > 1) or (len(folders) == 1 and not numbered):
        return every
    raise RobotstackError(
        f"{folder} holds no episodes itself, but its subfolders do. Did you mean {every[0].parent}? To read "
        f"them all as one dataset, give --files {shlex.quote(f'**/*{every[0].suffix}')}."
    )


def _hdf5_files(folder: Path, depth: int) -> list[Path]:
    files = []
    for entry in sorted(visible_entries(folder), key=natural_order):
        if entry.suffix.lower() in _HDF5_SUFFIXES:
            files.append(entry)
        elif depth and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
            files += _hdf5_files(entry, depth - 1)
    return files
