"""This module opens the episodes that a training learns from, and describes the policy that fits them."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from robotstack.core.files import versions
from robotstack.core.messages import RobotstackError, unknown_name, warn
from robotstack.data.dataset import Dataset, open_dataset
from robotstack.data.episode import FIRST_ROW_NOTE, UNKNOWN_ROBOT, Episode, seen_rows
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import STATE, RunConfig


class Demonstrations(Dataset):
    """These are the episodes of one or more folders."""

    def __init__(self, episodes: Sequence[Episode], folders: Sequence[Path]) -> None:
        super().__init__(folders[0], episodes)
        self.folders = tuple(folders)
        """The one that each episode came from, as the user gave it."""


def open_demonstrations(folders: Sequence[Path], count: int | None) -> Demonstrations:
    """Open the first `count` episodes of the folders, in order, or else all of them."""
    if not folders:
        raise RobotstackError("This training needs demonstrations. Give their folder with --data.")
    opened = {folder: _whole_episodes(folder) for folder in dict.fromkeys(folders)}
    episodes = [episode for own in opened.values() for episode in own]
    if count and count > len(episodes):
        raise RobotstackError(
            f"--demos asks for {count} episodes, and {', '.join(map(str, folders))} holds {len(episodes)}. "
            f"Give 1 to {len(episodes)}, or record more."
        )
    dataset = Demonstrations(episodes[:count], [folder for folder in opened for _ in opened[folder]][:count])
    if failed := len([each for each in dataset if each.info.success is False and each.intervention is None]):
        warn(f"{failed} of the {len(dataset)} episodes are marked as failures, and are learned from too.")
    return dataset


def _whole_episodes(folder: Path) -> list[Episode]:
    dataset = open_dataset(folder)
    whole = [episode for episode in dataset if not episode.info.incomplete]
    if not whole:
        raise RobotstackError(
            f"Every episode in {folder} was cut short, so none is a demonstration. Leave that folder out."
        )
    if len(whole) < len(dataset):
        warn(f"{len(dataset) - len(whole)} of the episodes in {folder} were cut short, and are left out.")
    return whole


def describe_policy(dataset: Dataset, config: RunConfig, proprioception: bool) -> PolicyInfo:
    """Say what a policy on this data sees and does. Refuse data that lacks any of it."""
    dataset.require_units()
    spec, first = dataset.spec, dataset[0]
    for name, given, found in (
        ("task", config.robot, spec and spec.name),
        ("protocol", config.protocol, spec and spec.protocol),
    ):
        if given and found not in (None, given, UNKNOWN_ROBOT):
            raise RobotstackError(
                f"{dataset.path} was recorded with the {name} {found}, not {given}. "
                "Leave that setting out, or record data with it."
            )
    cameras = () if config.encoder == STATE else tuple(dict.fromkeys(config.cameras or dataset.cameras))
    for camera in cameras:
        if camera not in dataset.cameras:
            raise RobotstackError(f"{dataset.path}: {unknown_name('camera', camera, dataset.cameras)}")
    if config.encoder != STATE and not cameras:
        raise RobotstackError(f"{dataset.path} has no frames. Record with cameras, or use --encoder state.")
    for episode in dataset:
        if not len(seen_rows(episode, cameras)):
            raise RobotstackError(f"{episode.path} has no row with a frame from every camera. Move it away.")
    qualities = {episode.info.spec.quality for episode in dataset if episode.info.spec}
    if len(qualities) > 1:
        warn(f"The episodes differ in render quality. Evaluation follows the first: {spec and spec.quality}.")
    row = int(seen_rows(first, cameras)[0])
    return PolicyInfo(
        cameras={camera: dataset.cameras[camera] for camera in cameras},
        joint_names=dataset.joint_names if proprioception else (),
        action_names=dataset.action_names,
        rate_hz=dataset.rate_hz,
        state_size=_state_size(dataset) if config.encoder == STATE else 0,
        spec=spec,
        scene=dataset.scene,
        reference_seed=first.info.seed if row == 0 and FIRST_ROW_NOTE not in first.info.notes else None,
        training_seeds=tuple(sorted({e.info.seed for e in dataset if e.info.seed is not None})),
        versions=first.info.versions | versions("torch", "timm"),
        gripper_action=None if spec and spec.gripper_action else dataset.gripper_action,
    )


def data_identity(dataset: Sequence[Episode]) -> dict[str, object]:
    """Return what tells datasets apart wherever they lie, without reading every frame."""
    digest = hashlib.sha256()
    for episode in dataset:
        digest.update(episode.applied_action.tobytes() + episode.qpos.tobytes())
        if (operator := episode.intervention) is not None:
            digest.update(operator.tobytes())
        for camera in episode.cameras:
            index = episode.frame_index(camera)
            digest.update(index.tobytes() + episode.stored_frame(camera, int(max(index.max(), 0))))
    return {"episodes": len(dataset), "content": digest.hexdigest()[:16]}


def _state_size(dataset: Dataset) -> int:
    sizes = {None if (state := episode.state) is None else state.shape[1] for episode in dataset}
    if len(sizes) > 1 or not (size := sizes.pop()):
        raise RobotstackError(
            f"{dataset.path} lacks the privileged state of a simulated recording. Choose a vision encoder."
        )
    return size
