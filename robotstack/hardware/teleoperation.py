"""The leader arms as a controller of their followers."""

from collections.abc import Callable

import numpy as np

from robotstack.core.controller import Controller
from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify
from robotstack.core.robot import Observation, Robot
from robotstack.hardware.arm import GRIPPER
from robotstack.hardware.leaders import Leaders

_HALF_OPEN, _SQUEEZED = 0.5, 0.2
_MAX_START_GAP = 0.35  # radians between a leader and its follower


class LeaderArms(Controller):
    def __init__(
        self, rig: Robot, leaders: Leaders, start_action: np.ndarray, wait_a_tick: Callable[[], None]
    ) -> None:
        self._rig, self._leaders, self._wait_a_tick = rig, leaders, wait_a_tick
        self._start = start_action.reshape(-1, 7).copy()
        self._start[:, GRIPPER] = _HALF_OPEN

    def reset(self) -> None:
        """The opening ceremony: the leaders join the followers, and wait there for a squeeze."""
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

    def _require_near(self, pose: np.ndarray) -> None:
        gaps = np.abs(pose - self._start)
        gaps[:, GRIPPER] = 0
        if gaps.max() > _MAX_START_GAP:
            raise RobotstackError(
                f"The leader's {self._rig.spec.joint_names[gaps.argmax()]} is {gaps.max():.2f} rad from the "
                "follower's, so the followers stay where they are. Let the leaders reach the start pose "
                "before you take them, and repeat the command."
            )
