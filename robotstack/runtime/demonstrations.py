"""A folder of demonstrations that is being filled, by any operator on any robot."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robotstack.core.config import differences
from robotstack.core.errors import RobotstackError, require_at_least
from robotstack.core.files import exclusive_folder, publish, versions
from robotstack.core.loop import Outcome, Transition
from robotstack.core.progress import progress
from robotstack.core.robot import Observation, RobotSpec
from robotstack.data.dataset import episode_files, episode_path, open_episode
from robotstack.data.episode import Episode, EpisodeInfo
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.supervisor import Quit

MAX_EPISODES = 100_000
MAX_FAILURES = 100
MAX_TASK_LENGTH = 1000
INCOMPLETE_FOLDER = "incomplete"
_OTHER_OUTPUTS = ("run.json", "evaluation.json", "trial.json", "study.json")

Attempts = Callable[[range], Iterator[Path | None]]
"""Plays an episode for each seed. Yields its file under a temporary name, or None to leave it out."""


@dataclass(frozen=True)
class Recording:
    folder: Path
    episodes: int
    """In the folder, old and new."""
    new_episodes: int
    failed_attempts: int
    """Left out by this call."""
    discarded: int = 0
    """How many of those the operator discarded."""
    redone: int = 0
    """Attempts that the operator dropped in this call, to play the same start again."""
    incomplete: tuple[Path, ...] = ()
    """The files of the attempts that were cut short in this call."""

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
class FrameOptions:
    """Which frames are stored, and how."""

    cameras: Sequence[str] | None = None
    """By default, the robot's own."""
    frame_every: int = 1
    lossless: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, frame_every=self.frame_every)

    def on(self, spec: RobotSpec) -> "FrameOptions":
        """With the cameras filled in, and checked against the robot."""
        cameras = spec.default_cameras if self.cameras is None else tuple(dict.fromkeys(self.cameras))
        spec.check_cameras(cameras)
        return dataclasses.replace(self, cameras=cameras)

    def cameras_at(self, step: int) -> Sequence[str]:
        """A `CameraSchedule`."""
        return () if step % self.frame_every else self.cameras or ()

    def stored(self, transition: Transition) -> Transition:
        """Without the frames that only a policy or the live view asked for."""
        return dataclasses.replace(
            transition,
            observation=only_cameras(transition.observation, self.cameras_at(transition.index)),
            next_observation=only_cameras(transition.next_observation, self.cameras_at(transition.index + 1)),
        )


def only_cameras(observation: Observation, cameras: Sequence[str]) -> Observation:
    return dataclasses.replace(
        observation,
        images={name: image for name, image in observation.images.items() if name in cameras},
        image_times={name: time for name, time in observation.image_times.items() if name in cameras},
    )


def checked_task(text: str | None) -> str | None:
    """The task in words, without the spaces around it."""
    if text is not None and not 0 < len(text.strip()) <= MAX_TASK_LENGTH:
        raise RobotstackError(
            f"--task has {len(text.strip())} characters. Say what the robot does in 1 to {MAX_TASK_LENGTH}, "
            'as in --task "Close the drawer".'
        )
    return text and text.strip()


def describe_episode(
    scene: EnvConfig | None, operator: str, seed: int, outcome: Outcome, task: str | None = None
) -> EpisodeInfo:
    """An episode that was no fair test is stored with neither success nor failure."""
    notes: dict[str, Any] = {"unstable": True} if outcome.unstable else {}
    return EpisodeInfo(
        seed=seed,
        scene=scene.stored_options() if scene else None,
        operator=operator,
        success=outcome.success if outcome.fair else None,
        strict_success=outcome.strict_success if outcome.fair else None,
        versions=versions(*scene.packages) if scene else versions(),
        notes=notes,
        task=task,
    )


def failed(outcome: Outcome) -> bool:
    """Whether the robot itself says that this is no demonstration of the task."""
    return outcome.success is False or outcome.unstable


