"""Scripted demonstrators. Each is a function of the package's observation, with no memory."""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from robotstack.core.controller import Controller
from robotstack.core.robot import Observation

Script = Callable[[np.ndarray], np.ndarray]
"""From the package's 39 numbers to an action."""

_DOOR_OPEN_ENOUGH = 0.05  # metres from the goal along x, where the task allows 0.08
_HAMMER_LIFTED, _STRIKE_OFFSET = 0.07, np.array([-0.02, 0.0, 0.015])  # metres
_LEVER_RADIUS = 0.2
_UNDER_THE_KNOB = np.array([0.0, -0.065, -0.12])  # from the knob to a hand whose wrist passes beneath it
_AGAINST_THE_KNOB = np.array([0.0, -0.07, -0.055])  # the same, once the wrist bears on it


@cache
def _packaged(task: str) -> Script:
    return ENV_POLICY_MAP[f"{task}-v3"]().get_action


def _pull_lever(observation: np.ndarray) -> np.ndarray:
    """Lift the knob along its arc, and stop at the top. The package's policy pushes it on over."""
    hand, knob, top = observation[:3], observation[4:7], observation[-3:]
    pivot = top - (0, 0, _LEVER_RADIUS)
    angle = np.arctan2(knob[2] - pivot[2], pivot[1] - knob[1])
    if angle < np.radians(10) and np.linalg.norm((knob + _UNDER_THE_KNOB - hand)[:2]) > 0.03:
        target = knob + _UNDER_THE_KNOB
    else:
        ahead = min(angle + np.radians(20), np.pi / 2)
        target = pivot + _LEVER_RADIUS * np.array([0, -np.cos(ahead), np.sin(ahead)]) + _AGAINST_THE_KNOB
    return np.append(12 * (target - hand), 1.0)


def _open_door(observation: np.ndarray) -> np.ndarray:
    """The package's policy, until the handle nears its goal. Over 500 steps that would push it on past."""
    if abs(observation[4] - observation[-3]) < _DOOR_OPEN_ENOUGH:
        return np.array([0.0, 0.0, 0.0, 1.0])
    return _packaged("door-open")(observation)


def _hammer(observation: np.ndarray) -> np.ndarray:
    """The package's policy, aimed up and aside, so that the head clears a distractor next to the nail."""
    seen = observation.copy()
    if observation[6] > _HAMMER_LIFTED:
        seen[:3] -= _STRIKE_OFFSET  # the hand
        seen[4:7] -= _STRIKE_OFFSET  # the hammer
    return _packaged("hammer")(seen)


_SCRIPTS: dict[str, Script] = {"lever-pull": _pull_lever, "door-open": _open_door, "hammer": _hammer}


class ScriptedExpert(Controller):
    def __init__(self, script: Script, state: Callable[[], np.ndarray]) -> None:
        self._script = script
        self._state = state

    def act(self, observation: Observation, step: int) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that an action will be clipped
            return np.clip(self._script(self._state()), -1.0, 1.0, dtype=np.float64)


def make_expert(task: str, state: Callable[[], np.ndarray]) -> Controller:
    return ScriptedExpert(_SCRIPTS.get(task) or _packaged(task), state)
