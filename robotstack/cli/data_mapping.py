"""The flags with which `data check`, `data show` and `data convert` read another tool's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

if TYPE_CHECKING:
    from robotstack.data.formats.mapping import DatasetMapping


@dataclass(frozen=True)
class Flags:
    """How to read another tool's files. Each overrides the preset, and the mapping.toml among the files."""

    mapping: str | None = None
    """A TOML file of these settings, or a preset's name, such as aloha, agilex, robotwin or libero."""
    files: str | None = None
    """Which of the folder's files to read, as in '**/*.hdf5'."""
    episode_groups: str | None = None
    """The groups of an HDF5 file that hold an episode each, as in 'runs/take_*'."""
    episode_ends: tuple[str, ...] | None = None
    """The arrays that say where episodes end, if one table holds them all."""
    action: tuple[str, ...] | None = None
    """The arrays of the action, side by side. 'name[:7]' takes some columns."""
    qpos: tuple[str, ...] | None = None
    """The arrays of the joints, or `none`."""
    cameras: tuple[str, ...] | None = None
    """The arrays of frames, each as ARRAY or NAME=ARRAY, or `none`."""
    rate: float | None = None
    """Rows a second, where the files do not say. No row is added or dropped."""
    units: Literal["radians", "degrees", "normalised", "other"] | None = None
    """Of the joints. Degrees become radians, and LeRobot's -100 to 100 becomes 0 to 1; `other` stays."""
    gripper_range: tuple[float, float] | None = None
    """The readings that become a gripper's 0 and 1. By default 0 and 100 on an SO-101 and its like."""
    keep_units: tuple[str, ...] | None = None
    """With --units, the names or numbers of more columns to leave as they are, or `none`."""
    colours: Literal["rgb", "bgr"] | None = None
    """The order of the channels, as the arrays hold them or an ordinary viewer shows them."""
    orientation: Literal["upright", "upside-down", "mirrored", "rotated"] | None = None
    """How the frames are stored. `rotated` is by half a turn."""
    actions: Literal["absolute", "relative"] | None = None
    """Whether an action is a target for the joints, or a displacement."""
    action_offset: int | None = None
    """Take each row's action from so many rows later, for files that store only the joints."""
    trim: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Cut arrays of unequal length to the shortest."""
    joint_names: tuple[str, ...] | None = None
    """A name for each column of the joints."""
    action_names: tuple[str, ...] | None = None
    """A name for each column of the action."""

    def for_source(self, source: Path) -> "DatasetMapping":
        from robotstack.data.source import given_mapping

        settings: dict[str, Any] = vars(self) | {"trim": self.trim or None}
        return given_mapping(source.expanduser(), settings.pop("mapping"), **settings)


MappingFlags = Annotated[Flags, tyro.conf.arg(name="")]
NO_FLAGS = Flags()
