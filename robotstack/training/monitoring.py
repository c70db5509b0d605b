"""This module chooses the episodes from which a run's monitor is made, and gives an existing run one."""

from collections.abc import Sequence
from pathlib import Path

from robotstack.core import files
from robotstack.core.messages import RobotstackError
from robotstack.data.agreement import require_data_fits
from robotstack.data.episode import Episode
from robotstack.monitor.calibration import calibrate
from robotstack.monitor.model import Monitor
from robotstack.policies import runs
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import EpisodeChoice
from robotstack.training.demonstrations import open_demonstrations


def monitor_of(episodes: Sequence[Episode], info: PolicyInfo) -> Monitor | None:
    """Return None if no episode went well from start to end. One that was corrected did not."""
    smooth = [
        episode
        for episode in episodes
        if not episode.flaw and ((taken := episode.intervention) is None or not taken.any())
    ]
    # A published test of success may pass an episode in which the object was dropped afterwards.
    strict = [episode for episode in smooth if episode.info.strict_success is not False]
    return (
        calibrate(strict if 2 * len(strict) > len(smooth) else smooth, tuple(info.cameras))
        if smooth
        else None
    )


def add_monitor(run: Path, data: tuple[Path, ...] = ()) -> Monitor:
    """Give a run a monitor, or calibrate its own again. Its weights and its predictions stay as they are.

    Args:
        run: A run's folder. Every checkpoint in it gets the monitor.
        data: Folders of demonstrations or successful rollouts. By default, those that it was trained on.
    """
    found = runs.find_checkpoint(run)
    folders = list(data) or runs.data_folders(found)
    if not data and not (folders and all(map(Path.exists, folders))):
        raise RobotstackError(
            f"The demonstrations of {found.run} are unknown or gone. Give their folder with --data."
        )
    dataset = open_demonstrations(folders, None, EpisodeChoice(mix_tasks=True), tuple(found.info.cameras))
    dataset.require_settled()
    require_data_fits(
        found.info.signature,
        dataset.signature,
        f"{dataset.path} does not fit {found.run}",
        "Give episodes with the robot, task, cameras and rate that it was trained on.",
        ignoring=("protocol", "state"),
    )
    with files.exclusive_folder(found.run):
        if (monitor := monitor_of(dataset, found.info)) is None:
            raise RobotstackError(
                f"An operator took over in every episode of {dataset.path}. Give demonstrations with --data."
            )
        steps = runs.checkpoint_steps(found.run)
        for folder in [runs.checkpoint_folder(found.run, step) for step in steps] or [found.folder]:
            files.write_bytes(folder / runs.MONITOR_FILE, monitor.to_bytes())
    return monitor
