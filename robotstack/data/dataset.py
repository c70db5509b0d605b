"""A dataset is episodes that agree: a folder of ours, or another tool's files, read in place."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np

from robotstack.core.features import Signature
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.robot import ImageSize, RobotSpec
from robotstack.data.agreement import require_alike, require_same_columns
from robotstack.data.contradictions import refusal, widest_angle
from robotstack.data.episode import UNKNOWN_ROBOT, Episode
from robotstack.data.formats.mapping import MappingLike, mapping_path, stored_mapping
from robotstack.data.formats.raw import UnreadableEpisode
from robotstack.data.formats.units import MAX_RADIANS
from robotstack.data.mapped_episode import MappedEpisode
from robotstack.data.source import Source, numbered_files, open_source, require_whole

BASE_NOTICE = "a mobile base is driven; `base_action` is no part of `action`, so no policy learns it."
_BASE_AT_REST = 0.02  # m/s and rad/s, which the odometry of a parked base stays within


def episode_path(folder: Path | str, number: int) -> Path:
    return Path(folder).expanduser() / f"episode_{number}.hdf5"


def episode_files(folder: Path | str) -> dict[int, Path]:
    """Return the episodes' files by number, in order. A folder that does not exist yet has none."""
    require_whole(folder := Path(folder).expanduser())
    return numbered_files(folder)


def open_episode(path: Path | str) -> Episode:
    """Open one file, and check everything in it but the frames, which are checked as they are read."""
    path = Path(path).expanduser()
    return Source(path.parent, stored_mapping(path.parent) | stored_mapping(path)).open_file(path)


class Dataset(Sequence[Episode]):
    """A dataset's episodes agree on task, rate, joints and cameras. An index is not a file's number."""

    def __init__(self, path: Path, episodes: Sequence[Episode], signatures: Sequence[Signature] = ()) -> None:
        """`signatures` are for a caller who needs the episodes to agree in only a part of their own."""
        signatures = signatures or [episode.signature for episode in episodes]
        require_alike(signatures, ignoring=["gripper_action"])  # earlier releases merged such episodes
        self._signatures = signatures
        grippers = dict.fromkeys(filter(None, (each.actions.gripper_action for each in signatures)))
        self.gripper_action = next(iter(grippers), None)
        units = next(filter(None, (each.actions.device_units for each in signatures)), None)
        self._episodes = tuple(episodes)
        self.path = path
        # Other tools' files say less than ours, so the episode that says most speaks for all.
        first = min(
            episodes, key=lambda e: (not e.info.spec or e.info.spec.name == UNKNOWN_ROBOT, not e.info.spec)
        )
        self.cameras: dict[str, ImageSize] = dict(first.image_sizes)
        self.joint_names = first.joint_names
        self.action_names = first.action_names
        self.rate_hz = first.rate_hz
        self.spec: RobotSpec | None = first.info.spec and replace(
            first.info.spec, gripper_action=self.gripper_action, device_units=units
        )
        """The spec of the first episode that names a robot. ALOHA's own files have none."""
        self.scene: dict[str, Any] | None = first.info.scene
        """The scene of that same episode."""
        actions = replace(first.signature.actions, gripper_action=self.gripper_action, device_units=units)
        self.signature: Signature = replace(first.signature, owner="the data", actions=actions)
        if len(grippers) > 1:
            warn(f"The episodes differ in gripper_action ({', '.join(grippers)}), so train on them apart.")

    def require_settled(self) -> None:
        """Refuse numbers that no robot here would take as they were meant, before a policy learns them."""
        require_alike(self._signatures)
        require_same_columns(self._signatures)
        for episode in (episode for episode in self if isinstance(episode, MappedEpisode)):
            if episode.from_driver or widest_angle(episode, episode.qpos, episode.joint_names) > MAX_RADIANS:
                episode.require_settled("units", "gripper_range")
            if episode.contradictions:
                raise refusal(episode.source, episode.contradictions)

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | Sequence[Episode]:
        return self._episodes[index]

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {len(self)} episodes, cameras {list(self.cameras)}>"


def drives_base(episode: Episode) -> bool:
    speeds = episode.base_action
    return speeds is not None and bool(np.abs(speeds).max() > _BASE_AT_REST)


def require_base_unused(episodes: Sequence[Episode]) -> None:
    """A policy that moves only the arms would do so wherever the base happened to stand."""
    if driving := [episode for episode in episodes if drives_base(episode)]:
        raise RobotstackError(
            f"In {len(driving)} of the episodes, such as {driving[0].source / driving[0].name}, "
            f"{BASE_NOTICE} To learn the arms' actions alone, give --drop-base True."
        )


def open_dataset(
    path: Path | str, *, mapping: MappingLike = None, rate: float | None = None, skip_unreadable: bool = False
) -> Dataset:
    """Open a folder or a file in any format that `data convert` reads, and say what is assumed or left out.

    `mapping` is a TOML file, a preset's name or a dict of a mapping's keys. `rate` is in Hz.
    """
    source = open_source(path, mapping, rate=rate)
    episodes, errors = source.open_all()
    if errors and not skip_unreadable:
        first, *others = errors
        also = f" Also unreadable: {', '.join(others)}." if others else ""
        raise UnreadableEpisode(
            f"{errors[first]}{also} `{source.command('convert', 'readable')}` "
            f"copies the {len(episodes)} that can be read."
        ) from errors[first]
    if source.first_mapped:  # a contradiction stops only what would learn or store it
        source.first_mapped.require_settled("rate")
    dataset = Dataset(source.path, list(episodes.values()))
    for skipped in errors.values():
        warn(f"Left out: {skipped}")
    if remarks := source.remarks():
        hint = f"A command without these flags takes them from {mapping_path(source.path)}, as in rate = 30."
        notify("\n  ".join([f"Reading {source.path} ({source.format}):", *remarks, hint]))
    if any(map(drives_base, dataset)):
        warn(f"{source.path}: {BASE_NOTICE}")
    return dataset
