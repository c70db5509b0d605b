"""This module drives an arm through an Interbotix node in ROS 1 or 2. Its `port` is its name in ROS."""

from contextlib import closing, suppress
from typing import Any

import numpy as np

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError
from robotstack.hardware import registers as reg
from robotstack.hardware import ros
from robotstack.hardware.arm import GRIPPER, Arm, Part
from robotstack.hardware.config import RigConfig
from robotstack.hardware.readings import ArmState, Reading

STALE_AFTER = 0.2
"""Seconds without a new joint state, which the node publishes at 100 Hz."""
_MESSAGE_AGE = 0.02  # seconds from the bus to the bridge
_TARGETS = {
    "all": ("group", "all"),
    "joints": ("group", "arm"),
    "gripper": ("single", "gripper"),
    "wrist_rotate": ("single", "wrist_rotate"),
}
_GRIPPER_MODES = {"follower": "current_based_position", "leader": "position"}
_MAX_SAG = 0.2  # radians
_MAX_SHIFT = 0.1  # radians between a gripper's published angle and its motor's own
# The node publishes no hardware errors. A motor has shut down if it is this many radians from its goal,
# and draws under this many mA, for this many seconds.
_LIMP_ERROR, _LIMP_CURRENT, _LIMP_SECONDS = 0.2, 15.0, 0.5


