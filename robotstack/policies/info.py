"""This module says what a policy takes and gives, and on which robot it learned. It needs no torch."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from robotstack.core.features import (
    TASK,
    ActionSpace,
    Feature,
    Readings,
    Signature,
    mismatches,
    observed_features,
)
from robotstack.core.messages import RobotstackError, require_at_least, warn
from robotstack.core.robot import ImageSize, Observation, RobotSpec
from robotstack.core.sentences import bare, quoted
from robotstack.data.episode import UNKNOWN_ROBOT, Episode
from robotstack.data.images import MAX_SIDE

WARNING_PERIOD = 60.0  # seconds before the same warning is repeated
WARM_UP_CALLS = 5
"""Enough predictions for a GPU to capture its graph."""
UNSURE = "The sentence is not close to one task that the policy learned"
"""How the alarm about a doubtful sentence begins."""


@dataclass(frozen=True)
class LearnedTask:
    wordings: tuple[str, ...]
    """The first is the task's own sentence."""
    robot: str | None = None
    """The simulated task in which it was demonstrated."""

    def __post_init__(self) -> None:
        if not self.wordings:
            raise RobotstackError("A task needs at least one wording.")

    @property
    def sentence(self) -> str:
        return self.wordings[0]


@dataclass(frozen=True)
class PolicyInfo:
    """In these fields, None stands for unknown."""

    cameras: dict[str, ImageSize]
    """In the order in which the policy takes them."""
    joint_names: tuple[str, ...]
    """Empty if the policy uses no proprioception."""
    action_names: tuple[str, ...]
    rate_hz: float | None = None
    state_size: int = 0
    """The length of the privileged state that it takes in place of images."""
    spec: RobotSpec | None = None
    """The robot's task, protocol, render quality and calibration."""
    scene: dict[str, Any] | None = None
    """The options of `make_robot` with which a simulated robot's data was made."""
    reference_seed: int | None = None
    """The seed of the scene that the reference frames show."""
    training_seeds: tuple[int, ...] = ()
    """The seeds of the demonstrations."""
    versions: dict[str, str] = field(default_factory=dict)
    precision: dict[str, str] = field(default_factory=dict)
    """That of its `updates`, and of its `predictions`, where it was last trained."""
    gripper_action: str | None = None
    device_units: tuple[Readings, ...] | None = None
    """These two are as in a spec, which imported policies and ALOHA's own files lack."""
    action_span: tuple[tuple[float, float], ...] = field(default=(), compare=False)
    """For each action, a low and a high value that are usual for it."""
    horizon: int | None = None
    """The steps of a chunk to play before predicting again, unless the user says. None is all of them."""
    tasks: tuple[LearnedTask, ...] = ()
    """Those among which a sentence chooses. A policy of one task has none, and reads no sentence."""
    text_encoder: str | None = None
    episode_steps: int | None = None
    """The steps that a rollout needs, where the demonstrations took longer than their task's episode."""

    def __post_init__(self) -> None:
        require_at_least(0, state_size=self.state_size)
        if self.horizon is not None:
            require_at_least(1, horizon=self.horizon)
        for camera, size in self.cameras.items():
            if not 1 <= min(size) <= max(size) <= MAX_SIDE:
                raise RobotstackError(f"The size of {camera} is {size}; give sides of 1 to {MAX_SIDE}.")

    @classmethod
    def of_episode(cls, episode: Episode) -> Self:
        """Describe a replay of the episode's actions."""
        actions = episode.applied_action
        span = tuple(zip(actions.min(0).tolist(), actions.max(0).tolist(), strict=True))
        return cls(
            {},
            (),
            episode.action_names,
            episode.rate_hz,
            spec=episode.info.spec,
            gripper_action=episode.gripper_action,
            action_span=span,
        )

    @property
    def features(self) -> dict[str, Feature]:
        """Return what the policy takes, under the names that its batches have."""
        observed = observed_features(self.joint_names, self.cameras, self.state_size)
        return observed | ({TASK: Feature("text", ())} if self.tasks else {})

    def task_number(self, sentence: str | None) -> int | None:
        """Return the position of the task that has this wording, if there is one."""
        return self._task_numbers.get(bare(sentence or ""))

    def other_task(self, sentence: str | None, turn: int) -> str:
        """Return the sentence of another task than this. Successive turns go through all of them."""
        own = self.task_number(sentence)
        others = [task.sentence for at, task in enumerate(self.tasks) if at != own]
        return others[turn % len(others)]

    @cached_property
    def _task_numbers(self) -> dict[str, int]:
        return {bare(text): at for at, task in enumerate(self.tasks) for text in task.wordings}

    @property
    def task_list(self) -> str:
        return f"Its tasks are {quoted(task.sentence for task in self.tasks)}."

    def no_sentence(self) -> RobotstackError:
        return RobotstackError(
            f"The policy knows {len(self.tasks)} tasks, and is told none. {self.task_list} Give one with "
            "--task, as an observation's `task`, or as a request's `prompt`."
        )

    @property
    def signature(self) -> Signature:
        spec = self.spec
        actions = ActionSpace(
            self.action_names,
            "absolute" if spec is None or spec.absolute_actions else "relative",  # ALOHA's files have no spec
            self.rate_hz,
            self.gripper_action or (spec.gripper_action if spec else None),
            spec.device_units if spec else self.device_units,
            self.action_span,
        )
        task = spec.name if spec and spec.name != UNKNOWN_ROBOT else None
        return Signature("the policy", self.features, actions, task)

    def require_fit(self, spec: RobotSpec, subject: str = "The policy", owner: str = "the policy") -> None:
        """Refuse a robot that lacks what the policy sees, or that would misread its actions.

        A policy may be tried on another task than its own, such as on the rig that a simulated task copies.
        """
        if found := mismatches(replace(self.signature, owner=owner, task=None), spec.signature):
            raise RobotstackError(
                f"{subject} does not fit {spec.name}: {found[0].reason}. "
                "Choose the robot and protocol that it came from, or record on this robot."
            )

    def blank_observation(self) -> Observation:
        """Return an observation to warm a policy up with, and never to act on."""
        images = {camera: np.zeros((*size, 3), np.uint8) for camera, size in self.cameras.items()}
        qpos, state = np.zeros(len(self.joint_names)), np.zeros(self.state_size)
        return WarmUpObservation(
            qpos, images, state=state, task=self.tasks[0].sentence if self.tasks else None
        )


@dataclass(frozen=True)
class WarmUpObservation(Observation):
    """Nothing acts on its chunk. Its frames may be blank or show the rest pose, so nobody is warned of it."""


class AlarmWarnings:
    """A policy predicts many times a second, and the same alarm then comes with every chunk."""

    def __init__(self) -> None:
        self._warned: dict[str, float] = {}

    def show(self, alarms: Iterable[str]) -> None:
        now = time.monotonic()
        self._warned = {alarm: then for alarm, then in self._warned.items() if now - then < WARNING_PERIOD}
        for alarm in alarms:
            if alarm not in self._warned:
                self._warned[alarm] = now
                warn(alarm)
