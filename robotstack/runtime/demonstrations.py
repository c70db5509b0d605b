"""This module fills a folder with demonstrations, by any operator on any robot."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from robotstack.core.config import Between, Bounded, Count, differences
from robotstack.core.features import mismatches, observed_features
from robotstack.core.files import exclusive_folder, publish, versions
from robotstack.core.loop import Outcome, Transition
from robotstack.core.messages import RobotstackError, notify, progress
from robotstack.core.paths import file_names
from robotstack.core.robot import Observation, RobotSpec
from robotstack.core.sentences import checked_sentence
from robotstack.core.stamps import Stamps, require_unchanged, scene_stamps
from robotstack.data.dataset import episode_files, episode_path, open_episode
from robotstack.data.episode import Episode, EpisodeInfo
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.supervisor import Quit, Verdict

MAX_FAILURES = 100
INCOMPLETE_FOLDER = "incomplete"
REQUESTS_FILE = "requests.json"
"""It marks a folder of demonstrations that `improve` asked for, and lists their starts."""
_STAMPS_NOTE = "stamps"
_OTHER_OUTPUTS = ("run.json", "evaluation.json", "trial.json", "study.json")

EpisodeCount = Annotated[int, Between(1, 100_000)]


@dataclass
class Recording:
    """This counts what one call of `record` or `deploy` has added to a folder, and what it has left out."""

    folder: Path
    episodes: int
    """The episodes in the folder, old and new."""
    new_episodes: int = 0
    failed_attempts: int = 0
    discarded: int = 0
    """How many of the failed attempts the operator discarded."""
    redone: int = 0
    """Attempts that the operator dropped, to play the same start again."""
    incomplete: tuple[Path, ...] = ()
    """The files of the attempts that were cut short."""

    def __str__(self) -> str:
        left_out = {
            "failed": self.failed_attempts - self.discarded,
            "discarded": self.discarded,
            "redone": self.redone,
            f"cut short (kept as {', '.join(map(str, self.incomplete))})": len(self.incomplete),
        }
        counts = ", ".join(f"{count} {reason}" for reason, count in left_out.items() if count)
        return (
            f"{self.folder} holds {self.episodes} episodes, {self.new_episodes} of them new. "
            f"Attempts left out this time: {counts or 'none'}."
        )


@dataclass(frozen=True)
class FrameOptions(Bounded):
    """These options say which frames are stored, and how."""

    cameras: Sequence[str] | None = None
    """The cameras to store. By default, the robot's own."""
    frame_every: Count = 1
    lossless: bool = False

    def on(self, spec: RobotSpec) -> "FrameOptions":
        """Return these options with the cameras filled in, and checked against the robot."""
        cameras = spec.default_cameras if self.cameras is None else tuple(dict.fromkeys(self.cameras))
        spec.check_cameras(cameras)
        return dataclasses.replace(self, cameras=cameras)

    def cameras_at(self, step: int) -> Sequence[str]:
        """Return the cameras whose frames are stored at this step."""
        return () if step % self.frame_every else self.cameras or ()

    def stored(self, transition: Transition) -> Transition:
        """Return the transition without the frames that only a policy or the live view asked for."""
        return dataclasses.replace(
            transition,
            observation=_with_only(transition.observation, self.cameras_at(transition.index)),
            next_observation=_with_only(transition.next_observation, self.cameras_at(transition.index + 1)),
        )


def _with_only(observation: Observation, cameras: Sequence[str]) -> Observation:
    return dataclasses.replace(
        observation,
        images={name: image for name, image in observation.images.items() if name in cameras},
        image_times={name: time for name, time in observation.image_times.items() if name in cameras},
    )


def describe_episode(
    env_config: EnvConfig | None, operator: str, seed: int, outcome: Outcome, task: str | None = None
) -> EpisodeInfo:
    """Return what is stored about an episode. One that was no fair test is neither success nor failure."""
    notes: dict[str, Any] = {"unstable": True} if outcome.unstable else {}
    if stamps := _stamps(env_config):
        notes[_STAMPS_NOTE] = stamps
    return EpisodeInfo(
        seed=seed,
        scene=env_config.stored_options() if env_config else None,
        operator=file_names(operator),  # episodes are shared, and a run may be given by its absolute path
        success=outcome.success if outcome.fair else None,
        strict_success=outcome.strict_success if outcome.fair else None,
        versions=versions(*env_config.packages) if env_config else versions(),
        notes=notes,
        task=None if task is None else checked_sentence(task, "The robot's sentence"),
    )


def _stamps(env_config: EnvConfig | None) -> Stamps:
    """A real robot has none, since its driver may be mended between two episodes."""
    return scene_stamps(env_config.task, env_config.options.shifts) if env_config else {}


