"""This module plays the person at the leaders, who demonstrates the task or corrects a policy.

It knows what is wanted only from which of the leaders' joints have torque.
"""

import math
from typing import Literal

import numpy as np

from robotstack.core.capabilities import HasOperator, require
from robotstack.hardware.config import SIDES
from robotstack.hardware.virtual.arm import GRIPPER
from robotstack.hardware.virtual.leader import HandMotion, Leader
from robotstack.hardware.virtual.world import World

Wish = Literal["policy", "operator", "stop"]
"""Who should have control, or that the rollout should end."""

_REACTION, _SQUEEZE, _STEP = 0.2, 0.3, 0.02  # seconds


class Corrections:
    """This class shows the rig's bodies to the simulated task's own operator, for one rollout.

    It takes a step for each of the followers' goals, so its hands never outrun a slow control loop.
    """

    def __init__(self, world: World) -> None:
        self._world, self._operator = world, require(world.twin, HasOperator).operator()
        self._operator.reset()
        self._wish: Wish = "policy"
        self._has_control = self._driving = False
        self._step, self._still_until = 0, 0.0

    def wish(self, has_control: bool) -> Wish:
        """Say who should have control. A person's key may have passed it since the last call."""
        if has_control != self._has_control:
            self._has_control, self._driving = has_control, False
            self._wish = "operator" if has_control else "policy"
            if not has_control:
                self._operator.hand_back()
        return self._wish

    def begin_driving(self, start: float) -> np.ndarray:
        """Take the leaders in hand, and return the action from which it goes on at this time."""
        action, self._still_until = self._world.goal_action(), start
        self._has_control, self._driving, self._wish = True, True, "operator"
        self._operator.take_control(action)
        return action

    def step(self, now: float) -> np.ndarray | None:
        """Return where its hands go next, if they are to move."""
        if self._wish == "policy" and not self._has_control:
            seen, self._step = self._world.show_twin(), self._step + 1
            if self._operator.wants_control(seen, self._step, False):
                self._operator.take_control(self._world.goal_action())
                self._wish = "stop" if self._operator.act(seen, self._step) is None else "operator"
        elif self._wish == "operator" and self._driving and now >= self._still_until:
            seen, self._step = self._world.show_twin(), self._step + 1
            if not self._operator.wants_control(seen, self._step, True):
                self._wish = "policy"
            if (action := self._operator.act(seen, self._step)) is not None:
                return action
            self._wish = "stop"
        return None


class ScriptedTeleoperator:
    """The script squeezes grippers that alone are released, and demonstrates the task once the arms are too.

    While it stands by for a policy, it makes its `corrections` instead, or keeps still if it has none.
    """

    def __init__(self, leaders: list[Leader], world: World) -> None:
        self._leaders, self._world = leaders, world
        self._squeezed = False
        self.standing_by = False
        self.corrections: Corrections | None = None

    def tick(self, now: float) -> None:
        """Call this once for each of the followers' goals."""
        if self.corrections and (action := self.corrections.step(now)) is not None:
            self._reach(action, now, _STEP)

    def react(self, now: float) -> None:
        if not self._leaders or any(leader.arm.drivers[GRIPPER] for leader in self._leaders):
            self._squeezed = False
            for leader in self._leaders:  # it lets go of arms that hold by themselves
                if all(leader.arm.drivers[:GRIPPER]):
                    leader.in_hand_from = math.inf
                if not leader.forced:
                    leader.hand_motion = None
            return
        held = [driver is not None for leader in self._leaders for driver in leader.arm.drivers[:GRIPPER]]
        if all(held) and not self._squeezed:
            self._squeezed = True
            for leader in self._leaders:
                leader.in_hand_from, leader.in_hand_until = now + _REACTION, math.inf
                closed = np.array([*[np.nan] * GRIPPER, leader.arm.gripper.closed])
                if not leader.forced:
                    leader.reach(closed, now + _REACTION, _SQUEEZE)
        elif not any(held) and self._squeezed:
            self._squeezed = False
            if not self.standing_by:
                times = now + _STEP * np.arange(len(self._world.plan))
                for leader in self._leaders:
                    leader.hand_motion = HandMotion(times, _poses(leader, self._world.plan))
            elif self.corrections:  # first it opens its hands as far as the followers' grippers are
                action = self.corrections.begin_driving(now + _REACTION + _SQUEEZE)
                self._reach(action, now + _REACTION, _SQUEEZE)

    def _reach(self, action: np.ndarray, start: float, seconds: float) -> None:
        for leader in self._leaders:
            leader.reach(_poses(leader, action)[0], start, seconds)


def _poses(leader: Leader, actions: np.ndarray) -> np.ndarray:
    """Return this leader's angles for each action."""
    poses = actions.reshape(-1, 2, 7)[:, SIDES.index(leader.arm.side)].copy()
    travel = leader.arm.gripper
    poses[:, GRIPPER] = np.interp(poses[:, GRIPPER], (0, 1), (travel.closed, travel.open))
    return poses
