"""This process's connection to Interbotix's nodes, through the vendor's Python modules, in ROS 1 or ROS 2."""

import signal
import sys
import threading
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from robotstack.core.errors import RobotstackError
from robotstack.core.signals import STOP_SIGNALS
from robotstack.hardware.config import ArmConfig, RigConfig

_SERVICE_TIMEOUT = 5.0  # seconds
_WITHOUT_ROS = 'set driver = "dynamixel" in the rig file, which needs no ROS'


@dataclass
class Connection:
    bot: Any
    """The vendor's InterbotixManipulatorXS."""
    core: Any
    """Its low-level object."""
    single_command: Any
    """The class of a command to one motor."""
    joint_mode_set: bool = False
    """Whether this process has put the joints in position mode, which outdates the bot's `group_info`."""


def connect(name: str, rig: RigConfig) -> Connection:
    if find_spec("interbotix_xs_modules") is None:
        raise RobotstackError(
            f"interbotix_xs_modules is not on Python's path. Source the ROS workspace, or {_WITHOUT_ROS}."
        )
    try:
        return _session().connect(rig.arms[name], rig)
    except ImportError as error:
        raise RobotstackError(
            f"ROS does not load in Python {sys.version_info.major}.{sys.version_info.minor} ({error}). "
            "ROS 2 works only in the Python that it was built for, which for Ubuntu's Humble is 3.10. "
            f"Build it and the Interbotix workspace for this Python, or {_WITHOUT_ROS}."
        ) from error


@cache
def _session() -> "_Ros1 | _Ros2":
    return _Ros1() if find_spec("interbotix_xs_modules.xs_robot") is None else _Ros2()


class _Ros1:
    def __init__(self) -> None:
        if not import_module("rosgraph").is_master_online():  # init_node would wait for ever
            raise RobotstackError("No ROS master answers. Park the arms, and start their launch file.")
        self._rospy = import_module("rospy")
        self._rospy.init_node("robotstack", anonymous=True, disable_signals=True)

    def connect(self, arm: ArmConfig, rig: RigConfig) -> Connection:
        try:  # the vendor's constructor waits for ever
            self._rospy.wait_for_service(f"/{arm.port}/set_operating_modes", timeout=_SERVICE_TIMEOUT)
        except self._rospy.ROSException as error:
            raise _no_node(arm) from error
        bot = import_module("interbotix_xs_modules.arm").InterbotixManipulatorXS(
            robot_model=arm.model.removeprefix("aloha_"),  # ROS 1 knows only the stock arms, of like links
            group_name="arm",
            gripper_name="gripper",
            robot_name=arm.port,
            init_node=False,
        )
        return Connection(bot, bot.dxl, import_module("interbotix_xs_msgs.msg").JointSingleCommand)


class _Ros2:
    """Building an arm spins the node, so every arm of the rig is built before the spin thread starts."""

    def __init__(self) -> None:
        self._common = import_module("interbotix_common_modules.common_robot.robot")
        self._manipulator = import_module("interbotix_xs_modules.xs_robot.arm").InterbotixManipulatorXS
        self._single_command = import_module("interbotix_xs_msgs.msg").JointSingleCommand
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self._node = self._common.create_interbotix_global_node("robotstack")
        # rclpy's own handlers would shut ROS down before the leaders could be told to hold.
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
        self._connections: dict[str, Connection | None] = {}

    def connect(self, arm: ArmConfig, rig: RigConfig) -> Connection:
        if not self._connections:
            self._connections = {each.port: self._build(each) for each in rig.arms.values()}
            self._common.robot_startup(self._node)
        if arm.port not in self._connections:
            raise RobotstackError(
                f"ROS was started for a rig without the arm {arm.port}. Open this rig in another process."
            )
        if (connection := self._connections[arm.port]) is None:
            raise _no_node(arm)
        return connection

    def _build(self, arm: ArmConfig) -> Connection | None:
        try:
            bot = self._manipulator(
                robot_model=arm.model, robot_name=arm.port, node=self._node, iterative_update_fk=False
            )
        except SystemExit:  # the vendor's answer to an absent node, which matters only if this arm is used
            return None
        return Connection(bot, bot.core, self._single_command)


def _no_node(arm: ArmConfig) -> RobotstackError:
    return RobotstackError(
        f"No Interbotix node answers in the namespace /{arm.port}. Correct that port in the rig file, or "
        "park the arm and start its node."
    )
