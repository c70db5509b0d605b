"""This module drives arms, whatever their driver. Arrays hold six joints, then the gripper's horn."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pkgutil import resolve_name
from typing import Literal

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError
from robotstack.hardware.config import ArmConfig, RigConfig
from robotstack.hardware.gripper import Gripper
from robotstack.hardware.models import Role
from robotstack.hardware.readings import ArmState, FalseReading, Reading, ReadingCheck

Part = Literal["all", "joints", "gripper"]
GRIPPER = 6
PARTS: dict[Part, slice] = {"all": slice(None), "joints": slice(GRIPPER), "gripper": slice(GRIPPER, None)}
REST_TOLERANCE = 0.25
"""Radians. The kits' rest poses differ by 0.2."""
_RECENT = 3.0  # seconds for which a leader's last true reading is a better goal than none

_DRIVERS = {
    "dynamixel": "robotstack.hardware.dynamixel.arm:DynamixelArm",
    "interbotix": "robotstack.hardware.interbotix:InterbotixArm",
}


class Arm(ABC):
    """An arm lets no reading out, or become a goal, unchecked. A driver supplies the abstract methods.

    Building one checks the arm, and neither moves nor releases it.
    """

    def __init__(self, name: str, rig: RigConfig, clock: SystemClock) -> None:
        self.name, self.config = name, rig.arms[name]
        self._rig, self._clock = rig, clock
        self._readings = ReadingCheck(name, self.config)
        self._powered = np.zeros(GRIPPER + 1, bool)  # by this connection
        self._goal = np.zeros(GRIPPER + 1)

    @classmethod
    @abstractmethod
    def force_release(cls, name: str, rig: RigConfig, clock: SystemClock) -> None:
        """Let an arm go where it is, and restart motors that have shut down. Somebody must be holding it."""

    def request(self) -> None:  # noqa: B027 (a ROS node publishes unasked)
        """Ask for the state without waiting, so that several arms can answer at once."""

    def collect(self) -> ArmState:
        """Return the answer to `request`. A motor that is silent, shut down or reads falsely is an error."""
        reading = self._receive()
        if not self._readings.check(reading):
            self.request()
            first, reading = reading, self._receive()
            self._readings.confirm(first, reading)
        self._readings.trust(reading)
        return reading.state

    def read(self) -> ArmState:
        self.request()
        return self.collect()

    def known_to_rest(self) -> bool:
        try:
            return at_rest(self.config, self.read().position)
        except FalseReading:
            return False

    def engage(self, part: Part = "all") -> np.ndarray:
        """Turn torque on where it is off, without a jump. Returns the goal that the arm now holds."""
        self._prepare(part)
        try:
            position = self.read().position
        except FalseReading:
            if (last := self._last_in_the_air()) is not None:
                self._hold(part, last)
            raise
        return self._hold(part, position)

    def hold_unchecked(self) -> None:
        """Have the motors that still listen hold a released leader that cannot be engaged."""
        if (last := self._last_in_the_air()) is not None:
            self._power_on_unchecked(last)

    def command(self, goal: np.ndarray) -> None:
        self._send_goal(goal)
        self._note_goal(goal)

    def release(self, part: Part = "all") -> None:
        """Turn torque off. The arm falls unless it is at rest or somebody holds it."""
        self._power_off(part)
        self._powered[PARTS[part]] = False
        self._note_goal(self._goal)

    def compensate_gravity(self) -> None:  # noqa: B027 (a rig file allows it only with a driver that has it)
        """Have a released leader carry its own weight, until it is engaged, released or closed."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect, and leave torque as it is."""

    @abstractmethod
    def _receive(self) -> Reading: ...

    @abstractmethod
    def _prepare(self, part: Part) -> None:
        """Put the motors' modes right, or refuse, before torque comes on."""

    @abstractmethod
    def _power_on(self, part: Part, position: np.ndarray) -> np.ndarray:
        """Have limp joints hold this position under the motors' own speed limit. Returns all goals."""

    @abstractmethod
    def _send_goal(self, goal: np.ndarray) -> None: ...

    @abstractmethod
    def _power_off(self, part: Part) -> None: ...

    @abstractmethod
    def _power_on_unchecked(self, position: np.ndarray) -> None:
        """Have limp joints hold this position, without an answer from every motor."""

    def _last_in_the_air(self) -> np.ndarray | None:
        """Return where a leader was just now, if that is in a hand that may be about to let go of it."""
        last = self._readings.trusted
        if last is None or self._clock.now() - last.latest > _RECENT or self.config.role != "leader":
            return None
        return None if at_rest(self.config, last.state.position) else last.state.position

    def _hold(self, part: Part, position: np.ndarray) -> np.ndarray:
        goal = self._power_on(part, position)
        self._powered[PARTS[part]] = True
        self._note_goal(goal)
        return goal

    def _note_goal(self, goal: np.ndarray) -> None:
        self._goal = goal.copy()
        pairs = zip(goal.tolist(), self._powered.tolist(), strict=True)
        self._readings.note_goals([angle if powered else None for angle, powered in pairs])


def driver_of(rig: RigConfig) -> type[Arm]:
    return resolve_name(_DRIVERS[rig.driver])


def open_arm(name: str, rig: RigConfig, clock: SystemClock) -> Arm:
    return driver_of(rig)(name, rig, clock)


def at_rest(config: ArmConfig, position: np.ndarray) -> bool:
    """Return whether the shoulder and the elbow, which carry the weight, are folded."""
    return bool(np.abs(position[1:3] - config.rest_pose[1:3]).max() < REST_TOLERANCE)


class ArmGroup:
    """A group drives the followers, or the leaders, together. Its arrays in radians are arms x 7."""

    def __init__(self, role: Role, rig: RigConfig, clock: SystemClock) -> None:
        self._rig = rig
        self.grippers = [Gripper(name, rig) for name in rig.named(role)]
        with ExitStack() as stack:
            self.arms = [stack.enter_context(closing(open_arm(name, rig, clock))) for name in rig.named(role)]
            for gripper, pose in zip(self.grippers, self.read().position, strict=True):
                gripper.check(pose[GRIPPER])
            self.close = stack.pop_all().close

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
