"""This module drives the followers, or the leaders, together. Arrays in radians are arms x 7."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.hardware.arm import GRIPPER, ArmState, Part, at_rest, open_arm
from robotstack.hardware.config import RigConfig
from robotstack.hardware.gripper import Gripper
from robotstack.hardware.models import Role


class ArmGroup:
    def __init__(self, role: Role, rig: RigConfig, clock: SystemClock) -> None:
        self._rig = rig
        self.grippers = [Gripper(name, rig) for name in rig.named(role)]
        with ExitStack() as stack:
            self.arms = [stack.enter_context(closing(open_arm(name, rig, clock))) for name in rig.named(role)]
            for gripper, pose in zip(self.grippers, self.read().position, strict=True):
                gripper.check(pose[GRIPPER])
            self._stack = stack.pop_all()

    def request(self) -> None:
        for arm in self.arms:
            arm.request()

    def collect(self) -> ArmState:
        return ArmState(*np.array([arm.collect() for arm in self.arms]).swapaxes(0, 1))

    def read(self) -> ArmState:
        self.request()
        return self.collect()

    def engage(self, part: Part = "all") -> np.ndarray:
        """Engage all at once, so that no arm is left limp while another fails or does not answer."""
        with ThreadPoolExecutor(len(self.arms)) as threads:
            engaged = [threads.submit(arm.engage, part) for arm in self.arms]
        return np.array([goal.result() for goal in engaged])

    def command(self, goal: np.ndarray) -> None:
        for arm, pose in zip(self.arms, goal, strict=True):
            arm.command(pose)

    def to_angles(self, action: np.ndarray) -> np.ndarray:
        angles = action.reshape(-1, 7).copy()
        angles[:, GRIPPER] = [g.angle(v) for g, v in zip(self.grippers, angles[:, GRIPPER], strict=True)]
        return angles

    def to_action(self, angles: np.ndarray) -> np.ndarray:
        action = angles.copy()
        action[:, GRIPPER] = [g.action(v) for g, v in zip(self.grippers, angles[:, GRIPPER], strict=True)]
        return action.ravel()

    def slow_path(self, start: np.ndarray, end: np.ndarray) -> Iterator[np.ndarray]:
        """Yield a goal for each tick, along a straight line in joint space that starts and stops gently."""
        limits = self._rig.limits
        speeds = np.array([min(limits.slow_speed, 0.8 * limits.speed)] * GRIPPER + [0.8 * limits.speed])
        ticks = math.ceil((np.abs(end - start) / speeds).max() * math.pi / 2 * self._rig.rate_hz)
        for tick in range(1, ticks):
            yield start + (end - start) * (1 - math.cos(math.pi * tick / ticks)) / 2
        yield end

    def way_to_rest(self, standing: np.ndarray) -> list[np.ndarray]:
        """Return waypoints that lift an arm clear of the scene by the start pose, unless it is folded."""
        lifted, via, rest = standing.copy(), standing.copy(), standing.copy()
        for index, arm in enumerate(self.arms):
            rest[index, :GRIPPER] = arm.config.rest_pose
            if not at_rest(arm.config, standing[index]):
                lifted[index, :GRIPPER] = self._rig.start
                via[index, :GRIPPER] = arm.config.rest_via or self._rig.start
        return [lifted, rest] if np.array_equal(lifted, via) else [lifted, via, rest]

    def release_at_rest(self) -> None:
        for arm, position in zip(self.arms, self.read().position, strict=True):
            if not at_rest(arm.config, position):
                raise RobotstackError(
                    f"{arm.name} did not reach its rest pose, so it keeps its torque. Clear its way and "
                    "park again, or support it and run `robotstack rig park --release`."
                )
        for arm in self.arms:
            arm.release()

    def close(self) -> None:
        self._stack.close()
