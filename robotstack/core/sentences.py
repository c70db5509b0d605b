"""This module checks the sentences that say what a robot is to do, and tells one to a robot."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import ArrayLike

from robotstack.core.capabilities import offered
from robotstack.core.config import from_plain, read_toml
from robotstack.core.messages import RobotstackError, warn
from robotstack.core.robot import Observation, Robot, Step

MAX_LENGTH = 1000
_LISTED = 12

Wordings = Mapping[str, Sequence[str]]
"""For each task's sentence, other ways to say it."""


class SetsGoal(Protocol):
    def set_goal(self, sentence: str) -> bool:
        """After a reset, make this the goal of the episode and its expert. Return False if it is no goal."""


class TellsDeed(Protocol):
    def deed(self) -> str | None:
        """Return the sentence of the goal that has been met, whichever was asked, or else what happened."""


class HasWordings(Protocol):
    def unseen_wordings(self) -> Wordings:
        """Return other wordings of its goals, which it never gives in an observation."""


def checked_sentence(text: object, source: str = "--task") -> str:
    """Return it on one line, without the spaces around it."""
    if not isinstance(text, str):
        raise RobotstackError(f"{source} must be text, not {text!r:.40}.")
    sentence = " ".join(text.split())
    if not 0 < len(sentence) <= MAX_LENGTH:
        raise RobotstackError(
            f"{source} has {len(sentence)} characters. Say what the robot does in 1 to {MAX_LENGTH}, "
            'as in "Close the drawer".'
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in sentence):
        raise RobotstackError(f"{source} holds characters that are no text: {sentence!a:.80}. Type it again.")
    return sentence


def checked_tasks(task: str | None, tasks: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the sentences of `--task` or `--tasks`."""
    if task is not None and tasks:
        raise RobotstackError("Give either --task or --tasks.")
    if task is not None:
        return (checked_sentence(task),)
    listed = [tasks] if isinstance(tasks, str) else tasks
    return tuple(checked_sentence(each, "One of --tasks") for each in listed)


def bare(sentence: str) -> str:
    """Return what is left without capitals and punctuation, which make no other sentence."""
    words = (word.strip(".,;:!?。！？") for word in unicodedata.normalize("NFC", sentence).casefold().split())  # noqa: RUF001
    return " ".join(filter(None, words))


def quoted(sentences: Iterable[str]) -> str:
    """List them for a message."""
    listed = list(sentences)
    more = f" and {len(listed) - _LISTED} more" if len(listed) > _LISTED else ""
    return ", ".join(map(repr, listed[:_LISTED])) + more


def read_wordings(path: str | Path) -> dict[str, tuple[str, ...]]:
    """Read a TOML file of lines such as `"close the drawer" = ["shut the drawer", "push it in"]`."""
    file = Path(path).expanduser()
    return {
        checked_sentence(task, f"A task in {file}"): tuple(
            checked_sentence(wording, f"A wording in {file}") for wording in wordings
        )
        for task, wordings in from_plain(dict[str, tuple[str, ...]], read_toml(file), file).items()
    }


_warn_once = cache(warn)


class Told(Robot):
    """This robot's observations carry a given sentence, which also becomes its goal where it can."""

    def __init__(self, robot: Robot, sentence: str, goal: str | None, strict: bool = False) -> None:
        """With no `goal`, it is judged on its own. If `strict`, it must be able to take the goal."""
        self._robot, self._sentence, self._goal, self._strict = robot, sentence, goal, strict
        self.spec = robot.spec

    def reset(self, seed: int | None = None) -> None:
        self._robot.reset(seed)
        setter = offered(self._robot, SetsGoal)
        if self._goal is None or (setter and setter.set_goal(self._goal)):
            return
        if not setter and bare(self._robot.observe().task or self._goal) == bare(self._goal):
            return
        problem = f"{self.spec.name} draws its own goal, and cannot take {self._goal!r} in its place"
        if self._strict:
            raise RobotstackError(
                f"{problem}. Leave out --task and --tasks; `robotstack data label` gives other wordings."
            )
        _warn_once(f"{problem}. Any success that it reports is that of its own goal.")

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        return replace(self._robot.observe(cameras), task=self._sentence)

    def act(self, action: ArrayLike) -> Step:
        return self._robot.act(action)

    def close(self) -> None:
        self._robot.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._robot, name)


def told(robot: Robot, sentence: str | None, strict: bool = False) -> Robot:
    """Return the robot with this sentence as its goal, or as it is if there is none."""
    return robot if sentence is None else Told(robot, sentence, sentence, strict)
