"""Opens a folder or a file of episodes in any format, one episode at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.errors import RobotstackError, require_extra
from robotstack.data.discovery import EPISODE_NAME, find_files, other_files
from robotstack.data.episode import Episode, UnreadableEpisode
from robotstack.data.formats import hdf5_reader, notes, pickle_reader
from robotstack.data.formats.columns import Table
from robotstack.data.formats.mapped_episode import MappedEpisode
from robotstack.data.formats.mapping import (
    DatasetMapping,
    MappingLike,
    make_mapping,
    mapping_path,
    read_mapping,
)
from robotstack.data.formats.raw import Opener, RawEpisode
from robotstack.data.formats.resolving import Resolved, resolve, with_sidecar
from robotstack.data.hdf5 import open_hdf5
from robotstack.data.native import FORMAT, NativeEpisode
from robotstack.data.staging import require_whole

_FLAGS = {
    "colours": "--colours rgb or bgr",
    "units": "--units radians, degrees, normalised (LeRobot's use_degrees=false) or other",
    "gripper_range": "--gripper-range with the readings that become the gripper's 0 and 1, such as 0 100",
    "rate": "--rate in Hz, or --robot",
}
_TRIES = 20  # episodes in a row that may fail before the whole source is taken to be unreadable


@dataclass(frozen=True)
class Entry:
    """An episode that has not been opened yet."""

    path: Path
    name: str
    open: Callable[[], Episode]


@dataclass
class Source:
    """Its `notes` and `warnings` grow as its episodes are opened."""

    path: Path
    given: DatasetMapping
    entries: list[Entry] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    """Files that may be episodes, and are left out."""
    other_files: list[str] = field(default_factory=list)
    """What else its folder holds, such as videos."""
    notes: dict[str, None] = field(default_factory=dict)
    """What reading it leaves out or assumes, in order."""
    warnings: dict[str, None] = field(default_factory=dict)
    """Where the data speaks against the mapping."""
    resolved: Resolved | None = None
    """That of the first episode which is not in our own format."""
    unsettled: tuple[str, ...] = ()
    """What the files do not say, and the user must."""

    @property
    def count(self) -> int:
        return len(self.entries)

    @property
    def format(self) -> str:
        return self.resolved.preset.title if self.resolved else "robotstack"

    def numbered(self) -> dict[int, Entry]:
        """By the numbers in the files' names where they are `episode_<n>.hdf5`, and otherwise by position."""
        matches = [EPISODE_NAME.fullmatch(entry.name) for entry in self.entries]
        numbered = {int(match[1]): entry for match, entry in zip(matches, self.entries, strict=True) if match}
        return numbered if len(numbered) == self.count else dict(enumerate(self.entries))

    def episode(self, index: int) -> Episode:
        return self.entries[index].open()

    def first(self) -> Episode:
        """The first episode that opens. If none does, the first one's error is raised."""
        for entry in self.entries[:_TRIES]:
            with suppress(UnreadableEpisode):
                return entry.open()
        return self.episode(0)

    def remarks(self) -> list[str]:
        """All that a user should be told about the episodes that have been opened."""
        names = notes.listing(str(path.relative_to(self.path)) for path in self.strays)
        strays = [f"These files are left out: {names}. To take them, give --files."] if self.strays else []
        return [*self.warnings, *strays, *self.notes]

    def require_settled(self, *names: str) -> None:
        if missing := [name for name in names if name in self.unsettled]:
            raise unstated(self.path, self.format, missing)

    def require_mapping_used(self, rate_hz: float, *honoured: str) -> None:
        """Once the episodes have been opened. Ours need no mapping, and would ignore one."""
        ignored = self.given.settings().keys() - {"files", "task", *honoured}
        if self.given.rate == rate_hz:
            ignored.discard("rate")
        if ignored and self.resolved is None:
            raise RobotstackError(
                f"robotstack's own files settle their {', '.join(sorted(ignored))}. Leave those options out. "
                "`data convert` changes them with --resample, --keep-cameras, --image-size and --joint-names."
            )

    def add_file(self, path: Path, name: str) -> None:
        """A file that is one episode, ours or another tool's."""
        self.entries.append(Entry(path, name, partial(self._open_file, path)))

    def add_parts(self, path: Path, prefix: str, openers: dict[str, Opener]) -> None:
        for part, opener in openers.items():
            self.entries.append(Entry(path, f"{prefix} ({part})", partial(self._open_part, opener)))

    def _open_file(self, path: Path, rows: range | None = None) -> Episode:
        with open_hdf5(path) as file:
            if str(file.attrs.get("format")) == FORMAT:
                return NativeEpisode(path, file)
            return self._mapped(hdf5_reader.raw_episode(path, file), rows)

    def _open_part(self, opener: Opener) -> Episode:
        with opener() as raw:
            return self._mapped(raw)

    def _mapped(self, raw: RawEpisode, rows: range | None = None) -> Episode:
        resolved = resolve(raw, self.given, self.resolved, self.path)
        raw = with_sidecar(raw, resolved.preset)
        episode = MappedEpisode(raw, resolved, rows)
        if self.resolved is None:
            self.resolved, self.unsettled = resolved, episode.unsettled
            self.notes.update(dict.fromkeys(notes.assumptions(raw, episode)))
            if self.other_files:
                self.notes[f"These are not read as episodes: {notes.listing(self.other_files)}."] = None
            self.warnings.update(dict.fromkeys(notes.contradictions(raw, episode)))
        self.notes.update(dict.fromkeys(notes.left_out(raw, episode)))
        return episode

    def add_hdf5(self, files: list[Path]) -> None:
        """If the first file that can be read is one episode, so is each of the others."""
        one_each = None
        for path in files:
            name = str(path.relative_to(self.path)) if self.path.is_dir() else path.name
            with suppress(UnreadableEpisode):  # which opening it raises again
                if not one_each and (self._add_groups(path, name) or self._add_rows(path, name)):
                    one_each = False
                    continue
                one_each = one_each is not False
            self.add_file(path, name)

    def _add_groups(self, path: Path, name: str) -> bool:
        openers, beside = hdf5_reader.list_groups(path, self.given.episode_groups)
        self.add_parts(path, name, openers)
        if beside:
            self.notes[f"These lie outside the episodes, and are left out: {notes.listing(beside)}."] = None
        return bool(openers)

    def _add_rows(self, path: Path, name: str) -> bool:
        """One table of steps, with flags that end each episode or with the rows at which they end."""
        with open_hdf5(path) as file:
            if str(file.attrs.get("format")) == FORMAT:
                return False
            raw = hdf5_reader.raw_episode(path, file)
            mapping = resolve(raw, self.given, None, self.path).mapping
            if not mapping.episode_ends:
                return False
            total = min(Table(raw, mapping.action or ()).lengths.values())
            ends = {total}
            for key in (key for pattern in mapping.episode_ends for key in raw.find(pattern)):
                values = raw.detach(raw.arrays[key])[:].ravel()
                ends.update(map(int, np.flatnonzero(values) + 1 if len(values) == total else values))
        for number, rows in enumerate(_spans(sorted(end for end in ends if 0 < end <= total))):
            rows = rows[: len(rows) - (mapping.action_offset or 0)]
            self.entries.append(
                Entry(path, f"{name} (episode {number})", partial(self._open_file, path, rows))
            )
        return True


