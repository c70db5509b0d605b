"""What `improve` checks first, so that no operator corrects a policy in vain."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.core.features import mismatches
from robotstack.core.robot import RobotSpec
from robotstack.data.dataset import Dataset
from robotstack.policies import runs
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.training.config import ImitationConfig
from robotstack.training.demonstrations import Demonstrations, data_identity, open_demonstrations
from robotstack.training.pretrained import trained_run
from robotstack.training.recipes import find_method


def require_imitation(checkpoint: runs.Checkpoint) -> None:
    method = find_method(checkpoint.description.method)
    if not all(isinstance(preset, ImitationConfig) for preset in method.presets.values()):
        raise RobotstackError(
            f"{checkpoint.run} is a run of {method.title}, which learns from rewards, not corrections. "
            "Give a run that learned by imitation."
        )


def find_demonstrations(checkpoint: runs.Checkpoint, given: Sequence[str | Path]) -> Demonstrations:
    """Those that are given, or else the very ones that the run learned from."""
    if given:
        return open_demonstrations([Path(folder).expanduser().resolve() for folder in given], None)
    stored = runs.read_run(trained_run(checkpoint))
    folders = [Path(folder).expanduser().resolve() for folder in stored.get("config", {}).get("data", ())]
    if not folders or not all(folder.exists() for folder in folders):
        where = f"are no longer in {shlex.join(map(str, folders))}" if folders else "are not on record"
        raise RobotstackError(
            f"The episodes that {checkpoint.run} learned from {where}. Name them with --data."
        )
    dataset = open_demonstrations(folders, None)
    if data_identity(dataset) != stored["data"]:
        raise RobotstackError(
            f"{checkpoint.run} learned from {stored['data']['episodes']} episodes, and "
            f"{shlex.join(map(str, folders))} holds {len(dataset)} that are not just those. A gain could "
            "come from the difference. To learn from them all the same, name them with --data."
        )
    return dataset


def frames_like(dataset: Dataset) -> FrameOptions:
    """The demonstrations' cameras, with a frame as often as they have one."""
    gaps = np.diff(dataset[0].frame_rows)
    return FrameOptions(tuple(dataset.cameras), int(np.median(gaps)) if len(gaps) else 1)


def require_same_kind(dataset: Dataset, spec: RobotSpec) -> None:
    """Corrections that are recorded on this robot must make one dataset with the demonstrations."""
    if found := mismatches(dataset.signature, spec.signature):
        raise RobotstackError(
            f"Corrections from this robot could not be learned together with {dataset.path}: "
            f"{found[0].reason}. Use the robot that recorded it, or give --data a copy that "
            "`robotstack data convert` has made to match."
        )
