"""Interbotix's xs_sdk node, with the behaviour of its source that can trip a driver up."""

import numpy as np

from robotstack import RobotstackError
from robotstack.hardware import ros

JOINTS = ["waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper"]
PARTS = {"arm": slice(6), "gripper": slice(6, 7), "all": slice(7)}


class Node:
    """As ALOHA's launch file leaves it. Its motors are at their goal at once."""

    def __init__(self, role):
        self.angles = np.array([0, -1.8, 1.55, 0, -1.57, 0, 1.0 if role == "follower" else 0.5])
        self.drops, self.steps, self.calls = 0, [], []
        self.bus_fault = self.silent = False
        self.hand = np.zeros(7)  # radians by which limp joints are moved during each call
        self.launch()

    def launch(self):
        self.torque, self.failed = np.ones(7, bool), np.zeros(7, bool)
        self.modes = {"arm": "position", "gripper": "linear_position"}
        self.profiles = {"arm": "velocity", "gripper": "velocity"}
        self.registers = {("gripper", "Current_Limit"): 200, ("arm", "Profile_Acceleration"): 300}

    def shut_down(self, joint):
        self.failed[joint], self.torque[joint] = True, False

    def joint_states(self):
        """After a failed read it publishes all the same, with every register taken for zero."""
        angles = np.full(7, -np.pi) if self.bus_fault else self.angles
        name, position = [*JOINTS, "left_finger", "right_finger"], [*angles.tolist(), 0.02, -0.02]
        return {"name": name, "position": position, "velocity": [0.0] * 9, "effort": [0.0] * 9}

    def command(self, topic, name, cmd):
        assert topic == {"arm": "commands/joint_group", "gripper": "commands/joint_single"}[name]
        assert self.modes[name] in ("position", "current_based_position"), "an angle was sent in other units"
        joints = PARTS[name]
        goal = np.where(self.torque[joints], cmd, self.angles[joints])
        self.steps.append(np.abs(goal - self.angles[joints]).max())
        self.angles[joints] = goal

    def call(self, service, cmd_type, name, **fields):
        assert cmd_type == ("single" if name in JOINTS else "group")
        self.calls.append(service)
        self.angles += self.hand * ~self.torque
        return getattr(self, f"_{service}")(name, **fields) or {}

    def _get_robot_info(self, name):
        return {"mode": self.modes[name], "profile_type": self.profiles[name]}

    def _torque_enable(self, name, enable):
        if name != "gripper" and not enable and self.angles[1] > -1.6:
            self.drops += 1
        self.torque[PARTS[name]] = enable & ~self.failed[PARTS[name]]

    def _set_operating_modes(self, name, mode, profile_type, profile_velocity, profile_acceleration):
        self._torque_enable(name, False)
        self.modes[name], self.profiles[name] = mode, profile_type
        if mode != "position":  # the node then writes no profile, and the change of mode has cleared it
            profile_velocity = profile_acceleration = 0
        self.registers[name, "Profile_Velocity"] = profile_velocity
        self.registers[name, "Profile_Acceleration"] = profile_acceleration
        self.registers["wrist_rotate" if name == "arm" else name, "Goal_PWM"] = 885
        self._torque_enable(name, True)

    def _set_motor_registers(self, name, reg, value):
        if reg != "Current_Limit" or not self.torque[PARTS[name]].any():  # torque locks the EEPROM
            self.registers[name, reg] = value

    def _get_motor_registers(self, name, reg, value=0):
        """A motor that is in error fails the read."""
        if self.bus_fault or self.failed[PARTS[name]].any():
            return {"values": []}
        if reg == "Present_Position":
            return {"values": [round(2048 + self.angles[6] * 2048 / np.pi)]}
        return {"values": [0 if reg == "Hardware_Error_Status" else self.registers[name, reg]]}

    def _reboot_motors(self, name, enable, smart_reboot):
        self.failed[PARTS[name]], self.torque[PARTS[name]] = False, enable
        self.registers[name, "Profile_Velocity"] = 0


def without_ros(nodes):
    """A class to take `ros.Bridge`'s place, which reaches these nodes with no process and no delay."""

    class Direct:
        def __init__(self, name, port, deadlines):
            self._node = nodes[port]

        def state(self, fresh=False):
            if self._node.silent:
                raise RobotstackError("It has stopped publishing.")
            return ros.JointState(**self._node.joint_states(), age=0.0)

        def publish(self, topic, **fields):
            self._node.command(topic, **fields)

        def call(self, service, wanted=(), **fields):
            if self._node.silent:
                raise RobotstackError("It does not answer.")
            response = self._node.call(service, **fields)
            return {field: response[field] for field in wanted}

        def close(self):
            pass

    return Direct
