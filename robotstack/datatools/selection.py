"""Copies chosen episodes, from one folder or several, into a new one. Their files stay as they are."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from robotstack.core.errors import RobotstackError
from robotstack.core.files import atomic_path
from robotstack.core.progress import progress, warn
from robotstack.data.dataset import Dataset, chosen_numbers, episode_path, open_episode, require_episode_files
from robotstack.data.episode import Episode
from robotstack.data.staging import write_dataset
from robotstack.datatools.audit import motion_digest


def select_episodes(
    folder: str | Path,
    out: str | Path,
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    drop_failed: bool = False,
) -> int:
    """Returns how many were copied. A file that is dropped by its number may be unreadable."""
    source = Path(folder).expanduser()
    files = require_episode_files(source)
    numbers = set(chosen_numbers(keep, files) if keep else files) - set(chosen_numbers(drop, files))
    episodes = [open_episode(files[number]) for number in sorted(numbers)]
    return _copy([e for e in episodes if not (drop_failed and e.info.success is False)], [source], out)


def merge_datasets(folders: Sequence[str | Path], out: str | Path) -> int:
    """Returns how many episodes were copied, in the folders' order."""
    sources = [Path(folder).expanduser() for folder in folders]
    if len({source.resolve() for source in sources}) < len(sources):
        raise RobotstackError("A folder is named twice. Give each once.")
    episodes = [open_episode(path) for source in sources for path in require_episode_files(source).values()]
    if repeats := len(episodes) - len(set(map(motion_digest, episodes))):
        warn(f"{repeats} episodes repeat another's joints and actions. They are copied too.")
    return _copy(episodes, sources, out)


def copy_file(episode: Episode, path: Path) -> None:
    with atomic_path(path) as partial:
        shutil.copyfile(episode.path, partial)


def _copy(episodes: Sequence[Episode], sources: Sequence[Path], out: str | Path) -> int:
    if not episodes:
        raise RobotstackError("That leaves no episode. Keep at least one.")
    dataset = Dataset(sources[0], episodes)

    def fill(stage: Path) -> None:
        with progress("Copying", len(dataset)) as advance:
            for number, episode in enumerate(dataset):
                if not (path := episode_path(stage, number)).exists():
                    copy_file(episode, path)
                advance()

    names = [f"{episode.path.resolve().parent.name}/{episode.path.name}" for episode in dataset]
    write_dataset(Path(out).expanduser(), sources, {"episodes": names}, fill)
    return len(dataset)
