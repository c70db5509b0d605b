"""This module finds the episodes in a folder or a file of any format, and opens them one at a time."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py

from robotstack.core.files import visible_entries
from robotstack.core.messages import RobotstackError, notify, require_extra
from robotstack.data.contradictions import objections, refusal
from robotstack.data.episode import Episode
from robotstack.data.formats import hdf5, pickles
from robotstack.data.formats.boundaries import split_table
from robotstack.data.formats.mapping import (
    MAPPING_FILE,
    DatasetMapping,
    MappingLike,
    data_command,
    make_mapping,
    stored_mapping,
)
from robotstack.data.formats.raw import Opener, RawEpisode, UnreadableEpisode, natural_order
from robotstack.data.formats.resolving import resolve
from robotstack.data.labels import LABELS_FILE, Labels
from robotstack.data.mapped_episode import MappedEpisode
from robotstack.data.mapping_notes import assumptions, left_out, listing
from robotstack.data.native import FORMAT, NativeEpisode

ORIGIN_FILE, SKIPPED_FILE, STAGE_FOLDER = "origin.json", "skipped.json", ".unfinished"
_EPISODE_NAME = re.compile(r"episode_([0-9]+)\.(?:hdf5|h5)", re.IGNORECASE)
_KNOWN = (
    "HDF5 files of robotstack, ALOHA, AgileX, RoboTwin, robomimic, LIBERO, Isaac Lab, ManiSkill, D4RL or any "
    "other layout; a LeRobot folder; a Zarr store of Diffusion Policy or UMI; a pickle of R3M, Burns or Hu"
)
_DEPTH = 4  # levels of folders to search
_TRIES = 20  # episodes in a row that may fail before the whole source is taken to be unreadable


@dataclass
class Source:
    """A source lists episodes that are not open yet. Its notes and warnings grow as they are opened."""

    path: Path
    given: DatasetMapping
    flags: tuple[str, ...] = ()
    """The flags that repeat what was given, beyond the source's own mapping."""
    openers: dict[str, Callable[[], Episode]] = field(default_factory=dict)
    """The function that opens each episode, by its name and in order."""
    strays: list[str] = field(default_factory=list)
    """The files that may be episodes, and are left out."""
    other_files: list[str] = field(default_factory=list)
    """The rest of the folder's content, such as videos."""
    notes: dict[str, None] = field(default_factory=dict)
    """Sentences on what reading it leaves out or assumes, in order."""
    warnings: dict[str, None] = field(default_factory=dict)
    """Sentences on where the data speaks against what a user gave, or only faintly against an assumption."""
    contradictions: dict[str, str] = field(default_factory=dict)
    """By setting, the first sentence on data that contradicts an assumption. These stop the work."""
    first_mapped: MappedEpisode | None = None
    """The first episode to be opened that is not in our own format. It decides what is inferred."""

    @cached_property
    def labels(self) -> Labels:
        return Labels.of(self.path)

    @property
    def format(self) -> str:
        return self.first_mapped.resolved.preset.title if self.first_mapped else "robotstack"

    @property
    def rate_is_known(self) -> bool:
        return not (self.first_mapped and "rate" in self.first_mapped.resolved.unsettled)

    def numbered(self, words: Sequence[str] = ()) -> dict[int, str]:
        """Return the episodes' names, by their number in `episode_<n>.hdf5` or else by their position.

        Words such as `3`, `5-9` or `1,4` choose some of them. A range passes over gaps.
        """
        names = {int(match[1]): name for name in self.openers if (match := _EPISODE_NAME.fullmatch(name))}
        if len(names) < len(self.openers):
            names = dict(enumerate(self.openers))
        chosen: list[int] = []
        for word in " ".join(words).replace(",", " ").split():
            span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
            named = [number for number in names if span and int(span[1]) <= number <= int(span[2] or span[1])]
            if not named:
                raise RobotstackError(
                    f"{word!r} names no episode. Give the numbers in the files' names, from {min(names)} to "
                    f"{max(names)}, as in: 0 4 7-9."
                )
            chosen += named
        return {number: names[number] for number in sorted(chosen)} if words else names

    def first(self) -> Episode:
        """Return the first episode that opens. If none does, raise the first one's error."""
        openers = list(self.openers.values())
        for opener in openers[:_TRIES]:
            with suppress(UnreadableEpisode):
                return opener()
        return openers[0]()

    def open_all(self, words: Sequence[str] = ()) -> tuple[dict[str, Episode], dict[str, UnreadableEpisode]]:
        """Return the episodes that open, and the errors of the others, by name. `words` may choose some."""
        self.first()  # which explains a layout that is not known
        episodes, errors = {}, {}
        for name in self.numbered(words).values():
            try:
                episodes[name] = self.openers[name]()
            except UnreadableEpisode as error:
                errors[name] = error
        self.require_mapping_used()
        return episodes, errors

    def remarks(self) -> list[str]:
        """Return all that a user should be told about the episodes that have been opened."""
        strays = f"These files are left out: {listing(self.strays)}. To take them, give --files."
        objected = [*self.contradictions.values(), *self.warnings]
        return [*objected, *([strays] if self.strays else []), *self.notes]

    def report(self) -> None:
        for remark in self.remarks():
            notify(remark)

    def command(self, verb: str, suffix: str, *flags: str) -> str:
        """Return a `convert`, `select` or `trim` that reads the source in this same way."""
        return data_command(verb, self.path, suffix, *self.flags, *flags)

    def require_settled(self, *names: str) -> None:
        """Refuse if one of these settings is unknown, or an episode that has been opened contradicts any."""
        if self.first_mapped:
            self.first_mapped.require_settled(*names)
        if self.contradictions:
            raise refusal(self.path, self.contradictions)

    def require_mapping_used(self, *honoured: str) -> None:
        """Refuse a mapping if all the episodes that have been opened are ours, which would ignore it."""
        ignored = set() if self.first_mapped else self.given.settings().keys() - {"files", "task", *honoured}
        if "rate" in ignored and self.given.rate == self.first().rate_hz:
            ignored.remove("rate")
        if ignored:
            raise RobotstackError(
                f"robotstack's own files settle their {', '.join(sorted(ignored))}. Leave those options out. "
                "`data convert` changes them with --resample, --keep-cameras, --image-size and --joint-names."
            )

    def open_file(self, path: Path) -> Episode:
        """Open a file that is one episode, ours or another tool's."""
        with hdf5.open_hdf5(path) as file:
            if str(file.attrs.get("format")) == FORMAT:
                return self.labels.applied(NativeEpisode(path, file))
            return self._mapped(hdf5.raw_episode(path, file))

    def _open_part(self, opener: Opener) -> Episode:
        with opener() as raw:
            return self._mapped(raw)

    def _mapped(self, raw: RawEpisode) -> Episode:
        first = self.first_mapped
        resolved = resolve(raw, self.given, first.resolved if first else None, self.path)
        if resolved.preset.sidecar:
            raw = raw.with_sidecar(resolved.preset.sidecar)
        episode = MappedEpisode(raw, resolved)
        episode.flags = self.flags
        for setting, sentence, stops in objections(raw, episode, first):
            if stops:
                episode.contradictions[setting] = sentence
                self.contradictions.setdefault(setting, sentence)
            elif first is None:
                self.warnings[sentence] = None
        if self.first_mapped is None:
            self.first_mapped = episode
            self.notes.update(dict.fromkeys(assumptions(raw, episode)))
            if self.other_files:
                self.notes[f"These are not read as episodes: {listing(self.other_files)}."] = None
        self.notes.update(dict.fromkeys(left_out(raw, episode)))
        return episode if self.given.task else self.labels.applied(episode)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.path)) if self.path.is_dir() else path.name

    def _add_parts(self, name: str, openers: dict[str, Opener]) -> None:
        for part, opener in openers.items():
            self.openers[f"{name} ({part})"] = partial(self._open_part, opener)

    def add_lerobot(self) -> None:
        if self.given.files or self.given.episode_groups or self.given.episode_ends:
            raise RobotstackError(
                f"{self.path} is LeRobot's, and lists its episodes itself. "
                "Leave out --files, --episode-groups and --episode-ends."
            )
        require_extra("pyarrow", "lerobot")
        from robotstack.data.formats.lerobot import LeRobotReader

        reader = LeRobotReader(self.path)
        self._add_parts(self.path.resolve().name, reader.openers())
        self.warnings.update(dict.fromkeys(reader.warnings))

    def add_zarr(self, store: Path) -> None:
        if self.given.files or self.given.episode_groups:
            raise RobotstackError(f"{store} is a Zarr store. Leave out --files and --episode-groups.")
        require_extra("zarr", "zarr")
        require_extra("imagecodecs", "zarr")
        from robotstack.data.formats.zarr_stores import open_store, with_videos

        whole = open_store(store)
        openers = self._split(whole, lambda: nullcontext(whole))
        if not openers:
            raise RobotstackError(f"{store} does not say where its episodes end. Give --episode-ends.")
        parts: dict[str, Opener] = {
            f"episode {n}": partial(with_videos, own, n) for n, own in enumerate(openers)
        }
        self._add_parts(store.resolve().name, parts)

    def add_files(self) -> None:
        files, strays = _find_files(self.path, self.given.files)
        self.strays = list(map(self._name, strays))
        if self.path.is_dir():
            taken = {file.relative_to(self.path).parts[0] for file in [*files, *strays]}
            taken |= {MAPPING_FILE, LABELS_FILE, ORIGIN_FILE, SKIPPED_FILE}
            self.other_files = [entry.name for entry in visible_entries(self.path) if entry.name not in taken]
        for path in files:
            if path.suffix.lower() in pickles.SUFFIXES:
                self._add_parts(self._name(path), pickles.list_pickled(path))
        one_each = None  # if the first file that can be read is one episode, so is each of the others
        for path in (path for path in files if path.suffix.lower() not in pickles.SUFFIXES):
            with suppress(UnreadableEpisode):  # which opening it raises again
                if not one_each and (self._add_groups(path) or self._add_rows(path)):
                    one_each = False
                    continue
                one_each = one_each is not False
            self.openers[self._name(path)] = partial(self.open_file, path)

    def _add_groups(self, path: Path) -> bool:
        openers, beside = hdf5.list_groups(path, self.given.episode_groups)
        self._add_parts(self._name(path), openers)
        if beside:
            self.notes[f"These lie outside the episodes, and are left out: {listing(beside)}."] = None
        return bool(openers)

    def _add_rows(self, path: Path) -> bool:
        with hdf5.open_hdf5(path) as file:
            if str(file.attrs.get("format")) == FORMAT:
                return False
            openers = self._split(hdf5.raw_episode(path, file), partial(hdf5.open_group, path))
        self._add_parts(self._name(path), {f"episode {n}": opener for n, opener in enumerate(openers)})
        return bool(openers)

    def _split(self, whole: RawEpisode, reopen: Opener) -> list[Opener]:
        """Return the episodes of one table of steps, or none if the mapping does not take it for that."""
        mapping = resolve(whole, self.given, None, self.path).mapping
        return split_table(whole, reopen, mapping) if mapping.episode_ends else []


