"""This module drives the leader arms: they hold, follow a policy, or control their followers.

An action is the followers': six joints and a gripper from 0 to 1, for each side.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.aloha import joint_names
from robotstack.core.clock import SystemClock
from robotstack.core.cues import notify_soon
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError, notify
from robotstack.core.robot import Observation, Robot
from robotstack.core.takeover import Operator
from robotstack.hardware.arm import GRIPPER, ArmGroup, ArmState, Part
from robotstack.hardware.config import RigConfig
from robotstack.hardware.guard import BLOCKED_LEAD
from robotstack.hardware.pacing import Clutch, Rejoin, SupervisedTicker
from robotstack.hardware.readings import FalseReading

RESISTED_AFTER = 0.2
"""Seconds for which a joint may strain towards its goal before it gives way."""
_FREE_LAG = 0.1  # seconds by which a free joint trails its goal, at most
_STRAINING = 600.0
"""Milliamperes. A stalled motor draws more at `BLOCKED_LEAD`, and one that only reads falsely does not."""
_SETTLE_AFTER_MOVE, _SETTLE_BEFORE_RELEASE = 0.2, 0.1  # seconds
_HALF_OPEN, _SQUEEZED = 0.5, 0.2
_MAX_START_GAP = 0.35  # radians between a leader and its follower
_STILL_GRIP = 0.25  # of a gripper's travel, in a second


class Following:
    """This class limits every goal of the leaders, as leaders x 7 angles in radians.

    A person's hands are on the leaders, so one that meets resistance stops where it is.
    """

    def __init__(self, rig: RigConfig) -> None:
        arms = [arm.hardware for arm in rig.named("leader").values()]
        self._low = np.array([[*arm.low, -np.inf] for arm in arms])
        self._high = np.array([[*arm.high, np.inf] for arm in arms])
        self._limits, self._period = rig.limits, 1 / rig.rate_hz
        self._rejoin = Rejoin.of_arms(rig)
        self.start(np.zeros_like(self._low))

    def start(self, goal: np.ndarray) -> None:
        """Go on from the goal that the leaders are holding, slowly until they have caught up."""
        self.goal = goal.copy()
        self.resisted = np.zeros(goal.shape, bool)
        """The joints that have given way since."""
        self.arrived = False
        """Whether the last goal was the target, but for the joints that have stopped."""
        self._strained_for = np.zeros_like(goal)
        self._rejoin.active = True

    def step(self, target: np.ndarray, measured: ArmState) -> np.ndarray:
        """Return the next goal on the way to the target."""
        resisted = self._resisted(measured)
        self.resisted |= resisted
        self.goal = np.where(_with_their_arms(resisted), measured.position, self.goal)
        target = np.where(_with_their_arms(self.resisted), self.goal, target).clip(self._low, self._high)
        reach = self._limits.speed * self._period
        self.goal = self._rejoin.limit(self.goal, target).clip(self.goal - reach, self.goal + reach)
        self.arrived = np.array_equal(self.goal, target)
        return self.goal

    def _resisted(self, measured: ArmState) -> np.ndarray:
        error = self.goal - measured.position
        approach = np.maximum(measured.velocity * np.sign(error), 0)
        straining = np.abs(measured.effort) > _STRAINING
        straining &= np.abs(error) > BLOCKED_LEAD + _FREE_LAG * approach
        self._strained_for = np.where(straining, self._strained_for + self._period, 0.0)
        return (self._strained_for > RESISTED_AFTER) | (straining & (np.abs(error) > self._limits.lead))


def _with_their_arms(joints: np.ndarray) -> np.ndarray:
    """One joint stops its whole arm. A gripper stops alone, since fingers rest in it."""
    return joints | joints[:, :GRIPPER].any(axis=1, keepdims=True)


class Leaders:
    def __init__(self, rig: RigConfig, clock: SystemClock, ticker: SupervisedTicker) -> None:
        self.joint_names, self._clock, self._ticker = joint_names(rig.sides), clock, ticker
        self._group = ArmGroup("leader", rig, clock)
        self._following = Following(rig)
        self._unread: tuple[float, ArmState] | None = None
        self._in_hand = self._asked = False
        # Switching torque takes several ticks, which are spent waiting for the buses.
        self._switcher = ThreadPoolExecutor(1)
        self._switches: list[Future[object]] = []

    @property
    def switching(self) -> bool:
        """Return whether a `hold` or a `release` is still under way. One that has failed raises here."""
        while self._switches and self._switches[0].done():
            self._switches.pop(0).result()
        return bool(self._switches)

    @property
    def resisted(self) -> list[str]:
        """Return the joints that met resistance, and so stopped their leaders."""
        joints = np.array(self.joint_names).reshape(-1, 7)[:, :GRIPPER]
        return joints[self._following.resisted[:, :GRIPPER]].tolist()

    def request(self) -> None:
        """Ask for the leaders' state, which the rig collects after it has waited for the followers."""
        self._asked = not self.switching
        if self._asked:
            self._group.request()

    def collect(self) -> None:
        if self._asked:
            state = self._group.collect()
            self._unread = (self._clock.now(), state)

    def read(self) -> np.ndarray:
        """Return where the leaders are. That costs nothing straight after `Rig.observe`, which reads them."""
        return self._group.to_action(self._measure().position)

    def move_to(self, action: ArrayLike) -> None:
        """Turn torque on, and go there slowly."""
        target = self._group.to_angles(np.asarray(action, float))
        for pose, arm in zip(target, self._group.arms, strict=True):
            pose[:GRIPPER] = pose[:GRIPPER].clip(arm.config.hardware.low, arm.config.hardware.high)
        self.hold()
        self._travel(target)

    def follow(self, action: np.ndarray) -> bool:
        """Send one tick's goal to leaders that hold, and return whether they are as near as they will get."""
        measured = self._measure()
        self._group.command(self._following.step(self._group.to_angles(action), measured))
        return self._following.arrived

    def follow_afresh(self) -> None:
        """Have a leader that met resistance try again, slowly."""
        if not self.switching:
            self._following.start(self._following.goal)

    def hold(self, part: Part = "all", *, wait: bool = True) -> None:
        """Turn torque on, where the leaders are. Without `wait`, `switching` tells when it is done."""
        self._switch(self._engage, part, wait)

    def release(self, part: Part = "all", *, wait: bool = True) -> None:
        """Turn torque off, for the operator who holds them."""
        self._switch(self._release, part, wait)

    def park(self) -> None:
        self.hold()
        for target in self._group.way_to_rest(self._following.goal):
            self._travel(target)
        self._group.release_at_rest()

    def catch(self) -> None:
        """Have leaders that were released in the air hold again after a fault, so the operator can let go."""
        while self._switches:
            self._switches.pop(0).exception()  # waits for it
        faulty = []
        for arm in self._group.arms if self._in_hand else ():
            try:
                if not arm.known_to_rest():
                    arm.engage("joints")
            except FalseReading:
                pass  # `engage` has fallen back on the last true one
            except RobotstackError:
                faulty.append(arm)
        for arm in faulty:  # last, since it may not answer; its other motors may still hold it
            with suppress(RobotstackError):
                arm.hold_unchecked()
        self._in_hand = False

    def close(self) -> None:
        try:
            self.catch()
        finally:
            self._switcher.shutdown()
            self._group.close()

    def _switch(self, switch: Callable[[Part], None], part: Part, wait: bool) -> None:
        self._unread = None
        self._switches.append(self._switcher.submit(switch, part))
        if wait:
            self._finish_switching()

    def _finish_switching(self) -> None:
        while self.switching:
            self._switches[0].exception()

    def _engage(self, part: Part) -> None:
        self._following.start(self._group.engage(part))
        if part != "gripper":
            self._in_hand = False

    def _release(self, part: Part) -> None:
        if part != "gripper":
            self._in_hand = True
        for arm in self._group.arms:
            arm.release(part)
            if part != "gripper" and arm.config.gravity_compensation:
                arm.compensate_gravity()

    def _measure(self) -> ArmState:
        self._finish_switching()
        unread, self._unread = self._unread, None
        if unread and self._clock.now() - unread[0] < self._ticker.period:
            return unread[1]
        return self._group.read()

    def _travel(self, target: np.ndarray) -> None:
        self._ticker.begin_motion()
        self._ticker.restart()
        for goal in self._group.slow_path(self._following.goal, target):
            self._ticker.before_goal()
            self._group.command(self._following.step(goal, self._group.read()))
            self._ticker.wait()
        self._clock.sleep(_SETTLE_AFTER_MOVE)
        self._ticker.begin_motion()


