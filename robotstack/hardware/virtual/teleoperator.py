"""This module moves the leaders, which have no physics, and plays the person whose hands are on them.

That person demonstrates the task or corrects a policy, and knows what is wanted only from which of the
leaders' joints have torque.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from robotstack.core.capabilities import HasOperator, require
from robotstack.hardware.config import SIDES
from robotstack.hardware.virtual.arm import GRIPPER, Arm
from robotstack.hardware.virtual.world import World

Wish = Literal["policy", "operator", "stop"]
"""Who should have control, or that the rollout should end."""

_HAND_SPEED = 10.0  # rad/s: a brisk flick
_CARRYING = (1, 2)  # the shoulder and the elbow
_FOLDED = 0.3  # radians from the rest pose
_REACTION, _SQUEEZE, _STEP = 0.2, 0.3, 0.02  # seconds


@dataclass(frozen=True)
class HandMotion:
    """A hand moves an arm straight from each of these poses to the next."""

    times: np.ndarray
    poses: np.ndarray
    """times x 7 angles; NaN for a joint that the hand leaves alone."""
    overpowers: bool = False
    """Whether it also moves joints that have torque."""

    def pose(self, now: float) -> list[float]:
        place = float(np.interp(now, self.times, np.arange(len(self.times))))
        before, after = self.poses[int(place)], self.poses[min(int(place) + 1, len(self.times) - 1)]
        return (before + (after - before) * (place % 1)).tolist()


class Leader:
    def __init__(self, arm: Arm, now: float) -> None:
        self.arm = arm
        self.hand_motion: HandMotion | None = None
        self.in_hand_from = self.in_hand_until = math.inf
        """When a hand takes its weight, and when that hand lets go."""
        self._time, self._rest = now, arm.angles

    @property
    def forced(self) -> bool:
        return self.hand_motion is not None and self.hand_motion.overpowers

    def unsupported(self, now: float) -> bool:
        """Return whether a real leader would be falling: it is in the air, with no motor or hand on it."""
        if self.forced or self.in_hand_from <= now < self.in_hand_until or all(self.arm.drivers[:GRIPPER]):
            return False
        return any(abs(self.arm.shafts[joint].angle - self._rest[joint]) > _FOLDED for joint in _CARRYING)

    def reach(self, pose: np.ndarray, start: float, seconds: float, overpowers: bool = False) -> None:
        here = np.where(np.isnan(pose), np.nan, self.arm.angles)
        self.hand_motion = HandMotion(np.array([start, start + seconds]), np.stack([here, pose]), overpowers)

    def advance(self, now: float) -> None:
        elapsed, self._time = now - self._time, now
        if elapsed <= 0:
            return
        motion, travel = self.hand_motion, self.arm.gripper
        held = motion.pose(now) if motion else [math.nan] * len(self.arm.drivers)
        for motor in self.arm.motors:
            if motor.powered:
                motor.advance(elapsed)
        for joint, (shaft, driver) in enumerate(zip(self.arm.shafts, self.arm.drivers, strict=True)):
            by_hand = not math.isnan(held[joint]) and (self.forced or not driver)
            if by_hand:
                target, reach = held[joint], _HAND_SPEED * elapsed
            elif driver:
                target, reach = driver.setpoint, driver.model.free_speed * elapsed
            else:
                target, reach = shaft.angle, 0.0
            if joint == GRIPPER:
                target = min(max(target, travel.closed), travel.open)
            angle = min(max(target, shaft.angle - reach), shaft.angle + reach)
            shaft.angle, shaft.velocity = angle, (angle - shaft.angle) / elapsed
            shaft.peak_speed = 0.0 if by_hand else abs(shaft.velocity)
        if motion and not motion.overpowers and now >= motion.times[-1]:
            self.hand_motion = None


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
            if not self.standing_by and len(self._world.plan):  # with no expert, it keeps still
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
