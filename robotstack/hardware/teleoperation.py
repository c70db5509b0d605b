"""This module has the leaders control their followers, for a whole episode or in a policy's place."""

from collections.abc import Callable, Iterator

import numpy as np

from robotstack.core.controller import Controller
from robotstack.core.cues import notify_soon
from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify
from robotstack.core.robot import Observation, Robot
from robotstack.core.takeover import Operator
from robotstack.hardware.arm import GRIPPER
from robotstack.hardware.leaders import Leaders
from robotstack.hardware.pacing import Clutch

_HALF_OPEN, _SQUEEZED = 0.5, 0.2
_MAX_START_GAP = 0.35  # radians between a leader and its follower
_SETTLE_SECONDS = 0.1
_STILL_GRIP = 0.25  # of a gripper's travel, in a second


class LeaderArms(Controller):
    def __init__(
        self, rig: Robot, leaders: Leaders, start_action: np.ndarray, wait_a_tick: Callable[[], None]
    ) -> None:
        self._rig, self._leaders, self._wait_a_tick = rig, leaders, wait_a_tick
        self._start = start_action.reshape(-1, 7).copy()
        self._start[:, GRIPPER] = _HALF_OPEN

    def reset(self) -> None:
        """Have the leaders join the followers, and wait there for a squeeze."""
        self._leaders.move_to(self._start.ravel())
        self._leaders.release("gripper")
        notify("Take the leaders, and squeeze their grippers to start. q quits.")
        while True:
            self._wait_a_tick()
            self._rig.observe()  # stops at a fault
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
                f"The leader's {self._rig.spec.joint_names[gaps.argmax()]} is {gaps.max():.2f} rad from the "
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
        for _ in range(round(_SETTLE_SECONDS * self._rate_hz)):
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
