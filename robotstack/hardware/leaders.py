"""The leader arms. Poses are the followers' actions: six joints and a gripper from 0 to 1, for each side."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.hardware.arm import GRIPPER, Arm, ArmState, Part, at_rest
from robotstack.hardware.config import RigConfig
from robotstack.hardware.following import Following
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
        self._following = Following(rig)
        self._unread: tuple[float, ArmState] | None = None
        self._in_hand = self._asked = False
        # Switching torque takes several ticks, which are spent waiting for the buses.
        self._switcher = ThreadPoolExecutor(1)
        self._switches: list[Future[object]] = []

    @property
    def retries(self) -> int:
        return self._group.retries

    @property
    def switching(self) -> bool:
        """Whether a `hold` or a `release` is still under way. One that has failed raises here."""
        while self._switches and self._switches[0].done():
            self._switches.pop(0).result()
        return bool(self._switches)

    @property
    def resisted(self) -> list[str]:
        """The joints that met resistance, and so stopped their leaders."""
        joints = np.array(self._spec.joint_names).reshape(-1, 7)[:, :GRIPPER]
        return joints[self._following.resisted[:, :GRIPPER]].tolist()

    def request(self) -> None:
        """With `collect`, how the rig reads the leaders while it waits for the followers."""
        self._asked = not self.switching
        if self._asked:
            self._group.request()

    def collect(self) -> None:
        if self._asked:
            state = self._group.collect()
            self._unread = (self._clock.now(), state)

    def read(self) -> np.ndarray:
        """Where the leaders are. Straight after `Rig.observe`, which reads them too, it costs nothing."""
        return self._group.to_action(self._measure().position)

    def move_to(self, action: ArrayLike) -> None:
        """Turn torque on, and go there slowly."""
        target = self._group.to_angles(self._spec.checked_action(action))
        for pose, arm in zip(target, self._group.arms, strict=True):
            pose[:GRIPPER] = pose[:GRIPPER].clip(arm.config.hardware.low, arm.config.hardware.high)
        self.hold()
        self._travel(target)

    def follow(self, action: np.ndarray) -> bool:
        """One tick's goal for leaders that hold. Returns whether they are as near as they will get."""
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
        """After a fault: leaders that were released in the air hold again, so the operator can let go."""
        while self._switches:
            self._switches.pop(0).exception()  # waits for it
        faulty = []
        for arm in self._group.arms if self._in_hand else ():
            try:
                if not _known_to_rest(arm):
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
        self._supervision.begin_motion()
        self._ticker.restart()
        for goal in self._group.slow_path(self._following.goal, target):
            self._supervision.before_goal()
            self._group.command(self._following.step(goal, self._group.read()))
            self._ticker.wait()
        self._clock.sleep(_SETTLE_SECONDS)
        self._supervision.begin_motion()


def _known_to_rest(arm: Arm) -> bool:
    try:
        return at_rest(arm.config, arm.read().position)
    except FalseReading:
        return False
