"""What the scripted teleoperator thinks of a policy's rollout, and how it would put it right."""

import math
from typing import Literal

import numpy as np

from robotstack.core.capabilities import HasOperator, require
from robotstack.core.robot import Observation
from robotstack.hardware.virtual.world import World

Wish = Literal["policy", "operator", "stop"]
"""Who should have control, or that the rollout should end."""

_STEP = 0.02  # seconds
_MAX_CATCH_UP = 3  # steps at once, so that the buses never wait long


class Corrections:
    """The simulated task's own operator, shown the rig's bodies, for one rollout."""

    def __init__(self, world: World) -> None:
        self._world, self._operator = world, require(world.twin, HasOperator).operator()
        self._operator.reset()
        self._wish: Wish = "policy"
        self._has_control = self._driving = False
        self._step, self._due = 0, math.inf

    def wish(self, has_control: bool, now: float) -> Wish:
        """The first call starts the rollout. A person's key may have passed control since the last."""
        self._due = min(self._due, now)
        if has_control != self._has_control:
            self._has_control, self._driving = has_control, False
            self._wish = "operator" if has_control else "policy"
            if not has_control:
                self._operator.hand_back()
        return self._wish

    def begin_driving(self, start: float) -> np.ndarray:
        """The leaders are in its hands. Returns the action from which it goes on at this time."""
        action, self._due = self._world.goal_action(), start
        self._has_control, self._driving, self._wish = True, True, "operator"
        self._world.show_twin()
        self._operator.take_control(action)
        return action

    def advance(self, now: float) -> np.ndarray | None:
        """Where its hands should be by now, if they are to move."""
        action, self._due = None, max(self._due, now - _MAX_CATCH_UP * _STEP)
        while self._due <= now:
            self._due += _STEP
            if self._wish == "policy" and not self._has_control:
                self._watch(self._world.show_twin())
            elif self._wish == "operator" and self._driving:
                action = self._drive(self._world.show_twin())
        return action

    def _watch(self, seen: Observation) -> None:
        self._step += 1
        if self._operator.wants_control(seen, self._step, False):
            self._operator.take_control(self._world.goal_action())
            self._wish = "stop" if self._operator.act(seen, self._step) is None else "operator"

    def _drive(self, seen: Observation) -> np.ndarray | None:
        self._step += 1
        if not self._operator.wants_control(seen, self._step, True):
            self._wish = "policy"
        action = self._operator.act(seen, self._step)
        if action is None:
            self._wish = "stop"
        return action
