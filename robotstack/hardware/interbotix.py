"""An arm behind a running Interbotix node, in ROS 1 or ROS 2. The rig file's port is its name in ROS."""

import numpy as np

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.hardware import ros
from robotstack.hardware.arm import GRIPPER, Arm, Part, at_rest
from robotstack.hardware.config import RigConfig
from robotstack.hardware.dynamixel import registers as reg
from robotstack.hardware.readings import ArmState, Reading

STALE_AFTER = 0.2
"""Seconds without a new joint state, which the node publishes at 100 Hz."""
_MESSAGE_AGE = 0.02  # seconds from the bus to this process
_JOINTS, _GRIPPER = ("group", "arm"), ("single", "gripper")
_TARGETS = {"joints": [_JOINTS], "gripper": [_GRIPPER], "all": [_JOINTS, _GRIPPER]}
_MAX_SAG = 0.2  # radians
# The node publishes no hardware errors. A motor has shut down if it is this many radians from its goal,
# and draws under this many mA, for this many seconds.
_LIMP_ERROR, _LIMP_CURRENT, _LIMP_SECONDS = 0.2, 15.0, 0.5


class InterbotixArm(Arm):
    """The node owns the bus, so it sets the shadows up, and retries."""

    def __init__(self, name: str, rig: RigConfig, clock: SystemClock) -> None:
        super().__init__(name, rig, clock)
        self._connection = ros.connect(name, rig)
        self._bot, self._core = self._connection.bot, self._connection.core
        self._message, self._received_at = None, clock.now()
        self._idle_since = np.full(GRIPPER + 1, np.inf)
        self._gripper_mode_set = False

    def request(self) -> None:
        """The node publishes unasked."""

    def close(self) -> None:
        """The node goes on holding the arm."""

    def restart_failed_motors(self) -> None:
        self._core.robot_reboot_motors("group", "all", enable=False, smart_reboot=True)

    def _receive(self) -> Reading:
        message, now = self._core.joint_states, self._clock.now()
        if message is not self._message:
            self._message, self._received_at = message, now
        elif now - self._received_at > STALE_AFTER:
            raise RobotstackError(
                f"{self.name} ({self.config.port} in ROS) has stopped publishing its joint state. "
                "Arms that have power hold their pose. Check its node and its USB cable."
            )
        state = ArmState(*(np.array(getattr(message, key)[: GRIPPER + 1], float) for key in ArmState._fields))
        return Reading(state, self._received_at - _MESSAGE_AGE, now)

    def collect(self) -> ArmState:
        state = super().collect()
        if self.config.role == "follower":
            self._notice_shutdown(state)
        return state

    def _prepare(self, part: Part) -> None:
        """Setting a mode cuts the torque for a moment, which only a gripper or a folded arm can bear."""
        if part != "gripper" and not self._connection.joint_mode_set and not self._powered[0]:
            if at_rest(self.config, self.read().position):
                self._core.robot_set_operating_modes(*_JOINTS, "position", "velocity", self._profile(), 0)
                self._connection.joint_mode_set = True
            elif (mode := self._bot.arm.group_info.mode) != "position":
                raise RobotstackError(
                    f"{self.name} is in {mode} mode, and changing that would let it fall. Support the arm, "
                    "run `robotstack rig park --release`, and fold it to rest by hand."
                )
        if part != "joints" and not self._gripper_mode_set:
            self.read()  # so that nothing changes during a bus fault
            if self.config.role == "follower":
                self._core.robot_torque_enable(*_GRIPPER, False)  # the limit is in the EEPROM
                limit = round(self._rig.limits.gripper_current / reg.CURRENT_UNIT)
                self._core.robot_set_motor_registers(*_GRIPPER, "Current_Limit", limit)
                self._core.robot_set_operating_modes(*_GRIPPER, "current_based_position")
            else:
                self._core.robot_set_operating_modes(*_GRIPPER, "position")
            self._gripper_mode_set = True

    def _power_on(self, part: Part, position: np.ndarray) -> np.ndarray:
        for target in _TARGETS[part]:
            time_based = target == _JOINTS and self._joints_are_time_based()
            self._core.robot_set_motor_registers(*target, "Profile_Acceleration", 0)
            self._core.robot_set_motor_registers(*target, "Profile_Velocity", self._profile(time_based))
        if self.config.role == "follower":
            for motor in ("wrist_rotate", "gripper"):
                self._core.robot_set_motor_registers(
                    "single", motor, "Goal_PWM", reg.hand_pwm(self._rig.limits.speed)
                )
        holding = self._powered & (np.abs(self._goal - position) < [*[_MAX_SAG] * GRIPPER, np.inf])
        goal = np.where(holding, self._goal, position)
        goal[:GRIPPER] = goal[:GRIPPER].clip(self.config.hardware.low, self.config.hardware.high)
        self._send_goal(goal, part)  # before torque, in case a motor would head for an old goal
        for target in _TARGETS[part]:
            self._core.robot_torque_enable(*target, True)
        self._send_goal(goal, part)
        self._idle_since[:] = np.inf
        return goal

    def _send_goal(self, goal: np.ndarray, part: Part = "all") -> None:
        joints = goal[:GRIPPER].clip(self.config.hardware.low, self.config.hardware.high)
        # Some of the vendor's versions return None when they succeed.
        if part != "gripper" and self._bot.arm.set_joint_positions(joints.tolist(), blocking=False) is False:
            asked = ", ".join(
                f"{joint} {angle:.2f}" for joint, angle in zip(ARM_JOINTS, joints, strict=False)
            )
            raise RobotstackError(
                f"The Interbotix node dropped a goal for {self.name} ({asked}), and the arm holds. "
                "Narrow limits.joints in the rig file to those of the node's URDF."
            )
        if part != "joints":
            command = self._connection.single_command(name="gripper", cmd=float(goal[GRIPPER]))
            self._bot.gripper.core.pub_single.publish(command)

    def _power_off(self, part: Part) -> None:
        for target in _TARGETS[part]:
            self._core.robot_torque_enable(*target, False)

    def _joints_are_time_based(self) -> bool:
        return not self._connection.joint_mode_set and self._bot.arm.group_info.profile_type == "time"

    def _profile(self, time_based: bool = False) -> int:
        speed = min(self._rig.limits.speed, np.pi)  # the vendor's Velocity Limit
        return reg.profile_velocity(speed, self._rig.rate_hz, time_based)

    def _notice_shutdown(self, state: ArmState) -> None:
        idle = (np.abs(self._goal - state.position) > _LIMP_ERROR) & (np.abs(state.effort) < _LIMP_CURRENT)
        now = self._clock.now()
        self._idle_since = np.where(idle & self._powered, np.minimum(self._idle_since, now), np.inf)
        joint = int(self._idle_since.argmin())
        if now - self._idle_since[joint] <= _LIMP_SECONDS:
            return
        fix = "Remove the cause, support the arm, and run `robotstack rig park --release` to restart it."
        if joint == GRIPPER:
            self._core.robot_reboot_motors(*_GRIPPER, False)
            self._powered[GRIPPER] = self._gripper_mode_set = False
            fix = "It has been restarted. Repeat the command; if this recurs, lower limits.gripper_current."
        raise RobotstackError(
            f"{self.name}'s {ARM_JOINTS[joint]} does not pull towards its goal, so it has shut down, "
            f"probably from an overload. {fix}"
        )
