"""This module opens the demonstrations from which `harden` and `improve` derive a run from another."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robotstack.core.messages import RobotstackError
from robotstack.policies import runs
from robotstack.training.config import EpisodeChoice
from robotstack.training.demonstrations import Demonstrations, open_demonstrations


def open_source_data(
    source: runs.Checkpoint,
    given: Sequence[str | Path],
    count: int | None,
    choice: EpisodeChoice,
    out: Path,
    began_with: object,
) -> tuple[Demonstrations, int | None]:
    """Open the folders that are given, or else the run's own, and choose episodes as the run did.

    Also return the `demos` that chose them. `out` is the new run's folder, and `began_with` the identity of
    the data with which it was begun, if it was.
    """
    trained = runs.training_record(source).get("config", {})
    folders = [Path(folder).expanduser().resolve() for folder in given] or runs.data_folders(source)
    if not folders:
        raise RobotstackError(
            f"{source.run} does not say which data it learned from. Give its demonstrations with --data."
        )
    if not given and (gone := [folder for folder in folders if not folder.exists()]):
        raise RobotstackError(
            f"{source.run} was trained on {gone[0]}, which is not there. Give its demonstrations with --data."
        )
    for read in source.run, *folders:
        if out.resolve().is_relative_to(read.resolve()):
            raise RobotstackError(
                f"{out} is, or lies in, {read}, which is never changed. Choose another --out."
            )
    choice = choice.or_those_of(trained)
    choice = choice.accepted() if began_with or not given else choice
    count = count or (None if given else trained.get("demos"))
    return open_demonstrations(folders, count, choice, tuple(source.info.cameras), began_with), count


def sampling_settings(trained: Mapping[str, Any], dataset: Demonstrations) -> dict[str, Any]:
    """Return those settings of a run's sampling that fit this data. `--init-from` alone takes none."""
    settings = {}
    if len(trained.get("data_weights") or ()) == len(set(dataset.folders)):
        settings["data_weights"] = trained["data_weights"]
    if any(episode.intervention is not None for episode in dataset):
        settings |= {
            name: trained[name] for name in ("operator_share", "lead_in") if trained.get(name) is not None
        }
    return settings
