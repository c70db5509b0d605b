"""Interbotix's node and Python modules, with the behaviour of their sources that can trip a driver up."""

import signal
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from robotstack.hardware import ros

URDF = np.radians([(-180, 180), (-108, 114), (-123, 92), (-180, 180), (-107, 128), (-180, 180)])
PARTS = {"arm": slice(6), "gripper": slice(6, 7), "all": slice(7)}


class Node:
    """As ALOHA's launch file leaves it. Its motors are at their goal at once."""

    def __init__(self, gripper):
        self.angles = np.array([0, -1.8, 1.55, 0, -1.57, 0, gripper])
        self.torque, self.failed = np.ones(7, bool), np.zeros(7, bool)
        self.modes, self.registers = {"arm": "position", "gripper": "linear_position"}, {}
        self.drops, self.steps, self.last, self.bus_fault = 0, [], None, False
        self.pub_single = SimpleNamespace(publish=lambda message: self.go(message.name, message.cmd))

    @property
    def joint_states(self):
        """After a failed read it publishes all the same, with every register taken for zero."""
        angles = np.full(7, -np.pi) if self.bus_fault else self.angles
        return self.last or SimpleNamespace(position=[*angles, 0.02, -0.02], velocity=[0] * 9, effort=[0] * 9)

    def go(self, name, goal):
        assert self.modes[name] in ("position", "current_based_position"), "an angle was sent in other units"
        joints = PARTS[name]
        goal = np.where(self.torque[joints], goal, self.angles[joints])
        self.steps.append(np.abs(goal - self.angles[joints]).max())
        self.angles[joints] = goal

    def shut_down(self, joint):
        self.failed[joint], self.torque[joint] = True, False

    def robot_torque_enable(self, cmd_type, name, enable):
        if name == "arm" and not enable and self.angles[1] > -1.6:
            self.drops += 1
        self.torque[PARTS[name]] = enable & ~self.failed[PARTS[name]]

    def robot_set_operating_modes(self, cmd_type, name, mode, kind="velocity", velocity=0, acceleration=0):
        self.robot_torque_enable(cmd_type, name, False)
        self.modes[name] = mode
        if mode != "position":  # the node then writes no profile, and the change of mode has cleared it
            velocity = acceleration = 0
        self.registers |= {(name, "Profile_Velocity"): velocity, (name, "Profile_Acceleration"): acceleration}
        self.robot_torque_enable(cmd_type, name, True)

    def robot_set_motor_registers(self, cmd_type, name, reg, value):
        if reg != "Current_Limit" or not self.torque[PARTS[name]].any():  # torque locks the EEPROM
            self.registers[name, reg] = value

    def robot_reboot_motors(self, cmd_type, name, enable, smart_reboot=False):
        self.failed[PARTS[name]], self.torque[PARTS[name]] = False, enable


def _bot(node, low_level, success):
    def set_joint_positions(angles, blocking=True):
        assert not blocking
        if not all(low <= angle <= high for angle, (low, high) in zip(angles, URDF, strict=True)):
            return False
        node.go("arm", angles)
        return success

    node.registers |= {("arm", "Profile_Velocity"): 2000, ("arm", "Profile_Acceleration"): 300}
    info = SimpleNamespace(mode=node.modes["arm"], profile_type="velocity")
    arm = SimpleNamespace(set_joint_positions=set_joint_positions, group_info=info)
    return SimpleNamespace(arm=arm, gripper=SimpleNamespace(core=node), **{low_level: node})


def _take_ctrl_c(*arguments):
    signal.signal(signal.SIGINT, lambda number, frame: None)


def _ros_1(nodes):
    def init_node(name, anonymous=False, disable_signals=False):
        if not disable_signals:
            _take_ctrl_c()

    def wait_for_service(name, timeout=None):
        if name.split("/")[1] not in nodes:
            assert timeout, "this would wait for ever"
            raise TimeoutError

    def manipulator(robot_model, group_name, gripper_name, robot_name, init_node):
        if init_node:
            _take_ctrl_c()
        wait_for_service(f"/{robot_name}/set_operating_modes")
        assert robot_model in ("vx300s", "wx250s"), "its mr_descriptions has no such model"
        return _bot(nodes[robot_name], "dxl", success=None)

    return {
        "rosgraph": {"is_master_online": lambda: True},
        "rospy": {"init_node": init_node, "wait_for_service": wait_for_service, "ROSException": TimeoutError},
        "interbotix_xs_modules.arm": {"InterbotixManipulatorXS": manipulator},
    }


def _ros_2(nodes):
    spinning = []

    def manipulator(robot_model, robot_name, node, iterative_update_fk):
        assert not spinning, "the constructor spins a node that a thread is spinning already"
        if robot_name not in nodes:
            sys.exit(1)
        return _bot(nodes[robot_name], "core", success=True)

    return {
        "interbotix_xs_modules.xs_robot": {},
        "interbotix_xs_modules.xs_robot.arm": {"InterbotixManipulatorXS": manipulator},
        "interbotix_common_modules.common_robot.robot": {
            "create_interbotix_global_node": _take_ctrl_c,
            "robot_startup": spinning.append,
        },
    }


@contextmanager
def installed(version, arms):
    """Yields a node for each arm, by its namespace."""
    nodes = {arm.port: Node(1.0 if arm.role == "follower" else 0.5) for arm in arms.values()}
    modules = {
        "interbotix_xs_modules": {"__path__": []},
        "interbotix_xs_msgs.msg": {"JointSingleCommand": SimpleNamespace},
        **(_ros_1 if version == "ROS 1" else _ros_2)(nodes),
    }
    ros._session.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        for name, content in modules.items():
            patch.setitem(sys.modules, name, module := ModuleType(name))
            vars(module).update(content, __spec__=ModuleSpec(name, None))
        yield nodes
    ros._session.cache_clear()
