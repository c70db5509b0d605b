"""This module chooses the episodes that a training learns from, and describes the policy that fits them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.features import IMAGES, Signature
from robotstack.core.files import versions
from robotstack.core.messages import RobotstackError, notify, unknown_name, warn
from robotstack.core.sentences import bare
from robotstack.core.stamps import Stamps, digest
from robotstack.data.consistency import require_consistent
from robotstack.data.dataset import Dataset, episode_files, open_dataset, require_base_unused
from robotstack.data.episode import FIRST_ROW_NOTE, UNKNOWN_ROBOT, Episode, Flaw, seen_rows
from robotstack.data.images import Jpeg
from robotstack.data.labels import sentence_of, tasks_of
from robotstack.data.native import NativeEpisode
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.demonstrations import INCOMPLETE_FOLDER, REQUESTS_FILE
from robotstack.training.config import STATE, DemonstrationsConfig, EpisodeChoice, RunConfig

ByFolder = Mapping[Path, Sequence[Episode]]
_FLAWS: dict[Flaw, str] = {
    "failed": "failed",
    "incomplete": "cut short",
    "unjudged": "played by a policy and not marked as a success",
}
_SPARE_TIME = 1.25  # times the length of the slow demonstrations


class Demonstrations(Dataset):
    """These are some folders' episodes, which may be of a rig and its twin, or of tasks with sentences."""

    def __init__(
        self,
        episodes: ByFolder,
        choice: EpisodeChoice = EpisodeChoice(),  # noqa: B008 (it is frozen)
        cameras: Collection[str] | None = None,
    ) -> None:
        """The episodes may differ in cameras that are not among `cameras`, if those are given."""
        joined = [episode for own in episodes.values() for episode in own]
        self.folders = tuple(folder for folder, own in episodes.items() for _ in own)
        """The one that each episode came from, as the user gave it."""
        self.choice = choice
        """With this, another training on these folders takes the same kinds of episode."""
        shared = {name for name, size in joined[0].image_sizes.items() if _all_have(joined, name, size)}
        spare = set[str]()
        if cameras is not None and all(set(cameras) <= set(episode.cameras) for episode in joined):
            spare = {name for episode in joined for name in episode.cameras} - shared - set(cameras)
        simulated = next(filter(is_simulated, joined), None)
        rigs = list(filter(is_from_rig, joined)) if simulated else []
        signatures = [_without(each.signature, spare, bool(rigs) and is_from_rig(each)) for each in joined]
        if _told_apart(joined):
            signatures = [replace(each, task=None) for each in signatures]
        super().__init__(self.folders[0], joined, signatures)
        self.cameras = {name: size for name, size in self.cameras.items() if name not in spare}
        self.signature = _without(self.signature, spare, False)
        self.reference = (rigs or joined)[0]
        """The episode whose frames a policy keeps, to compare a robot's cameras with."""
        if simulated and rigs:  # `eval` needs the task and its scene, and `deploy` the rig's calibration
            task, rig = simulated.info.spec, self.reference.info.spec
            assert task and rig and self.spec
            meanings = {name: getattr(self.spec, name) for name in ("gripper_action", "device_units")}
            self.spec = replace(task, calibration=rig.calibration, **meanings)
            self.scene = simulated.info.scene
            self.signature = replace(self.signature, task=task.name, protocol=task.protocol or "none")


def is_simulated(episode: Episode) -> bool:
    return bool(episode.info.spec and episode.info.spec.simulated)


def is_from_rig(episode: Episode) -> bool:
    """Tell whether its spec names a real robot, and no task. Other tools' simulators pass for real too."""
    spec = episode.info.spec
    return bool(spec and spec.real_time and (episode.info.operator or spec.calibration))


def _all_have(episodes: Sequence[Episode], camera: str, size: tuple[int, int]) -> bool:
    return all(episode.image_sizes.get(camera) == size for episode in episodes)


def _without(signature: Signature, cameras: Collection[str], task: bool) -> Signature:
    dropped = {IMAGES + camera for camera in cameras}
    features = {name: feature for name, feature in signature.features.items() if name not in dropped}
    narrowed = replace(signature, features=features)
    return replace(narrowed, task=None, protocol=None) if task else narrowed


def open_for_training(config: DemonstrationsConfig, stored: Mapping[str, Any]) -> Demonstrations:
    """`stored` is the run.json of the run that is continued, or empty."""
    began_with = None if stored.get("config", {}).get("include") else stored.get("data")
    cameras = () if config.encoder == STATE else config.cameras
    choice = config.choice.accepted() if stored else config.choice
    dataset = open_demonstrations(config.data, config.demos, choice, cameras, began_with)
    require_learnable(dataset)
    return dataset


def require_learnable(dataset: Demonstrations) -> None:
    """Make the checks that read no frame, less those that the dataset's choice waives."""
    dataset.require_settled()
    if not dataset.choice.drop_base:
        require_base_unused(dataset)
    require_consistent(dataset, trusted=dataset.choice.trust_data)


