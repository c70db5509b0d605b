"""What the scripted teleoperator thinks of a policy's rollout, and how it would put it right."""

from typing import Literal

import numpy as np

from robotstack.core.capabilities import HasOperator, require
from robotstack.core.robot import Observation
from robotstack.hardware.virtual.world import World

Wish = Literal["policy", "operator", "stop"]
"""Who should have control, or that the rollout should end."""


class Corrections:
    """The simulated task's own operator, shown the rig's bodies, for one rollout.

    It takes a step for each of the followers' goals, so its hands never outrun a slow control loop.
    """

    def __init__(self, world: World) -> None:
        self._world, self._operator = world, require(world.twin, HasOperator).operator()
        self._operator.reset()
        self._wish: Wish = "policy"
        self._has_control = self._driving = False
        self._step, self._still_until = 0, 0.0

    def wish(self, has_control: bool) -> Wish:
        """A person's key may have passed control since the last call."""
        if has_control != self._has_control:
            self._has_control, self._driving = has_control, False
            self._wish = "operator" if has_control else "policy"
            if not has_control:
                self._operator.hand_back()
        return self._wish

    def begin_driving(self, start: float) -> np.ndarray:
        """The leaders are in its hands. Returns the action from which it goes on at this time."""
        action, self._still_until = self._world.goal_action(), start
        self._has_control, self._driving, self._wish = True, True, "operator"
        self._world.show_twin()
        self._operator.take_control(action)
        return action

    def step(self, now: float) -> np.ndarray | None:
        """Where its hands go next, if they are to move."""
        if self._wish == "policy" and not self._has_control:
            self._watch(self._world.show_twin())
        elif self._wish == "operator" and self._driving and now >= self._still_until:
            return self._drive(self._world.show_twin())
        return None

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
