"""Which of a file's arrays are the action, the joints and the cameras, and how to read them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from robotstack.core.config import from_plain, read_toml
from robotstack.core.errors import require_between
from robotstack.core.features import Readings
from robotstack.data.formats.units import require_gripper_range

Colours = Literal["rgb", "bgr"]
Units = Literal["radians", "degrees", "normalised", "other"]
Orientation = Literal["upright", "upside-down", "mirrored", "rotated"]
Keys = tuple[str, ...]
"""Names of arrays, which are joined side by side. `name[2:5]` takes some columns, `*` stands for any text,
and `a|b` takes the first that exists."""

MAPPING_FILE = "mapping.toml"
NOTHING = ("none",)
"""In place of a list of names, which a flag cannot leave empty."""
COLUMN_FIELDS = (
    "action",
    "qpos",
    "applied_action",
    "qvel",
    "effort",
    "base_action",
    "state",
    "reward",
    "success",
    "time",
    "intervention",
)
"""The fields that name the arrays of the episode's column of the same name."""
_LIST_FIELDS = (*COLUMN_FIELDS, "cameras", "episode_ends", "joint_names", "action_names", "keep_units")


@dataclass(frozen=True)
class DatasetMapping:
    """None leaves a setting to the preset. docs/exchange.md describes each."""

    preset: str | None = None
    files: str | None = None
    episode_groups: str | None = None
    episode_ends: Keys | None = None

    action: Keys | None = None
    qpos: Keys | None = None
    cameras: Keys | None = None
    applied_action: Keys | None = None
    qvel: Keys | None = None
    effort: Keys | None = None
    base_action: Keys | None = None
    state: Keys | None = None
    reward: Keys | None = None
    success: Keys | None = None
    time: Keys | None = None

    rate: float | None = None
    units: Units | None = None
    keep_units: tuple[str, ...] | None = None
    colours: Colours | None = None
    orientation: Orientation | None = None
    actions: Literal["absolute", "relative"] | None = None
    action_offset: int | None = None
    trim: bool | None = None
    joint_names: tuple[str, ...] | None = None
    action_names: tuple[str, ...] | None = None
    gripper_action: str | None = None
    task: str | None = None
    task_key: str | None = None
    intervention: Keys | None = None
    gripper_range: Readings | None = None

    def __post_init__(self) -> None:
        require_gripper_range(self.gripper_range)
        require_between(0.01, 10_000, rate=self.rate)
        require_between(0, 1000, action_offset=self.action_offset)

    def settings(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __or__(self, other: "DatasetMapping") -> "DatasetMapping":
        """The settings of both, and the right one's where they differ."""
        return dataclasses.replace(self, **other.settings())


MappingLike = DatasetMapping | Mapping[str, Any] | Path | str | None
"""A mapping, a dict of its keys, a TOML file of them, or a preset's name."""


def make_mapping(settings: Mapping[str, Any], source: object = "the mapping") -> DatasetMapping:
    """From flags, keywords or a file. One name need not be a list, and `cameras` may be a table."""
    values = {name: value for name, value in settings.items() if value is not None}
    if isinstance(values.get("cameras"), Mapping):
        values["cameras"] = [f"{name}={key}" for name, key in values["cameras"].items()]
    for name in values.keys() & _LIST_FIELDS:
        listed = values[name] if isinstance(values[name], list | tuple) else [values[name]]
        listed = [str(item) if isinstance(item, int) else item for item in listed]  # columns by number
        values[name] = () if tuple(listed) == NOTHING else listed
    for name in values.keys() & ("preset", "units", "colours", "orientation", "actions"):
        values[name] = str(values[name]).strip().lower()
    return from_plain(DatasetMapping, values, source)


def read_mapping(path: Path) -> DatasetMapping:
    return make_mapping(read_toml(path), path)


def mapping_path(source: Path) -> Path:
    """Where every command looks for the mapping of a folder, or of a file such as `demo.hdf5`."""
    return source / MAPPING_FILE if source.is_dir() else source.with_suffix(f".{MAPPING_FILE}")