class LeaderArms(Controller):
    def __init__(self, leaders: Leaders, start_action: np.ndarray, wait_a_tick: Callable[[], None]) -> None:
        self._leaders, self._wait_a_tick = leaders, wait_a_tick
        self._start = start_action.reshape(-1, 7).copy()
        self._start[:, GRIPPER] = _HALF_OPEN

    def reset(self) -> None:
        """Have the leaders join the followers, and wait there for a squeeze."""
        self._leaders.move_to(self._start.ravel())
        self._leaders.release("gripper")
        notify("Take the leaders, and squeeze their grippers to start. q quits.")
        while True:
            self._wait_a_tick()
            pose = self._leaders.read().reshape(-1, 7)
            self._require_near(pose)
            if (pose[:, GRIPPER] < _SQUEEZED).all():
                break
        self._leaders.release()

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return self._leaders.read()

    def finish(self) -> None:
        self._leaders.hold()

    def abort(self) -> None:
        self._leaders.catch()

    def _require_near(self, pose: np.ndarray) -> None:
        gaps = np.abs(pose - self._start)
        gaps[:, GRIPPER] = 0
        if gaps.max() > _MAX_START_GAP:
            raise RobotstackError(
                f"The leader's {self._leaders.joint_names[gaps.argmax()]} is {gaps.max():.2f} rad from the "
                "follower's, so the followers stay where they are. Let the leaders reach the start pose "
                "before you take them, and repeat the command."
            )


