"""An arm behind a running Interbotix node, in ROS 1 or ROS 2. The rig file's port is its name in ROS."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.hardware.arm import GRIPPER, ArmState, Part, at_rest
from robotstack.hardware.config import RigConfig

STALE_AFTER = 0.2
"""Seconds without a new joint state, which the node publishes at 100 Hz."""
_TARGETS = {"joints": ("group", "arm"), "gripper": ("single", "gripper")}
_MAX_SAG = 0.2  # radians


class InterbotixArm:
    """An `Arm`. The node owns the bus, so it sets the shadows and the current limit, and retries."""

    retries = 0

    def __init__(self, name: str, rig: RigConfig, clock: SystemClock) -> None:
        self.name, self.config, self._clock = name, rig.arms[name], clock
        self._bot, self._core, self._message = _connect(self.config.model, self.config.port)
        self._state, self._state_at = None, clock.now()
        self._goal = np.full(GRIPPER + 1, np.nan)  # NaN where we have sent none since torque was off

    def request(self) -> None:
        """The node publishes unasked."""

    def collect(self) -> ArmState:
        state = self._core.joint_states
        if state is not self._state:
            self._state, self._state_at = state, self._clock.now()
        elif self._clock.now() - self._state_at > STALE_AFTER:
            raise RobotstackError(
                f"{self.name} ({self.config.port} in ROS) has stopped publishing its joint state. "
                "Arms that have power hold their pose. Check its node and its USB cable."
            )
        return ArmState(*(np.array(getattr(state, field)[: GRIPPER + 1]) for field in ArmState._fields))

    def engage(self, part: Part = "all") -> np.ndarray:
        position = self.collect().position
        if self.config.role == "follower" and np.isnan(self._goal[GRIPPER]):
            # Setting a mode cuts the torque for a moment, which only a gripper or a folded arm can bear.
            self._core.robot_set_operating_modes(*_TARGETS["gripper"], "current_based_position")
        if part != "gripper" and np.isnan(self._goal[0]) and at_rest(self.config, position):
            self._core.robot_set_operating_modes(*_TARGETS["joints"], "position")
        holding = np.abs(self._goal - position) < [*[_MAX_SAG] * GRIPPER, np.inf]
        goal = np.where(holding, self._goal, position)
        self.command(goal)  # before torque, in case a motor would head for an old goal
        self._torque(part, True)
        self.command(goal)
        return goal

    def command(self, goal: np.ndarray) -> None:
        joints = goal[:GRIPPER].clip(self.config.hardware.low, self.config.hardware.high)
        if not self._bot.arm.set_joint_positions(joints.tolist(), blocking=False):
            asked = ", ".join(
                f"{joint} {angle:.2f}" for joint, angle in zip(ARM_JOINTS, joints, strict=False)
            )
            raise RobotstackError(
                f"The Interbotix node dropped a goal for {self.name} ({asked}), and the arm holds. "
                "Narrow limits.joints in the rig file to those of the node's URDF."
            )
        self._bot.gripper.core.pub_single.publish(self._message(name="gripper", cmd=float(goal[GRIPPER])))
        self._goal = goal.copy()

    def release(self, part: Part = "all") -> None:
        self._torque(part, False)
        self._goal[{"all": slice(None), "joints": slice(GRIPPER), "gripper": slice(GRIPPER, None)}[part]] = (
            np.nan
        )

    def close(self) -> None:
        """The node goes on holding the arm."""

    def _torque(self, part: Part, on: bool) -> None:
        for name, target in _TARGETS.items():
            if part in ("all", name):
                self._core.robot_torque_enable(*target, on)


def _connect(model: str, name: str) -> tuple[Any, Any, Any]:
    """Interbotix's arm, its low-level object, and the class of a command to one motor."""
    if find_spec("interbotix_xs_modules") is None:
        raise RobotstackError(
            "interbotix_xs_modules is not on Python's path. Source the ROS workspace that has it, or set "
            'driver = "dynamixel" in the rig file, which needs no ROS.'
        )
    message = import_module("interbotix_xs_msgs.msg").JointSingleCommand
    if find_spec("interbotix_xs_modules.xs_robot") is None:
        bot = import_module("interbotix_xs_modules.arm").InterbotixManipulatorXS(
            robot_model=model, group_name="arm", gripper_name="gripper", robot_name=name, init_node=not _ros_1
        )
        _ros_1.append(name)
        return bot, bot.dxl, message
    bot = import_module("interbotix_xs_modules.xs_robot.arm").InterbotixManipulatorXS(
        robot_model=model, robot_name=name, node=_ros_2_node(), iterative_update_fk=False
    )
    return bot, bot.core, message


_ros_1: list[str] = []  # the arms connected so far, of which only the first may start this process's node


@cache
def _ros_2_node() -> Any:
    common = import_module("interbotix_common_modules.common_robot.robot")
    node = common.create_interbotix_global_node("robotstack")
    common.robot_startup(node)
    return node
