"""This module gives any real-time robot joint limits, speed limits and a steady rate, from its spec."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.capabilities import HasLeaders, HasOperator, HasStartPose, offered
from robotstack.core.clock import Clock, SystemClock
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError
from robotstack.core.process import signals_deferred
from robotstack.core.robot import Observation, Robot, Step
from robotstack.core.takeover import Operator
from robotstack.hardware.pacing import Clutch, Rejoin, SupervisedTicker

DEFAULT_SPEED = 3.0
"""Radians a second, as on the ALOHA rig."""
_SLOW_SHARE = 1 / 3  # of the speed limit, for slow moves
_READING_MARGIN = 0.25
"""The share of its range by which a joint may read beyond its limits, or beyond where it can have got to."""


class GuardedRobot(Robot):
    """Everything but the four methods is the wrapped robot's, so it keeps its capabilities."""

    def __init__(self, robot: Robot, clock: Clock | None = None) -> None:
        self.unguarded, self.spec = robot, robot.spec
        self.clock = clock or SystemClock()
        self._low, self._high = np.array(self.spec.action_low), np.array(self.spec.action_high)
        speed = self.spec.max_speed
        if speed is None:  # a relative action is a speed already, which its bounds limit
            speed = (DEFAULT_SPEED if self.spec.absolute_actions else np.inf,) * len(self._low)
        self._speed = np.array(speed)
        self._max_step = self._speed / self.spec.rate_hz
        self._ticker = SupervisedTicker(self.spec.rate_hz, self.clock)
        self._rejoin = Rejoin(self._max_step, self._max_step * _SLOW_SHARE)
        self._stand_still()
        if leaders := offered(robot, HasLeaders):
            self.teleoperator = lambda: _JoinLeaders(leaders.teleoperator(), self)
            if self.spec.absolute_actions and not offered(robot, HasOperator):
                self.operator = lambda: _PassiveLeaders(leaders.teleoperator(), self)

    def _stand_still(self) -> None:
        self._goal: np.ndarray | None = None
        self._reading: tuple[float, np.ndarray] | None = None
        self._first_acted_at: float | None = None
        self._rejoin.active = False
        self._ticker.begin_motion()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)

    def supervise(self, check: Callable[[float], None]) -> None:
        self._ticker.check = check

    def reset(self, seed: int | None = None) -> None:
        self._ticker.begin_motion()
        self._ticker.before_goal()
        if posed := offered(self.unguarded, HasStartPose):
            self._stand_still()
            self.move_to(posed.start_action)
        self.unguarded.reset(seed)
        self._stand_still()

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        self.spec.check_cameras(cameras)
        seen = self.unguarded.observe(cameras)
        self.spec.check_observation(seen, cameras)
        now, qpos = self.clock.now(), np.array(seen.qpos, np.float64)
        if self.spec.absolute_actions:
            self._require_possible(qpos, now)
        self._reading = now, qpos
        time = seen.time
        if not time and self._first_acted_at is not None:  # it keeps no time of its own
            time = now - self._first_acted_at
        images = {name: seen.images[name] for name in cameras}
        times = {name: seen.image_times.get(name, time) for name in cameras}
        return replace(seen, qpos=qpos, images=images, time=time, image_times=times)

    def act(self, action: ArrayLike) -> Step:
        step = self._send(self.spec.checked_action(action), slowly=False)
        if self._goal is not None and self._reading:
            # The driver may have held the goal back, and a hold must stay there. It cannot take it further.
            ends = self._reading[1], self._goal
            self._goal = np.clip(step.action, np.minimum(*ends), np.maximum(*ends))
        return step

    def move_to(self, action: ArrayLike) -> None:
        if not self.spec.absolute_actions:
            return
        target = self.spec.checked_action(action).clip(self._low, self._high)
        while self._goal is None or (self._goal != target).any():
            self._send(target, slowly=True)
        self._rejoin.active = False
        self._ticker.before_goal()  # notices a stall during the last step
        self._ticker.begin_motion()

    def hold(self) -> np.ndarray:
        return self.observe().qpos if self._goal is None else self._goal.copy()

    def close(self) -> None:
        with signals_deferred():
            self.unguarded.close()

    def _send(self, action: np.ndarray, slowly: bool) -> Step:
        if self._ticker.before_goal():
            self._goal = None
            self._rejoin.active = True
        if self._first_acted_at is None:
            self._first_acted_at = self.clock.now()
            self._ticker.restart()
        target = in_range = action.clip(self._low, self._high)
        if self.spec.absolute_actions:
            target = self._goal = self._towards(target, slowly)
        else:
            target = target.clip(-self._max_step, self._max_step)
        step = self.unguarded.act(target.copy())
        if not isinstance(step, Step):
            raise RobotstackError(f"{self.spec.name}'s act must return a robotstack.Step, not {step!r:.60}.")
        self._ticker.wait()  # no time at all, if the robot has waited itself
        speed = "slow speed" if self._rejoin.active else "speed"
        clamped_by = {
            self.spec.action_names[i]: "position" if target[i] == in_range[i] else speed
            for i in np.flatnonzero(target != action)
        }
        return replace(step, clamped_by=clamped_by | step.clamped_by)

    def _towards(self, target: np.ndarray, slowly: bool) -> np.ndarray:
        """Take one step from the last goal, or from the measured pose where a motion begins."""
        start = self.observe().qpos if self._goal is None else self._goal
        target = (self._rejoin.slowly if slowly else self._rejoin.limit)(start, target)
        return target.clip(start - self._max_step, start + self._max_step)

    def _require_possible(self, qpos: np.ndarray, now: float) -> None:
        """A false reading would otherwise become the start of a ramp, or reach a policy."""
        margin = _READING_MARGIN * (self._high - self._low)
        impossible = (qpos < self._low - margin) | (qpos > self._high + margin)
        if self._reading:
            then, before = self._reading
            impossible |= np.abs(qpos - before) > margin + 2 * (self._speed * (now - then) + self._max_step)
        if impossible.any():
            joint = int(impossible.argmax())
            raise RobotstackError(
                f"{self.spec.name}'s {self.spec.joint_names[joint]} reads {qpos[joint]:.2f}, where it cannot "
                "be, so no more commands are sent. Check its cable, and the units and limits in its spec."
            )


class _Leaders(Controller):
    def __init__(self, leaders: Controller, robot: GuardedRobot) -> None:
        self._leaders, self._robot = leaders, robot

    def reset(self) -> None:
        self._leaders.reset()

    def finish(self) -> None:
        self._leaders.finish()

    def abort(self) -> None:
        self._leaders.abort()


class _JoinLeaders(_Leaders):
    """The leaders may be anywhere when an episode begins, so the robot first goes to them slowly."""

    def reset(self) -> None:
        super().reset()
        if self._robot.spec.absolute_actions and (pose := self.act(self._robot.observe(), 0)) is not None:
            self._robot.move_to(pose)

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        return self._leaders.act(observation, step)


class _PassiveLeaders(_Leaders, Operator):
    """Leaders that cannot be driven stay where they are, and move the robot from wherever it is."""

    needs_key = True
    _clutch: Clutch | None = None

    def take_control(self, action: np.ndarray | None) -> None:
        self._clutch = None

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        if (pose := self._leaders.act(observation, step)) is None:
            return None
        pose = self._robot.spec.checked_action(pose)
        self._clutch = self._clutch or Clutch(self._robot.hold(), pose)
        return self._clutch.action(pose)