def unstated(path: Path, title: str, names: list[str]) -> RobotstackError:
    return RobotstackError(
        f"{path} ({title}) does not state its {' or '.join(names)}. "
        f"Give {'; '.join(_FLAGS[name] for name in names)} to `robotstack data convert`, whose "
        f"--preview FILE.png helps to choose. Or set that in {mapping_path(path)}."
    )


def _spans(ends: list[int]) -> Iterator[range]:
    return map(range, [0, *ends], ends)


def given_mapping(path: Path, mapping: MappingLike, **settings: Any) -> DatasetMapping:
    """The source's own mapping file, under `mapping` (a file, or a preset's name), under single settings."""
    stored = read_mapping(mapping_path(path)) if mapping_path(path).is_file() else DatasetMapping()
    if isinstance(mapping, Mapping):
        mapping = make_mapping(mapping)
    if isinstance(mapping, Path | str):
        file = Path(mapping).expanduser()
        named = not file.suffix and not file.is_file() and len(file.parts) == 1
        mapping = make_mapping({"preset": mapping}) if named else read_mapping(file)
    return stored | (mapping or DatasetMapping()) | make_mapping(settings)


def open_source(path: Path | str, mapping: MappingLike = None, **settings: Any) -> Source:
    """Lists the episodes, and opens none. `settings` are fields of `DatasetMapping`."""
    path = Path(path).expanduser()
    if not path.exists():
        raise RobotstackError(f"{path} does not exist. Give a folder of episodes, or a file of them.")
    require_whole(path)
    source = Source(path, given_mapping(path, mapping, **settings))
    if (path / "meta/info.json").exists() or any(path.glob("data/chunk-*")):
        if source.given.files or source.given.episode_groups or source.given.episode_ends:
            raise RobotstackError(
                f"{path} is LeRobot's, and lists its episodes itself. "
                "Leave out --files, --episode-groups and --episode-ends."
            )
        require_extra("pyarrow", "lerobot")
        from robotstack.data.formats.lerobot_reader import LeRobotReader

        reader = LeRobotReader(path)
        source.add_parts(path, path.resolve().name, reader.openers())
        source.notes.update(dict.fromkeys(reader.notes))
    else:
        files, source.strays = find_files(path, source.given.files)
        source.other_files = other_files(path, [*files, *source.strays])
        for file in files:
            if file.suffix.lower() in pickle_reader.SUFFIXES:
                source.add_parts(file, file.name, pickle_reader.list_pickled(file))
        source.add_hdf5([file for file in files if file.suffix.lower() not in pickle_reader.SUFFIXES])
    if not source.count:
        raise RobotstackError(f"{path} holds no episodes. Check the path.")
    return source


def open_file(path: Path) -> Episode:
    """A file that is one episode, under the mapping of its folder."""
    source = Source(path.parent, given_mapping(path.parent, None) | given_mapping(path, None))
    source.add_file(path, path.name)
    return source.episode(0)