class EpisodeFolder(AbstractContextManager["EpisodeFolder"]):
    """This is a folder's only writer until it is closed. It adds only episodes like those that are there."""

    def __init__(
        self, path: Path, spec: RobotSpec, frames: FrameOptions, env_config: EnvConfig | None
    ) -> None:
        self.path = path
        _saved_episodes(path, spec, frames, env_config)  # so that a stranger's folder gets no lock file
        with ExitStack() as stack:
            stack.enter_context(exclusive_folder(path))
            self._saved = saved = _saved_episodes(path, spec, frames, env_config)
            self._stack = stack.pop_all()
        self._frames, self._stamps = frames, _stamps(env_config)
        self.summary = Recording(path, sum(not episode.info.incomplete for episode in saved))
        self._unused_seed = max((e.info.seed + 1 for e in saved if e.info.seed is not None), default=0)
        self._number = _next_number(path)

    def count_like(self, tasks: Sequence[str], keep_failed: bool, script: str | None = None) -> None:
        """Count the saved episodes that this recording could have made, and refuse those of another.

        `script` is the operator, if that is one of the task's scripted experts.
        """
        wanted: dict[str, Any] = {"the operator": script, "--frame-every": self._frames.frame_every}
        wanted["--lossless"] = self._frames.lossless
        for episode in self._saved:
            require_unchanged(self.path, episode.info.notes.get(_STAMPS_NOTE, {}), self._stamps)
            wanted["the task"] = None if episode.info.task in tasks else " or ".join(tasks) or None
            found: dict[str, Any] = {"the task": episode.info.task, "the operator": episode.info.operator}
            if episode.cameras and len(rows := episode.frame_rows) > 1:
                found["--frame-every"] = int(rows[1] - rows[0])
                found["--lossless"] = episode.compression(episode.cameras[0]) is None
            known = [name for name in found if None not in (found[name], wanted[name])]
            then, now = ({name: each[name] for name in known} for each in (found, wanted))
            for reason in differences(then, now):
                raise _other_recording(self.path, episode, reason)
        counted = (None, "failed") if keep_failed else (None,)
        self.summary.episodes = sum(episode.flaw in counted for episode in self._saved)

    @property
    def next_path(self) -> Path:
        return episode_path(self.path, self._number)

    def add(self, partial: Path) -> Path:
        """Give a finished file the next number."""
        publish(partial, path := self.next_path)
        self._number += 1
        self.summary.episodes += 1
        self.summary.new_episodes += 1
        return path

    def set_aside(self, partial: Path) -> Path:
        """Keep a finished file where it neither counts nor is trained on."""
        (folder := self.path / INCOMPLETE_FOLDER).mkdir(exist_ok=True)
        publish(partial, path := episode_path(folder, _next_number(folder)))
        self.summary.incomplete += (path,)
        notify(f"The episode so far is kept as {path}, marked as incomplete.")
        return path

    def count_dropped(self, verdict: Verdict | None = None) -> None:
        """Count an attempt that is left out. With no verdict, the robot has said that it failed."""
        self.summary.redone += verdict is Verdict.REDO
        self.summary.failed_attempts += verdict is not Verdict.REDO
        self.summary.discarded += verdict is Verdict.DISCARD

    def fill(
        self,
        episodes: int,
        first_seed: int,
        attempts: Callable[[range], Iterator[bool]],
        max_failures: int,
        silent: bool = False,
    ) -> Recording:
        """Try seed after seed until the folder holds this many episodes, or the operator quits.

        `attempts` plays an episode for each seed, and yields whether it has added that one to the folder.
        """
        summary, next_seed, in_a_row = self.summary, max(first_seed, self._unused_seed), 0
        done = min(summary.episodes, episodes)
        with suppress(Quit), progress("Recording", episodes, done, silent=silent) as advance:
            while summary.episodes < episodes:
                # No more attempts than could be needed, so that none is rendered in vain.
                seeds = range(next_seed, next_seed + episodes - summary.episodes)
                next_seed = seeds.stop
                for saved in attempts(seeds):
                    in_a_row = 0 if saved else in_a_row + 1
                    if in_a_row == max_failures:
                        raise RobotstackError(
                            f"Recording stopped after {max_failures} failed attempts in a row. "
                            f"The {summary.episodes} episodes in {self.path} are intact. "
                            "Try another --operator or --seed, or raise --max-failures."
                        )
                    advance(int(saved), f"{summary.failed_attempts} failed")
        return summary

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def _saved_episodes(
    folder: Path, spec: RobotSpec, frames: FrameOptions, env_config: EnvConfig | None
) -> list[Episode]:
    """Return the episodes in the folder, which must be of the same kind as those that are to be added."""
    if any((folder / name).exists() for name in _OTHER_OUTPUTS):
        raise RobotstackError(f"{folder} holds a run or an evaluation. Choose another folder for episodes.")
    sizes = {camera: spec.cameras[camera] for camera in frames.cameras_at(0)}
    signature = dataclasses.replace(spec.signature, features=observed_features(spec.joint_names, sizes))
    source = _source(spec, env_config.stored_options() if env_config else None)
    episodes = [open_episode(path) for path in episode_files(folder).values()]
    for episode in episodes:
        reasons = [*differences(_source(episode.info.spec, episode.info.scene), source)]
        reasons += (each.reason for each in mismatches(episode.signature, signature, both_ways=True))
        if reasons:
            raise _other_recording(folder, episode, reasons[0])
    return episodes


def _other_recording(folder: Path, episode: Episode, reason: str) -> RobotstackError:
    return RobotstackError(
        f"{folder} holds another recording: in {episode.path.name}, {reason}. "
        "Choose a new output folder, or repeat the original settings to fill it."
    )


def _source(spec: RobotSpec | None, scene: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "the robot": spec.name if spec else "that of another recorder",
        # The signature has the cameras' sizes, whether they were given or the protocol's.
        "the scene": scene and {name: value for name, value in scene.items() if name != "image_size"},
    }


def _next_number(folder: Path) -> int:
    return max(episode_files(folder), default=-1) + 1