def open_demonstrations(
    folders: Sequence[Path],
    count: int | None,
    choice: EpisodeChoice = EpisodeChoice(),  # noqa: B008 (it is frozen)
    cameras: Collection[str] | None = None,
    began_with: object = None,
) -> Demonstrations:
    """Open `count` demonstrations of the folders, or all, with every correction, and say what is left out.

    `began_with` is the `data_identity` of work that is continued. If an earlier release began it, it keeps
    the episodes that were taken then.
    """
    if not folders:
        raise RobotstackError("This training needs demonstrations. Give their folder with --data.")
    opened = {folder: open_dataset(folder) for folder in dict.fromkeys(folders)}
    if began_with and (earlier := as_released(opened, count, began_with)):
        flaws = Counter(episode.flaw for own in earlier.values() for episode in own if episode.flaw)
        reasons = [f"{_in_words(flaws)}"] if flaws else []
        reasons += [f"none of {folder}" for folder in opened if folder not in earlier]
        if reasons:
            warn(f"This goes on with the episodes that it began with: {'; '.join(reasons)}.")
        return Demonstrations(earlier, replace(choice, include=(*choice.include, *flaws)), cameras)
    usable = {folder: without_flaws(folder, own, choice.include) for folder, own in opened.items()}
    chosen = first_demonstrations(usable, count)
    for folder, own in chosen.items():
        if len(own) < len(usable[folder]) and len(chosen) > 1:
            notify(f"{folder} gives {len(own)} of its {len(usable[folder])} episodes to --demos {count}.")
    return Demonstrations(chosen, choice, cameras)


def as_released(opened: ByFolder, count: int | None, identity: object) -> ByFolder | None:
    """Return the first episodes, good or bad, which earlier releases took, if they have this identity."""
    first = [(folder, episode) for folder, own in opened.items() for episode in own][:count]
    if data_identity([episode for _, episode in first]) != identity:
        return None
    episodes: dict[Path, list[Episode]] = {}
    for folder, episode in first:
        episodes.setdefault(folder, []).append(episode)
    return episodes


def without_flaws(
    folder: Path,
    episodes: Sequence[Episode],
    include: Collection[Flaw],
    asking: Callable[[list[Flaw]], str] = lambda flaws: f"give --include {' '.join(flaws)}",
) -> list[Episode]:
    """Return the episodes to learn from, and count the others. `asking` says how to include those."""
    flaws = [episode.flaw for episode in episodes]
    kept = [episode for episode, flaw in zip(episodes, flaws, strict=True) if not flaw or flaw in include]
    left_out = Counter(flaw for flaw in flaws if flaw and flaw not in include)
    advice = asking([*include, *left_out])
    if not kept:
        raise RobotstackError(
            f"{folder} holds no demonstration: {_in_words(left_out)}. "
            f"Leave that folder out or, to use them all the same, {advice}."
        )
    if left_out:
        warn(
            f"{left_out.total()} of the {len(episodes)} episodes in {folder} are left out: "
            f"{_in_words(left_out)}. To use them all the same, {advice}."
        )
    if included := Counter(flaw for flaw in flaws if flaw and flaw in include):
        notify(f"{included.total()} episodes in {folder} are used, as was asked: {_in_words(included)}.")
    aside = folder.expanduser() / INCOMPLETE_FOLDER
    if aside.is_dir() and (count := len(episode_files(aside))):
        notify(f"{count} more episodes were cut short. They lie in {aside}, and are no part of {folder}.")
    return kept


def _in_words(flaws: Mapping[Flaw, int]) -> str:
    return ", ".join(f"{count} {_FLAWS[flaw]}" for flaw, count in flaws.items())


def first_demonstrations(episodes: ByFolder, count: int | None) -> ByFolder:
    """Take `count` from the folders in turn. Corrected rollouts are not counted, unless there is no other."""
    if count is None:
        return episodes
    plain = {
        folder: [e for e in own if e.intervention is None]
        for folder, own in episodes.items()
        if not (folder / REQUESTS_FILE).exists()
    }
    counted: ByFolder = {folder: own for folder, own in plain.items() if own} or episodes
    in_turn = [each for turn in zip_longest(*counted.values()) for each in turn if each is not None]
    names = ", ".join(map(str, counted))
    if count > len(in_turn):
        raise RobotstackError(
            f"--demos asks for {count} episodes, and {names} holds {len(in_turn)} demonstrations. "
            f"Give {len(counted)} to {len(in_turn)}, or record more."
        )
    if count < len(counted):
        raise RobotstackError(
            f"--demos {count} is too few to take an episode from each of {names}. "
            f"Give --demos {len(counted)} or more, or fewer folders."
        )
    dropped = set(in_turn[count:])
    return {folder: [each for each in own if each not in dropped] for folder, own in episodes.items()}


