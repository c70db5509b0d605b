"""This module makes the keyboard a controller of any robot."""

from collections.abc import Callable

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.loop import Controller
from robotstack.core.messages import notify
from robotstack.core.robot import Observation, RobotSpec
from robotstack.hardware.pacing import Ticker

_NUDGE = 0.03  # radians, or a share of a gripper's travel, for each key
_PUSH_SECONDS = 0.15  # for which a key holds a relative action


class Keyboard(Controller):
    """j and l choose one of the actions, and i and k move it. It holds a simulator to its real rate."""

    def __init__(self, spec: RobotSpec, take_keys: Callable[[], str]) -> None:
        self._spec, self._ticker = spec, Ticker(spec.rate_hz, SystemClock())
        self._chosen, self._take_keys = 0, take_keys

    def reset(self) -> None:
        self._take_keys()  # what was typed during the reset moves nothing
        chosen = self._spec.action_names[self._chosen]
        notify(f"j and l choose an action, and i and k move it. Chosen: {chosen}")
        self._ticker.restart()

    def act(self, observation: Observation, step: int) -> np.ndarray:
        spec = self._spec
        if step == 0:
            zeros = np.zeros(len(spec.action_names))
            self._action = observation.qpos.copy() if spec.absolute_actions else zeros
            self._until = np.zeros(len(self._action))
        for key in self._take_keys():
            if key in "jl":
                self._chosen = (self._chosen + (1 if key == "l" else -1)) % len(self._action)
                notify(f"Chosen: {spec.action_names[self._chosen]}")
            elif key in "ik":
                self._move(1 if key == "i" else -1, step)
        self._action = self._action.clip(spec.action_low, spec.action_high)
        if not spec.real_time:
            self._ticker.wait()
        return self._action if spec.absolute_actions else np.where(step < self._until, self._action, 0.0)

    def note_applied(self, action: np.ndarray) -> None:
        """Keys repeat faster than a limit may let the robot follow, and it has to stop when they do."""
        if self._spec.absolute_actions:
            self._action = self._action.clip(action - _NUDGE, action + _NUDGE)

    def _move(self, sign: int, step: int) -> None:
        spec, chosen = self._spec, self._chosen
        self._action[chosen] = self._action[chosen] + sign * _NUDGE if spec.absolute_actions else sign
        grips = spec.action_names[chosen].startswith(("grip", "finger"))
        self._until[chosen] = np.inf if grips else step + max(1, _PUSH_SECONDS * spec.rate_hz)