def open_source(path: Path | str, mapping: MappingLike = None, **settings: Any) -> Source:
    """List the episodes, and open none. `settings` override `mapping`, and that the source's own file."""
    path = Path(path).expanduser()
    if not path.exists():
        raise RobotstackError(f"{path} does not exist. Give a folder of episodes, or a file of them.")
    require_whole(path)
    asked = make_mapping(mapping) | make_mapping(settings)
    source = Source(path, stored_mapping(path) | asked, asked.flags())
    if (path / "meta/info.json").exists() or any(path.glob("data/chunk-*")):
        source.add_lerobot()
    elif store := _zarr_store(path):
        source.add_zarr(store)
    else:
        source.add_files()
    if not source.openers:
        raise RobotstackError(f"{path} holds no episodes. Check the path.")
    return source


def _zarr_store(path: Path) -> Path | None:
    """Return the path if it is a store, or else the only one in a folder that has no HDF5 files."""
    if not path.is_dir():
        return path if path.suffix.lower() == ".zip" else None
    if any((path / name).exists() for name in (".zgroup", "zarr.json", "meta/episode_ends")):
        return path
    stores = [entry for entry in visible_entries(path) if entry.name.endswith((".zarr", ".zarr.zip"))]
    if not stores or _hdf5_files(path, 0):
        return None
    if len(stores) > 1:
        raise RobotstackError(
            f"{path} holds several Zarr stores: {listing(s.name for s in stores)}. Give one."
        )
    return stores[0]


