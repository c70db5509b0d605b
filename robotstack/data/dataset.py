"""A dataset is a folder of `episode_<n>.hdf5`, ours or ALOHA's."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from robotstack.core.config import differences
from robotstack.core.errors import RobotstackError
from robotstack.core.files import visible_entries
from robotstack.core.progress import warn
from robotstack.core.robot import ImageSize, RobotSpec
from robotstack.data.episode import UNKNOWN_ROBOT, Episode
from robotstack.data.formats.aloha import AlohaEpisode
from robotstack.data.hdf5 import open_hdf5
from robotstack.data.native import FORMAT, NativeEpisode
from robotstack.data.staging import require_whole

BASE_NOTICE = "a mobile base is driven; `base_action` is no part of `action`, so no policy learns it."
_EPISODE_NAME = re.compile(r"episode_([0-9]+)\.(?:hdf5|h5)", re.IGNORECASE)


def episode_path(folder: Path | str, number: int) -> Path:
    return Path(folder) / f"episode_{number}.hdf5"


def episode_files(folder: Path | str) -> dict[int, Path]:
    """The episodes' files by number, in order; nothing if the folder does not exist yet."""
    files: dict[int, Path] = {}
    require_whole(Path(folder))
    for entry in visible_entries(Path(folder)):
        if match := _EPISODE_NAME.fullmatch(entry.name):
            number = int(match[1])
            if number in files:
                raise RobotstackError(f"{files[number]} and {entry} are both episode {number}. Rename one.")
            files[number] = entry
    return dict(sorted(files.items()))


def chosen_numbers(words: Sequence[str], files: dict[int, Path]) -> list[int]:
    """The episodes that words such as `3`, `5-9` or `1,4` name. A range passes over gaps."""
    chosen: list[int] = []
    for word in " ".join(words).replace(",", " ").split():
        span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
        named = (
            [number for number in files if int(span[1]) <= number <= int(span[2] or span[1])] if span else []
        )
        if not named:
            raise RobotstackError(
                f"{word!r} names no episode. Give the numbers in the files' names, from {min(files)} to "
                f"{max(files)}, as in: 0 4 7-9."
            )
        chosen += named
    return sorted(set(chosen))


def require_episode_files(folder: Path) -> dict[int, Path]:
    """As `episode_files`, but there must be some."""
    if not folder.exists():
        raise RobotstackError(f"{folder} does not exist. Give a folder of episode_<n>.hdf5 files.")
    if files := episode_files(folder):
        return files
    inner = min((path.parent for path in folder.glob("*/episode_*.hdf5")), default=None)
    fix = f"Did you mean {inner}?" if inner else "Check the path, or fill it with `robotstack record`."
    raise RobotstackError(f"{folder} holds no episode_<n>.hdf5 files. {fix}")


def open_episode(path: Path | str) -> Episode:
    """Open one file, and check everything in it but the frames, which are checked as they are read."""
    path = Path(path)
    with open_hdf5(path) as file:
        ours = str(file.attrs.get("format")) == FORMAT
        return NativeEpisode(path, file) if ours else AlohaEpisode(path, file)


def layout(episode: Episode) -> dict[str, Any]:
    """What all the episodes of a dataset must have in common."""
    spec = episode.info.spec
    return {
        "the list of cameras": sorted(episode.cameras),
        "the image size": dict(sorted(episode.image_sizes.items())),
        "the number of joints": len(episode.joint_names),
        "the name of joint": {str(number): name for number, name in enumerate(episode.joint_names)},
        "the number of actions": len(episode.action_names),
        "the name of action": {str(number): name for number, name in enumerate(episode.action_names)},
        "the rate in Hz": episode.rate_hz,
        "the task": spec.name if spec else UNKNOWN_ROBOT,
        "the protocol": spec.protocol if spec else None,
    }


def require_alike(episode: Episode, reference: Episode) -> None:
    if difference := next(differences(layout(reference), layout(episode)), None):
        raise RobotstackError(
            f"{episode.path} does not match {reference.path.name}: {difference}. "
            "Keep the two kinds of episode in separate folders."
        )


class Dataset(Sequence[Episode]):
    """Episodes that agree on task, rate, joints and cameras. An index is a position, not a file number."""

    def __init__(self, path: Path, episodes: Sequence[Episode]) -> None:
        first = episodes[0]
        for episode in episodes[1:]:
            require_alike(episode, first)
        self._episodes = tuple(episodes)
        self.path = path
        self.cameras: dict[str, ImageSize] = dict(first.image_sizes)
        self.joint_names = first.joint_names
        self.action_names = first.action_names
        self.rate_hz = first.rate_hz
        self.spec: RobotSpec | None = first.info.spec
        """The first episode's; None for ALOHA's own files."""
        self.scene: dict[str, Any] | None = first.info.scene
        """The first episode's."""

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | Sequence[Episode]:
        return self._episodes[index]

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._episodes)

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {len(self)} episodes, cameras {list(self.cameras)}>"


def drives_base(episode: Episode) -> bool:
    speeds = episode.base_action
    return speeds is not None and bool(speeds.any())


def open_dataset(path: Path | str) -> Dataset:
    folder = Path(path).expanduser()
    dataset = Dataset(folder, [open_episode(file) for file in require_episode_files(folder).values()])
    if any(map(drives_base, dataset)):
        warn(f"{folder}: {BASE_NOTICE}")
    return dataset
