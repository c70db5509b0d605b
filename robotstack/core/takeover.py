"""A policy acts, and an operator takes over where it goes wrong: a person at the leaders, or an expert."""

from collections.abc import Callable, Collection

import numpy as np

from robotstack.core.loop import Controller
from robotstack.core.robot import Observation

TAKEOVER_LENGTH = 2
"""How many times longer than the robot's episode a rollout may be by default, to leave room to correct it."""


class Operator(Controller):
    """An operator stands by while a policy acts. `act` is called only from `take_control` to `hand_back`."""

    needs_key = False
    """Whether only a key can give it control."""

    def watch(self, observation: Observation, step: int) -> None:
        """This is called in the place of `act` while the policy has control."""

    def wants_control(self, observation: Observation, step: int, has_control: bool) -> bool:
        """This is asked first at every step. Control comes at once, and goes after this step."""
        return has_control

    def hand_back(self) -> None:
        """The policy has control again."""


class TakeOver(Controller):
    """This plays the policy or the operator. Each episode begins with the policy."""

    intervening: bool | None = False

    def __init__(
        self, policy: Controller, operator: Operator, key_pressed: Callable[[], bool] = lambda: False
    ) -> None:
        """`key_pressed` is asked once a step, and passes control to whoever does not have it."""
        self.policy, self.operator, self._key_pressed = policy, operator, key_pressed
        self._handed_back = False
        self._last_action: np.ndarray | None = None

    def reset(self) -> None:
        self.policy.reset()
        self.operator.reset()
        self.intervening, self.awaiting_operator, self.held_steps = False, False, 0
        self._handed_back, self._last_action = False, None

    def cameras(self, step: int) -> Collection[str]:
        operator_acts = self.intervening and not self._handed_back
        return self.operator.cameras(step) if operator_acts else self.policy.cameras(step)

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        if self._handed_back:
            self._handed_back = self.intervening = False
        wanted = self.operator.wants_control(observation, step, bool(self.intervening))
        if self._key_pressed():
            wanted = not self.intervening
        wanted = wanted or (self.policy.needs_help and not self.intervening)
        if wanted and not self.intervening:
            self.intervening, self.policy.needs_help = True, False
            self.operator.take_control(self._last_action)
        if self.intervening:
            action = self.operator.act(observation, step)
        else:
            self.operator.watch(observation, step)
            held = self.policy.held_steps
            action = self.policy.act(observation, step)
            self.held_steps += self.policy.held_steps - held
        self.awaiting_operator = bool(self.intervening) and self.operator.awaiting_operator
        if self.intervening and not wanted:
            # This step is still the operator's, since its observation lacks the policy's cameras.
            self._handed_back = True
            self.operator.hand_back()
            self.policy.take_control(action)
        self._last_action = action
        return action

    def note_applied(self, action: np.ndarray) -> None:
        self.policy.note_applied(action)
        self.operator.note_applied(action)

    def finish(self) -> None:
        self.operator.finish()
        self.policy.finish()

    def abort(self) -> None:
        self.operator.abort()
        self.policy.abort()