def require_whole(folder: Path) -> None:
    if (folder / STAGE_FOLDER).is_dir():
        raise RobotstackError(
            f"{folder} is unfinished: the command that was writing it stopped. Run that again, to continue."
        )


def numbered_files(folder: Path) -> dict[int, Path]:
    """Return the files named `episode_<n>.hdf5`, by number and in order."""
    files: dict[int, Path] = {}
    for entry in visible_entries(folder):
        if match := _EPISODE_NAME.fullmatch(entry.name):
            number = int(match[1])
            if number in files:
                raise RobotstackError(f"{files[number]} and {entry} are both episode {number}. Rename one.")
            files[number] = entry
    return dict(sorted(files.items()))


def _find_files(path: Path, pattern: str | None) -> tuple[list[Path], list[Path]]:
    """Return the files to read, in order, and the HDF5 files that are left out."""
    if not path.is_dir():
        if path.suffix.lower() not in (*hdf5.SUFFIXES, *pickles.SUFFIXES) and not h5py.is_hdf5(path):
            raise RobotstackError(f"{path} is in no known format. Give {_KNOWN}.")
        if pattern:
            raise RobotstackError(f"--files is for a folder, and {path} is a file. Leave it out.")
        return [path], []
    every = _hdf5_files(path, _DEPTH)
    files = _matching(path, pattern) if pattern else _usual(path, every)
    return files, sorted(set(every) - set(files), key=natural_order)


