"""Copies chosen episodes, from one dataset or several, into a new folder. The sources stay as they are."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from robotstack.core.errors import RobotstackError
from robotstack.core.files import atomic_path
from robotstack.core.progress import notify, progress, warn
from robotstack.data.array_episode import described, spec_of
from robotstack.data.dataset import Dataset, chosen_numbers, episode_path, open_episode
from robotstack.data.episode import Episode
from robotstack.data.formats.mapped_episode import MappedEpisode
from robotstack.data.hdf5 import write_hdf5
from robotstack.data.native import NativeEpisode
from robotstack.data.source import Source, open_source
from robotstack.data.staging import write_dataset
from robotstack.data.writer import EpisodeWriter, encode_info
from robotstack.datatools.audit import motion_digest


@dataclass(frozen=True)
class NativeWriter:
    """Writes a folder in our own format."""

    folder: Path
    lossless: bool = False

    def write(self, number: int, episode: Episode) -> None:
        if (path := episode_path(self.folder, number)).exists():
            return
        if isinstance(episode, NativeEpisode):
            copy_file(episode, path)
            return
        with EpisodeWriter(path, spec_of(episode), lossless=self.lossless) as writer:
            writer.add_episode(episode)
            writer.save(described(episode))

    def losses(self, episode: Episode) -> Iterator[str]:
        if isinstance(episode, NativeEpisode):
            yield "robotstack's own episodes are copied, with their frames as they are."
        elif episode.cameras and not self.lossless:
            yield "Frames become JPEG. `data convert --lossless` keeps them exactly."

    def finish(self) -> None:
        """Our folders have no index."""


def select_episodes(
    folder: str | Path,
    out: str | Path,
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    drop_failed: bool = False,
) -> int:
    """Returns how many were copied. A file that is dropped by its number may be unreadable."""
    source = open_source(folder)
    entries = source.numbered()
    numbers = set(chosen_numbers(keep, entries) if keep else entries) - set(chosen_numbers(drop, entries))
    episodes = [entries[number].open() for number in sorted(numbers)]
    if drop_failed and all(episode.info.success is None for episode in episodes):
        warn("No episode says whether it succeeded, so --drop-failed drops none.")
    return _copy([e for e in episodes if not (drop_failed and e.info.success is False)], [source], out)


def merge_datasets(folders: Sequence[str | Path], out: str | Path) -> int:
    """Returns how many episodes were copied, in the folders' order."""
    sources = [open_source(folder) for folder in folders]
    if len({source.path.resolve() for source in sources}) < len(sources):
        raise RobotstackError("A folder is named twice. Give each once.")
    episodes = [entry.open() for source in sources for entry in source.entries]
    if repeats := len(episodes) - len(set(map(motion_digest, episodes))):
        warn(f"{repeats} episodes repeat another's joints and actions. They are copied too.")
    return _copy(episodes, sources, out)


def copy_file(episode: Episode, path: Path) -> None:
    """One of ours keeps the `info` that it has been given since it was opened."""
    with atomic_path(path) as partial:
        shutil.copyfile(episode.path, partial)
        if isinstance(episode, NativeEpisode) and episode.info != open_episode(partial).info:
            with write_hdf5(partial, "r+") as file:
                file.attrs["info"] = encode_info(episode.info)


def _copy(episodes: Sequence[Episode], sources: Sequence[Source], out: str | Path) -> int:
    if not episodes:
        raise RobotstackError("That leaves no episode. Keep at least one.")
    for source in sources:
        source.require_settled("colours", "units", "rate")
    dataset, losses = Dataset(sources[0].path, episodes), {}

    def fill(stage: Path) -> None:
        writer = NativeWriter(stage)
        with progress("Copying", len(dataset)) as advance:
            for number, episode in enumerate(dataset):
                if isinstance(episode, MappedEpisode) and not episode.self_contained:
                    writer.write(number, episode)
                    losses.update(dict.fromkeys(writer.losses(episode)))
                elif not (path := episode_path(stage, number)).exists():
                    copy_file(episode, path)
                advance()

    names = [f"{episode.path.resolve().parent.name}/{episode.name}" for episode in dataset]
    write_dataset(Path(out).expanduser(), [source.path for source in sources], {"episodes": names}, fill)
    for remark in dict.fromkeys([*(remark for source in sources for remark in source.remarks()), *losses]):
        notify(remark)
    return len(dataset)