class LeaderOperator(Operator):
    """The leaders follow a policy's arms, and are released only into hands that squeeze them."""

    needs_key = True

    def __init__(self, rig: Robot, leaders: Leaders, followers_goal: Callable[[], np.ndarray]) -> None:
        """`followers_goal` is the last action that the guard let through."""
        self._leaders, self._followers_goal, self._rate_hz = leaders, followers_goal, rig.spec.rate_hz
        self._told = False  # of a leader that is held

    def reset(self) -> None:
        self._told = False
        self._leaders.move_to(self._followers_goal())

    def watch(self, observation: Observation, step: int) -> None:
        self._follow(self._followers_goal())

    def take_control(self, action: np.ndarray | None) -> None:
        self._actions = self._drive(self._followers_goal())

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        return next(self._actions)

    def hand_back(self) -> None:
        self._told = False
        self._leaders.hold(wait=False)

    def finish(self) -> None:
        self._leaders.hold()

    def abort(self) -> None:
        self._leaders.catch()

    def _drive(self, standing: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each tick's action. The followers stand until the leaders are in the operator's hands."""
        self.awaiting_operator = True
        for _ in self._hand_over(standing):
            yield standing
        self.awaiting_operator = False
        clutch = Clutch(standing, self._leaders.read())
        yield standing
        while True:
            yield clutch.action(self._leaders.read())

    def _hand_over(self, standing: np.ndarray) -> Iterator[None]:
        """Release the leaders into the operator's hands. Each yield waits a tick."""
        leaders, grippers, offered = self._leaders, slice(GRIPPER, None, 7), standing.copy()
        offered[grippers] = np.maximum(offered[grippers], _HALF_OPEN)  # so that only a hand can close them
        leaders.follow_afresh()
        while not self._follow(offered):
            yield
        for _ in range(round(_SETTLE_BEFORE_RELEASE * self._rate_hz)):
            yield
            self._follow(offered)
        leaders.release("gripper", wait=False)
        while leaders.switching:
            yield
        grip = leaders.read()[grippers]
        before = np.full_like(grip, np.inf)
        # The squeeze has to be over, or the rest of it would close the followers' grippers.
        while (grip >= _SQUEEZED).any() or (np.abs(grip - before) * self._rate_hz > _STILL_GRIP).any():
            yield
            before, grip = grip, leaders.read()[grippers]
        leaders.release(wait=False)
        while leaders.switching:
            yield

    def _follow(self, action: np.ndarray) -> bool:
        if self._leaders.switching:
            return False
        arrived = self._leaders.follow(action)
        if (resisted := self._leaders.resisted) and not self._told:
            self._told = True
            notify_soon(f"A leader is held or blocked at {resisted[0]}, so it has stopped following.")
        return arrived
