"""This module runs robosuite's operational-space controller, without its bookkeeping at every physics step.

The arithmetic is robosuite's own, in its order, so the torques are the same but for rounding.
"""

from typing import Any

import mujoco
import numpy as np

MAX_MOVE, MAX_TURN = 0.05, 0.5
"""Metres and radians between the hand and its goal, at an action of 1."""


class Arm:
    """An arm lasts for one episode, as robosuite's controllers do."""

    def __init__(self, robot: Any, model: mujoco.MjModel, data: mujoco.MjData, gripper_speed: float) -> None:
        from robosuite.utils import control_utils

        self._laws = control_utils
        self._model, self._data = model, data
        self._controller = controller = robot.part_controllers["right"]
        self.hand = data.site(controller.ref_name)
        """The controlled site, between the fingers. Its z axis points out of the hand."""
        self.base_rotation = controller.origin_ori.copy()
        """Turns the frame of actions into the world's."""
        self._joints = np.array(controller.qpos_index)
        self._dofs = np.array(controller.qvel_index)
        self._motors = np.array([model.actuator(name).id for name in robot.robot_model.arm_actuators])
        self._torque_limits = model.actuator_ctrlrange[self._motors].T
        self._jacobian, self._inertia = np.empty((6, model.nv)), np.empty((model.nv, model.nv))
        # robosuite's first torque uses the inertia from before its reset placed the fingers.
        self._first_inertia = controller.mass_matrix

        gripper = robot.gripper["right"]
        self._fingers = np.array([model.actuator(name).id for name in gripper.actuators], dtype=int)
        # Which way each finger's motor runs to close. robosuite's answer is one step in that direction.
        self._closing = np.sign(gripper.format_action(np.ones(1))) if gripper.dof else np.empty(0)
        self._gripper_speed = gripper_speed
        self.every_joint = [data.joint(name) for name in (*robot.robot_model.arm_joints, *gripper.joints)]
        self.grip = 0.0
        """The fingers' target, from -1 (open) to 1 (closed)."""

    def aim(self, action: np.ndarray) -> None:
        """Start a control step: 6 numbers that offset the hand's goal from its pose, and 1 for a gripper."""
        controller = self._controller
        controller.new_update = True
        controller.set_goal(action[:6])
        self._goal = controller.origin_pos + np.dot(controller.origin_ori, controller.goal_pos)
        self._goal_rotation = np.dot(controller.origin_ori, controller.goal_ori)
        if len(self._fingers):
            self.grip = np.clip(self.grip + self._gripper_speed * np.sign(action[6]), -1.0, 1.0)
            low, high = self._model.actuator_ctrlrange[self._fingers].T
            targets = 0.5 * (high + low) + 0.5 * (high - low) * self._closing * self.grip
            self._data.ctrl[self._fingers] = np.clip(targets, low, high)

    def drive(self) -> None:
        """Set the torques of one physics step, once its positions and velocities are computed."""
        model, data, dofs, controller = self._model, self._data, self._dofs, self._controller
        linear, angular = self._jacobian[:3], self._jacobian[3:]
        mujoco.mj_jacSite(model, data, linear, angular, self.hand.id)
        mujoco.mj_fullM(model, self._inertia, data.qM)
        inertia = self._inertia[dofs][:, dofs] if data.time else self._first_inertia
        jacobian, velocities = self._jacobian.take(dofs, axis=1), data.qvel
        stiffness, damping = controller.kp[0], controller.kd[0]

        turn = self._laws.orientation_error(self._goal_rotation, self.hand.xmat.reshape(3, 3))
        acceleration = (self._goal - self.hand.xpos) * stiffness - linear.dot(velocities) * damping
        spin = turn * stiffness - angular.dot(velocities) * damping
        _, mass, moment, nullspace = self._laws.opspace_matrices(
            inertia, jacobian, jacobian[:3], jacobian[3:]
        )
        torques = jacobian.T.dot(np.concatenate([mass.dot(acceleration), moment.dot(spin)]))
        torques += data.qfrc_bias[dofs]
        torques += self._laws.nullspace_torques(
            inertia, nullspace, controller.initial_joint, data.qpos[self._joints], velocities[dofs]
        )
        low, high = self._torque_limits
        data.ctrl[self._motors] = np.minimum(np.maximum(torques, low), high)
