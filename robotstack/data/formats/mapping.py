"""A mapping says which of a file's arrays are the action, joints and cameras, and how to read them."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from robotstack.core.config import Between, Bounded, from_plain, read_toml
from robotstack.core.features import Readings
from robotstack.core.files import unused_path
from robotstack.core.messages import RobotstackError
from robotstack.data.formats.units import require_gripper_range

Colours = Literal["rgb", "bgr"]
Units = Literal["radians", "degrees", "normalised", "other"]
Rate = Annotated[float, Between(0.01, 10_000)]
Keys = tuple[str, ...]
"""Names of arrays, which are joined side by side. `name[2:5]` takes some columns, `*` stands for any text,
and `a|b` takes the first that exists."""

MAPPING_FILE = "mapping.toml"
_OPTIONAL_VECTORS = ("applied_action", "qvel", "effort", "base_action", "state")
COLUMN_FIELDS = ("action", "qpos", *_OPTIONAL_VECTORS, "reward", "success", "time", "intervention")
"""The fields that name the arrays of the episode's column of the same name. The first two are required."""
ARRAY_FIELDS = (*COLUMN_FIELDS, "cameras", "episode_ends")


@dataclass(frozen=True)
class MappingOptions(Bounded):
    """These settings of a mapping are flags too. None leaves one to the preset."""

    files: str | None = None
    """Which of the folder's files to read, as in '**/*.hdf5'."""
    episode_groups: str | None = None
    """The groups of an HDF5 file that hold an episode each, as in 'runs/take_*'."""
    episode_ends: Keys | None = None
    """The arrays that say where episodes end, if one table holds them all."""
    action: Keys | None = None
    """The arrays of the action, side by side. 'name[:7]' takes some columns."""
    qpos: Keys | None = None
    """The arrays of the joints, or `none`."""
    cameras: Keys | None = None
    """The arrays of frames, each as ARRAY or NAME=ARRAY, or `none`."""
    time: Keys | None = None
    """The array of each row's time, or `none` if the files' times are wrong."""
    rate: Rate | None = None
    """Rows a second, where the files do not say. No row is added or dropped."""
    units: Units | None = None
    """The joints' units. Degrees become radians, LeRobot's -100 to 100 becomes 0 to 1, and `other` stays."""
    gripper_range: Readings | None = None
    """The readings that become a gripper's 0 and 1. By default 0 and 100 on an SO-101 and its like."""
    keep_units: tuple[str, ...] | None = None
    """With --units, the names or numbers of more columns to leave as they are, or `none`."""
    colours: Colours | None = None
    """The order of the channels, as the arrays hold them or an ordinary viewer shows them."""
    pixel_range: Readings | None = None
    """The values of black and of white, in frames that do not run from 0 to 1 or from 0 to 255."""
    orientation: Literal["upright", "upside-down", "mirrored", "rotated"] | None = None
    """How the frames are stored. `rotated` is by half a turn."""
    actions: Literal["absolute", "relative"] | None = None
    """Whether an action is a target for the joints, or a displacement."""
    action_offset: Annotated[int, Between(0, 1000)] | None = None
    """Take each row's action from so many rows later, for files that store only the joints."""
    trim: bool | None = None
    """Cut arrays of unequal length to the shortest."""
    joint_names: tuple[str, ...] | None = None
    """A name for each column of the joints."""
    action_names: tuple[str, ...] | None = None
    """A name for each column of the action."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_gripper_range(self.gripper_range)
        if self.pixel_range and not 0 < self.pixel_range[1] - self.pixel_range[0] < float("inf"):
            raise RobotstackError("--pixel-range takes the value of black and then of white, as in -1 1.")


@dataclass(frozen=True)
class DatasetMapping(MappingOptions):
    """A whole mapping adds the settings that a file or a dict can give."""

    preset: str | None = None
    applied_action: Keys | None = None
    qvel: Keys | None = None
    effort: Keys | None = None
    base_action: Keys | None = None
    state: Keys | None = None
    reward: Keys | None = None
    success: Keys | None = None
    intervention: Keys | None = None
    gripper_action: str | None = None
    task: str | None = None
    task_key: str | None = None
    read_from: str | None = field(default=None, compare=False)
    """The file that a user gave for it. This is no setting."""

    def settings(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if value is not None and name != "read_from"
        }

    def __or__(self, other: "DatasetMapping") -> "DatasetMapping":
        """Return the settings of both, and the right one's where they differ."""
        return replace(self, **other.settings(), read_from=other.read_from or self.read_from)

    def flags(self) -> tuple[str, ...]:
        """Return the words that give it to a command."""
        start = self.read_from or self.preset
        words, stored = ["--mapping", start] if start else [], make_mapping(self.read_from)
        for name in (option.name for option in fields(MappingOptions)):
            if (value := getattr(self, name)) not in (None, False, getattr(stored, name)):
                values = () if value is True else value or ["none"] if isinstance(value, tuple) else [value]
                words += [f"--{name.replace('_', '-')}", *map(str, values)]
        return tuple(words)


MappingLike = DatasetMapping | Mapping[str, Any] | Path | str | None
"""A mapping, a dict of its keys, a TOML file of them, or a preset's name."""


def as_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in the fields' own types. One name need not be a list, and `none` is no name."""
    values = {name: value for name, value in settings.items() if value is not None}
    if isinstance(values.get("cameras"), Mapping):
        values["cameras"] = [f"{name}={key}" for name, key in values["cameras"].items()]
    for name in values.keys() & (*ARRAY_FIELDS, "joint_names", "action_names", "keep_units"):
        listed = values[name] if isinstance(values[name], list | tuple) else [values[name]]
        listed = tuple(str(item) if isinstance(item, int) else item for item in listed)  # columns by number
        values[name] = () if listed == ("none",) else listed
    for name in values.keys() & ("preset", "units", "colours", "orientation", "actions"):
        values[name] = str(values[name]).strip().lower()
    return values


def make_mapping(mapping: MappingLike) -> DatasetMapping:
    if isinstance(mapping, Path | str):
        file = Path(mapping).expanduser()
        if file.suffix or file.is_file() or len(file.parts) != 1:
            return from_plain(DatasetMapping, as_fields(read_toml(file)) | {"read_from": str(file)}, file)
        mapping = {"preset": mapping}
    if isinstance(mapping, Mapping):
        return from_plain(DatasetMapping, as_fields(mapping), "the mapping")
    return mapping or DatasetMapping()


def mapping_path(source: Path) -> Path:
    """Return where every command looks for the mapping of a folder, or of a file such as `demo.hdf5`."""
    return source / MAPPING_FILE if source.is_dir() else source.with_suffix(f".{MAPPING_FILE}")


def stored_mapping(source: Path) -> DatasetMapping:
    return make_mapping(file if (file := mapping_path(source)).is_file() else None)


def data_command(verb: str, source: Path, suffix: str, *flags: str) -> str:
    """Return the `convert`, `select` or `trim` into a new folder, named after the source and `suffix`."""
    whole = source.resolve()
    stem = whole.stem if whole.is_file() else whole.name
    parent = whole.parent if os.access(whole.parent, os.W_OK) else Path.cwd()
    out = str(unused_path(parent, f"{stem}_{suffix}"))
    given = str(whole if str(source).startswith("-") else source)
    return shlex.join(
        ["robotstack", "data", verb, given, *([] if verb == "convert" else ["--out"]), out, *flags]
    )
