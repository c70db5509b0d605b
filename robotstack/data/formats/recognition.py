"""Tells a dataset's format from its files."""

from pathlib import Path

import h5py

from robotstack.core.errors import RobotstackError, require_extra
from robotstack.data.dataset import episode_files, open_episode, require_alike
from robotstack.data.episode import Episode
from robotstack.data.formats.benchmarks import read_d4rl, read_robomimic
from robotstack.data.formats.foreign import Source
from robotstack.data.formats.papers import read_paper_pickle
from robotstack.data.hdf5 import damage_reported, open_hdf5
from robotstack.data.native import NativeEpisode

KNOWN = (
    "a folder of robotstack's or ALOHA's episode_<n>.hdf5; a LeRobot folder, v3.0 or v2.1; "
    "an HDF5 file of robomimic or of D4RL's kitchen; a pickle of R3M, Burns or Hu"
)


def open_source(path: Path) -> Source:
    if not path.exists():
        raise RobotstackError(f"{path} does not exist. Give {KNOWN}.")
    source = _folder(path) if path.is_dir() else _file(path)
    if source is None:
        raise RobotstackError(f"{path} is in no known format. Give {KNOWN}.")
    if not source.count:
        raise RobotstackError(f"{path} ({source.format}) holds no episodes. Check the path.")
    return source


def _folder(folder: Path) -> Source | None:
    if files := list(episode_files(folder).values()):
        first = open_episode(files[0])

        def episode(index: int) -> Episode:
            require_alike(found := open_episode(files[index]), first)
            return found

        return Source("robotstack" if isinstance(first, NativeEpisode) else "ALOHA", len(files), episode)
    if (folder / "meta").is_dir() or any(folder.glob("data/chunk-*")):
        require_extra("pyarrow", "lerobot")
        from robotstack.data.formats.lerobot_reader import LeRobotReader

        return LeRobotReader(folder).source()
    return None


def _file(path: Path) -> Source | None:
    if path.suffix.lower() in (".pkl", ".pickle"):
        return read_paper_pickle(path)
    if not h5py.is_hdf5(path):
        return None
    with open_hdf5(path) as vetted:
        flat = {"observations", "actions", "rewards", "terminals"} <= vetted.keys()
        read = read_robomimic if "data" in vetted else read_d4rl if flat else None
    with damage_reported(path):
        return (
            read(path, h5py.File(path, "r", locking=False)) if read else None
        )  # open while the source lives
