"""Scripted demonstrators. Each is a function of the package's observation, with no memory."""

import warnings
from collections.abc import Callable

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from robotstack.core.controller import Controller
from robotstack.core.robot import Observation

Script = Callable[[np.ndarray], np.ndarray]
"""From the package's 39 numbers to an action."""

_SCRIPTS: dict[str, Script] = {}


class ScriptedExpert(Controller):
    def __init__(self, script: Script, state: Callable[[], np.ndarray]) -> None:
        self._script = script
        self._state = state

    def act(self, observation: Observation, step: int) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that an action will be clipped
            return np.clip(self._script(self._state()), -1.0, 1.0, dtype=np.float64)


def make_expert(task: str, state: Callable[[], np.ndarray]) -> Controller:
    return ScriptedExpert(_SCRIPTS.get(task) or ENV_POLICY_MAP[f"{task}-v3"]().get_action, state)