def _matching(folder: Path, pattern: str) -> list[Path]:
    if Path(pattern).is_absolute() or ".." in Path(pattern).parts or re.search(r"[^/]\*\*|\*\*[^/]", pattern):
        raise RobotstackError(f"--files is {pattern!r}. Give a pattern within the folder, as in '**/*.hdf5'.")
    files = [file for file in folder.glob(pattern) if file.is_file() and not file.name.startswith(".")]
    if not files:
        raise RobotstackError(f"No file in {folder} matches {pattern!r}. Check --files.")
    return sorted(files, key=natural_order)


def _usual(folder: Path, every: list[Path]) -> list[Path]:
    """Take `episode_<n>.hdf5`; else the folder's other HDF5 files; else those below it, if they are a set."""
    if files := list(numbered_files(folder).values()) or [file for file in every if file.parent == folder]:
        return files
    if not every:
        if held := listing(entry.name for entry in visible_entries(folder)):
            raise RobotstackError(f"{folder} holds no episodes. It holds {held}. Give {_KNOWN}.")
        raise RobotstackError(
            f"{folder} holds no episodes. Check the path, or fill it with `robotstack record`."
        )
    folders = {file.parent for file in every}
    numbered = any(_EPISODE_NAME.fullmatch(file.name) for file in every)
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
        if entry.suffix.lower() in hdf5.SUFFIXES:
            files.append(entry)
        elif depth and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
            files += _hdf5_files(entry, depth - 1)
    return files
