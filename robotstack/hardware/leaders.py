"""The leader arms. Poses are the followers' actions: six joints and a gripper from 0 to 1, for each side."""

from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.hardware.arm import GRIPPER, Arm, Part, at_rest
from robotstack.hardware.config import RigConfig
from robotstack.hardware.group import ArmGroup
from robotstack.hardware.readings import FalseReading
from robotstack.hardware.supervision import Supervision
from robotstack.hardware.ticker import Ticker

_SETTLE_SECONDS = 0.2


class Leaders:
    def __init__(
        self, rig: RigConfig, spec: RobotSpec, clock: SystemClock, supervision: Supervision | None = None
    ) -> None:
        if not rig.named("leader"):
            raise RobotstackError(
                "This rig has no leader arms. Add them to its file, or choose another operator."
            )
        self._spec, self._clock = spec, clock
        self._ticker = Ticker(rig.rate_hz, clock)
        self._supervision = supervision or Supervision(rig.rate_hz, clock)
        self._group = ArmGroup("leader", rig, clock)
        self._unread: tuple[float, np.ndarray] | None = None
        self._in_hand = False

    @property
    def retries(self) -> int:
        return self._group.retries

    def request(self) -> None:
        """With `collect`, how the rig reads the leaders while it waits for the followers."""
        self._group.request()

    def collect(self) -> None:
        position = self._group.collect().position
        self._unread = (self._clock.now(), position)

    def read(self) -> np.ndarray:
        """Where the leaders are. Straight after `Rig.observe`, which reads them too, it costs nothing."""
        unread, self._unread = self._unread, None
        if unread and self._clock.now() - unread[0] < self._ticker.period:
            return self._group.to_action(unread[1])
        return self._group.to_action(self._group.read().position)

    def move_to(self, action: ArrayLike) -> None:
        """Turn torque on, and go there slowly."""
        target = self._group.to_angles(self._spec.checked_action(action))
        for pose, arm in zip(target, self._group.arms, strict=True):
            pose[:GRIPPER] = pose[:GRIPPER].clip(arm.config.hardware.low, arm.config.hardware.high)
        self._travel(self._engage(), target)

    def hold(self, part: Part = "all") -> None:
        """Turn torque on, where the leaders are."""
        self._engage(part)

    def release(self, part: Part = "all") -> None:
        """Turn torque off, for the operator who holds them."""
        if part != "gripper":
            self._in_hand = True
        for arm in self._group.arms:
            arm.release(part)
            if part != "gripper" and arm.config.gravity_compensation:
                arm.compensate_gravity()

    def park(self) -> None:
        standing = self._engage()
        for target in self._group.way_to_rest(standing):
            self._travel(standing, target)
            standing = target
        self._group.release_at_rest()

    def close(self) -> None:
        """Leaders that were released in the air hold again, so that the operator can let go."""
        try:
            for arm in self._group.arms if self._in_hand else ():
                with suppress(RobotstackError):  # the fault that ended the run may be this arm's
                    if not _known_to_rest(arm):
                        arm.engage("joints")
        finally:
            self._in_hand = False
            self._group.close()

    def _engage(self, part: Part = "all") -> np.ndarray:
        goal = self._group.engage(part)
        if part != "gripper":
            self._in_hand = False
        self._unread = None
        return goal

    def _travel(self, start: np.ndarray, end: np.ndarray) -> None:
        self._supervision.begin_motion()
        self._ticker.restart()
        for goal in self._group.slow_path(start, end):
            self._supervision.before_goal()
            self._group.read()  # stops at a fault
            self._group.command(goal)
            self._ticker.wait()
        self._clock.sleep(_SETTLE_SECONDS)
        self._supervision.begin_motion()


def _known_to_rest(arm: Arm) -> bool:
    try:
        return at_rest(arm.config, arm.read().position)
    except FalseReading:
        return False