class InterbotixArm(Arm):
    """The node owns the bus, so it sets the shadows up, and retries.

    Modes and profiles are written once, so that a leader is handed back with a single call.
    """

    def __init__(self, name: str, rig: RigConfig, clock: SystemClock) -> None:
        super().__init__(name, rig, clock)
        self._bridge = ros.Bridge(name, self.config.port, ros.Deadlines(state=STALE_AFTER))
        self._set_up: set[Part] = set()
        self._idle_since = np.full(GRIPPER + 1, np.inf)

    @classmethod
    def force_release(cls, name: str, rig: RigConfig, clock: SystemClock) -> None:
        with closing(cls(name, rig, clock)) as arm:
            arm.release()
            arm._call("reboot_motors", "all", enable=False, smart_reboot=True)

    def collect(self) -> ArmState:
        state = super().collect()
        if self.config.role == "follower":
            self._notice_shutdown(state)
        return state

    def close(self) -> None:
        """The node goes on holding the arm."""
        self._bridge.close()

    def _receive(self) -> Reading:
        message, now, count = self._joint_state(), self._clock.now(), GRIPPER + 1
        values = [getattr(message, key)[:count] for key in ArmState._fields]
        if tuple(message.name[:count]) != ARM_JOINTS or any(len(each) != count for each in values):
            raise RobotstackError(
                f"The node in the namespace {self.config.port} does not publish the position, velocity and "
                f"effort of {', '.join(ARM_JOINTS)}, in that order. Launch {self.name} as a real "
                f"{self.config.model}, or correct its port in the rig file."
            )
        return Reading(ArmState(*np.array(values, float)), now - message.age - _MESSAGE_AGE, now)

    def _prepare(self, part: Part) -> None:
        self._joint_state(fresh=True)  # a node that has just hung shows here sooner than in a call
        if part != "gripper" and "joints" not in self._set_up:
            self._set_joints_up(may_lose_torque=not self._powered[0] and self.known_to_rest())
        if part != "joints" and self.config.role == "follower":
            self._restart_failed_gripper()
        if part != "joints" and "gripper" not in self._set_up:
            self._set_gripper_up()

    def _power_on(self, part: Part, position: np.ndarray) -> np.ndarray:
        holding = self._powered & (np.abs(self._goal - position) < [*[_MAX_SAG] * GRIPPER, np.inf])
        goal = np.where(holding, self._goal, position)
        goal[:GRIPPER] = goal[:GRIPPER].clip(self.config.hardware.low, self.config.hardware.high)
        self._send_goal(goal, part)  # before torque, in case a motor would head for an old goal
        self._call("torque_enable", part, enable=True)
        self._send_goal(goal, part)
        self._idle_since[:] = np.inf
        return goal

    def _power_on_unchecked(self, position: np.ndarray) -> None:
        """A node that only stalled gets one call's time to come back. A dead one is sent no goal."""
        if "joints" not in self._set_up:
            self._set_joints_up(may_lose_torque=False)
        with suppress(RobotstackError):
            position = self.read().position
        self._hold("joints", position)

    def _send_goal(self, goal: np.ndarray, part: Part = "all") -> None:
        if part != "gripper":
            joints = goal[:GRIPPER].clip(self.config.hardware.low, self.config.hardware.high)
            self._bridge.publish("commands/joint_group", name="arm", cmd=joints.tolist())
        if part != "joints":
            self._bridge.publish("commands/joint_single", name="gripper", cmd=float(goal[GRIPPER]))

    def _power_off(self, part: Part) -> None:
        self._joint_state(fresh=True)  # or a frozen node would let go when it wakes, and nobody holds the arm
        self._call("torque_enable", part, enable=False)

    def _set_joints_up(self, may_lose_torque: bool) -> None:
        """Setting a mode cuts the torque for a moment, which only a gripper or a folded arm can bear."""
        if may_lose_torque:
            self._set_mode("joints", "position")
        mode, profile = self._mode("joints")
        if mode != "position":
            raise RobotstackError(
                f"{self.name} is in {mode} mode, and changing that would let it fall. Support the arm, "
                "run `robotstack rig park --release`, and fold it to rest by hand."
            )
        self._limit_speed("joints", "wrist_rotate", time_based=profile == "time")
        self._set_up.add("joints")

    def _set_gripper_up(self) -> None:
        """Set the gripper up. One that is right already keeps its torque, and so its grip."""
        self._refuse_shifted_gripper()  # which reads first, so that nothing changes during a bus fault
        mode = _GRIPPER_MODES[self.config.role]
        limit = round(self._rig.limits.gripper_current / reg.CURRENT_UNIT)
        wrong_limit = self.config.role == "follower" and self._gripper_register("Current_Limit") != limit
        if wrong_limit:
            self._call("torque_enable", "gripper", enable=False)  # the limit is in the EEPROM
            self._call("set_motor_registers", "gripper", reg="Current_Limit", value=limit)
        if wrong_limit or self._mode("gripper") != (mode, "velocity"):
            self._set_mode("gripper", mode)
        self._limit_speed("gripper", "gripper")
        self._set_up.add("gripper")

    def _refuse_shifted_gripper(self) -> None:
        """A ROS 2 node that calibrates a gripper shifts the angles that it publishes, but not its goals."""
        before = self.read().position[GRIPPER]
        ticks = self._gripper_register("Present_Position")
        low, high = sorted([before, self.read().position[GRIPPER]])  # a hand may be moving it
        if ticks is not None and not low - _MAX_SHIFT < reg.to_radians(ticks) < high + _MAX_SHIFT:
            raise RobotstackError(
                f"The node of {self.name} publishes {before:.2f} rad for a gripper whose motor is at "
                f"{reg.to_radians(ticks):.2f}, so goals would miss. Set `calibrate: false` for the gripper "
                "in the node's motor config, park the arm, and start the node again."
            )

    def _restart_failed_gripper(self) -> None:
        """A motor in error fails its reads too, so a failed read is repeated before it counts."""
        self.read()  # so that a bus fault does not pass for one
        if all(self._gripper_register("Hardware_Error_Status") != 0 for _ in range(2)):
            self._set_up.discard("gripper")
            self._powered[GRIPPER] = False
            self._call("reboot_motors", "gripper", enable=False, smart_reboot=False)

    def _set_mode(self, part: Part, mode: str) -> None:
        profile = {"profile_type": "velocity", "profile_velocity": self._profile(), "profile_acceleration": 0}
        self._call("set_operating_modes", part, mode=mode, **profile)

    def _limit_speed(self, part: Part, fast_motor: str, time_based: bool = False) -> None:
        self._call("set_motor_registers", part, reg="Profile_Acceleration", value=0)
        self._call("set_motor_registers", part, reg="Profile_Velocity", value=self._profile(time_based))
        if self.config.role == "follower":
            pwm = reg.hand_pwm(self._rig.limits.speed)
            self._call("set_motor_registers", fast_motor, reg="Goal_PWM", value=pwm)

    def _profile(self, time_based: bool = False) -> int:
        speed = min(self._rig.limits.speed, np.pi)  # the vendor's Velocity Limit
        return reg.profile_velocity(speed, self._rig.rate_hz, time_based)

    def _mode(self, part: Part) -> tuple[str, str]:
        info = self._call("get_robot_info", part, wanted=["mode", "profile_type"])
        return info["mode"], info["profile_type"]

    def _gripper_register(self, register: str) -> int | None:
        values = self._call("get_motor_registers", "gripper", reg=register, wanted=["values"])["values"]
        return values[0] if values else None

    def _call(self, service: str, target: str, **fields: Any) -> dict[str, Any]:
        cmd_type, name = _TARGETS[target]
        try:
            return self._bridge.call(service, cmd_type=cmd_type, name=name, **fields)
        except RobotstackError:
            self._set_up.clear()
            raise

    def _joint_state(self, fresh: bool = False) -> ros.JointState:
        try:
            return self._bridge.state(fresh)
        except RobotstackError:
            self._set_up.clear()  # a node that is restarted goes back to its launch file's modes
            raise

    def _notice_shutdown(self, state: ArmState) -> None:
        idle = (np.abs(self._goal - state.position) > _LIMP_ERROR) & (np.abs(state.effort) < _LIMP_CURRENT)
        now = self._clock.now()
        self._idle_since = np.where(idle & self._powered, np.minimum(self._idle_since, now), np.inf)
        joint = int(self._idle_since.argmin())
        if now - self._idle_since[joint] <= _LIMP_SECONDS:
            return
        fix = "Remove the cause, support the arm, and run `robotstack rig park --release` to restart it."
        if joint == GRIPPER:
            self._powered[GRIPPER] = False
            fix = "Repeat the command, which restarts it. If this recurs, lower limits.gripper_current."
        raise RobotstackError(
            f"{self.name}'s {ARM_JOINTS[joint]} does not pull towards its goal, so it has shut down, "
            f"probably from an overload. {fix}"
        )