class EpisodeFolder(AbstractContextManager["EpisodeFolder"]):
    """Its only writer, until it is closed. What it holds already must be of the kind that is to be added."""

    def __init__(self, path: Path, spec: RobotSpec, cameras: Sequence[str], scene: EnvConfig | None) -> None:
        self.path, options = path, scene.stored_options() if scene else None
        saved_episodes(path, spec, cameras, options)  # so that a stranger's folder gets no lock file
        with ExitStack() as stack:
            stack.enter_context(exclusive_folder(path))
            saved = saved_episodes(path, spec, cameras, options)
            self._stack = stack.pop_all()
        self.count = self.count_at_first = sum(not episode.info.incomplete for episode in saved)
        self._unused_seed = max((e.info.seed + 1 for e in saved if e.info.seed is not None), default=0)
        self._number = _next_number(path)

    @property
    def next_path(self) -> Path:
        return episode_path(self.path, self._number)

    def set_aside(self, partial: Path) -> Path:
        """Keep a finished file where it neither counts nor is trained on."""
        (folder := self.path / INCOMPLETE_FOLDER).mkdir(exist_ok=True)
        publish(partial, path := next_path(folder))
        return path

    def add(self, partial: Path, seed: int) -> None:
        """Give a finished file the next number."""
        publish(partial, self.next_path)
        self.count, self._number = self.count + 1, self._number + 1
        self._unused_seed = max(self._unused_seed, seed + 1)

    def fill(
        self,
        episodes: int,
        first_seed: int,
        attempts: Attempts,
        max_failures: int,
        silent: bool = False,
        on_saved: Callable[[], None] = lambda: None,
    ) -> Recording:
        """Try seed after seed until the folder holds this many episodes, or the operator quits."""
        next_seed, failures, in_a_row = max(first_seed, self._unused_seed), 0, 0
        with (
            suppress(Quit),
            progress("Recording", episodes, min(self.count, episodes), silent=silent) as advance,
        ):
            while self.count < episodes:
                # No more attempts than could be needed, so that none is rendered in vain.
                seeds = range(next_seed, next_seed + episodes - self.count)
                next_seed = seeds.stop
                for seed, partial in zip(seeds, attempts(seeds), strict=True):
                    if partial:
                        self.add(partial, seed)
                        in_a_row = 0
                        on_saved()
                    else:
                        failures, in_a_row = failures + 1, in_a_row + 1
                    if in_a_row == max_failures:
                        raise RobotstackError(
                            f"Recording stopped after {max_failures} failed attempts in a row. "
                            f"The {self.count} episodes in {self.path} are intact. "
                            "Try another --operator or --seed, or raise --max-failures."
                        )
                    advance(1 if partial else 0, f"{failures} failed")
        return Recording(self.path, self.count, self.count - self.count_at_first, failures)

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def saved_episodes(
    folder: Path, spec: RobotSpec, cameras: Sequence[str], scene: dict[str, Any] | None
) -> list[Episode]:
    """What the folder holds already, which must be of the same kind as what is to be added."""
    if any((folder / name).exists() for name in _OTHER_OUTPUTS):
        raise RobotstackError(f"{folder} holds a run or an evaluation. Choose another folder for episodes.")
    wanted = _kind(spec, {camera: spec.cameras[camera] for camera in cameras}, scene)
    episodes = [open_episode(path) for path in episode_files(folder).values()]
    for episode in episodes:
        found = _kind(episode.info.spec, episode.image_sizes, episode.info.scene)
        found["gripper_action"] = found["gripper_action"] or spec.gripper_action  # older episodes do not say
        if difference := next(differences(found, wanted), None):
            raise RobotstackError(
                f"{folder} holds another recording: in {episode.path.name}, {difference}. "
                "Choose a new output folder, or repeat the original settings to fill it."
            )
    return episodes


def next_path(folder: Path) -> Path:
    return episode_path(folder, _next_number(folder))


def _next_number(folder: Path) -> int:
    return max(episode_files(folder), default=-1) + 1


def _kind(spec: RobotSpec | None, cameras: dict[str, Any], scene: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "the robot": spec.name if spec else "that of another recorder",
        "the rate": spec and spec.rate_hz,
        "the joints": spec and tuple(spec.joint_names),
        "gripper_action": spec and spec.gripper_action,
        "the cameras": sorted(cameras),
        "the image size": {camera: tuple(size) for camera, size in cameras.items()},
        # The cameras' sizes are compared above, whether they were given or the protocol's.
        "the scene": scene and {name: value for name, value in scene.items() if name != "image_size"},
    }