def _told_apart(episodes: Sequence[Episode]) -> bool:
    """Tell whether every episode has a sentence, and no two robots share one."""
    pairs = {(bare(sentence_of(each) or ""), each.signature.task) for each in episodes}
    return all(sentence for sentence, _ in pairs) and len(dict(pairs)) == len(pairs)


def describe_policy(dataset: Demonstrations, config: RunConfig, proprioception: bool) -> PolicyInfo:
    """Say what a policy on this data sees and does. Refuse data that lacks any of it."""
    spec, first = dataset.spec, dataset.reference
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
    qualities = {episode.info.spec.quality for episode in dataset if episode.info.spec} - {None}
    if len(qualities) > 1:
        warn(f"The episodes differ in render quality. Evaluation follows the first: {spec and spec.quality}.")
    row = int(seen_rows(first, cameras)[0])
    shows_scene = row == 0 and FIRST_ROW_NOTE not in first.info.notes and not is_from_rig(first)
    return PolicyInfo(
        cameras={camera: dataset.cameras[camera] for camera in cameras},
        joint_names=dataset.joint_names if proprioception else (),
        action_names=dataset.action_names,
        rate_hz=dataset.rate_hz,
        state_size=_state_size(dataset) if config.encoder == STATE else 0,
        spec=spec,
        scene=dataset.scene,
        reference_seed=first.info.seed if shows_scene else None,
        training_seeds=tuple(sorted({e.info.seed for e in dataset if e.info.seed is not None})),
        versions=first.info.versions | versions("torch", "timm"),
        gripper_action=None if spec and spec.gripper_action else dataset.gripper_action,
        episode_steps=_steps_needed(dataset),
    )


def _steps_needed(episodes: Sequence[Episode]) -> int | None:
    """A person may demonstrate a simulated task slowly, and the policy is then as slow."""
    lengths = [
        (len(episode), spec.episode_steps)
        for episode in episodes
        if (spec := episode.info.spec) and spec.simulated and episode.intervention is None
    ]
    late = [length for length, allowed in lengths if length > allowed]
    return round(_SPARE_TIME * float(np.percentile(late, 90))) if 4 * len(late) > len(lengths) else None


def usual_compression(episodes: Sequence[Episode], cameras: Collection[str]) -> Jpeg | None:
    """Return how most frames were compressed, if at all. Beside a simulator's, a real robot's decide."""
    real = [episode for episode in episodes if not is_simulated(episode)]
    found = Counter(episode.compression(camera) for episode in real or episodes for camera in cameras)
    return max(found, key=lambda jpeg: (found[jpeg], jpeg is not None), default=None)


def data_identity(dataset: Sequence[Episode]) -> dict[str, object]:
    """Return what tells datasets apart wherever they lie, without reading every frame."""
    content = hashlib.sha256()
    for episode in dataset:
        content.update(episode.applied_action.tobytes() + episode.qpos.tobytes())
        if (operator := episode.intervention) is not None:
            content.update(operator.tobytes())
        for camera in episode.cameras:
            index = episode.frame_index(camera)
            content.update(index.tobytes() + episode.stored_frame(camera, int(max(index.max(), 0))))
    return {"episodes": len(dataset), "content": content.hexdigest()[:16]}


def data_stamps(dataset: Sequence[Episode]) -> Stamps:
    """Return how the episodes are read, which a mapping or a mark changes and `data_identity` leaves out."""
    meanings, frames = [], hashlib.sha256()
    for episode in dataset:
        actions = episode.signature.actions
        names = episode.joint_names, actions.names
        meanings.append((names, actions.kind, episode.gripper_action, actions.device_units))
        if isinstance(episode, NativeEpisode):  # which stores a hash of all that it holds
            frames.update(episode.fingerprint().encode())
            continue
        for camera in episode.cameras:
            frames.update(camera.encode() + episode.image(camera, len(episode) // 2).tobytes())
    tasks = tasks_of(dataset)
    sentences = {"the episodes' sentences": digest([*tasks, *map(sentence_of, dataset)])} if tasks[1:] else {}
    return sentences | {
        "the data's rate": ", ".join(sorted({f"{episode.rate_hz:.6g} Hz" for episode in dataset})),
        "the meaning of the data's joints and actions": digest(meanings),
        "the data's frames": frames.hexdigest()[:16],
        "the episodes' outcomes": digest([(each.flaw, each.info.success is False) for each in dataset]),
    }


def _state_size(dataset: Dataset) -> int:
    sizes = {None if (state := episode.state) is None else state.shape[1] for episode in dataset}
    if len(sizes) > 1 or not (size := sizes.pop()):
        raise RobotstackError(
            f"{dataset.path} lacks the privileged state of a simulated recording. Choose a vision encoder."
        )
    return size
