"""This module simulates the followers and the task's object in MuJoCo. A joint without torque falls."""

import mujoco
import numpy as np

from robotstack.core.capabilities import offered
from robotstack.core.robot import Observation
from robotstack.core.sentences import SetsGoal
from robotstack.hardware.config import SIDES
from robotstack.hardware.virtual.arm import FINGER_CLOSED, GRIPPER, KITS, Arm
from robotstack.hardware.virtual.motor import FULL_POWER_ERROR, Motor
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.hardware.virtual.scene import open_scene
from robotstack.sim.aloha.robot import TIME_FOR_WAITS
from robotstack.sim.aloha.tasks import UNTIDY

_STIFFNESS = (800.0, 1600.0, 800.0, 200.0, 200.0, 50.0)
"""N m/rad. Stiffer than real joints, so that they sag as little as the twin's, whose expert works here."""
_LIMP_FRICTION, _LIMP_DAMPING = 0.8, 1.5  # of the gears alone, in N m and N m s
_STICTION = 0.9999  # MuJoCo's hardest impedance. Under its default, a limp joint creeps against its friction.
# Between a horn and each finger, as MuJoCo Menagerie has them for ALOHA 2: N/m, N s/m, and the gears' kg.
_LINKAGE_STIFFNESS, _LINKAGE_DAMPING, _LINKAGE_INERTIA = 2000.0, 40.0, 0.243
_LINKAGE_FLEX = 0.004  # metres, at which the gripper's motor stalls
_FLOOR = -0.75  # metres: where an object that falls off the table ends up
_CATCH_UP = 0.1  # seconds of physics in one call at most, so that a slow machine still answers the bus


class World:
    """A powered joint is a DC servo: its torque grows with its error, and its back EMF damps it."""

    def __init__(self, followers: list[Arm], options: VirtualOptions, now: float) -> None:
        self.scene, self.twin = (
            open_scene(options.shifts, None, options.kit, options.task) for _ in range(2)
        )
        self.model, self.data = model, data = self.scene.model, self.scene.data
        self._kit, self._time = KITS[options.kit], now
        self._untidy = options.operator == UNTIDY
        self.twin.episode_steps += TIME_FOR_WAITS if self._untidy else 0
        self._arms = {arm: 8 * SIDES.index(arm.side) for arm in followers}  # each one's first joint
        self._objects = list(self.scene.object_joints().values())
        self.best = (False, False)
        """Whether the object has been picked up since it was placed, and whether it is handed over."""
        for arm, first in self._arms.items():
            joints, fingers = slice(first, first + GRIPPER), slice(first + GRIPPER, first + 8)
            data.qpos[joints] = rest = arm.angles[:GRIPPER]
            model.jnt_range[joints, 0] = np.minimum(model.jnt_range[joints, 0], rest)
            model.jnt_range[joints, 1] = np.maximum(model.jnt_range[joints, 1], rest)
            model.dof_solimp[joints, :2] = _STICTION
            model.actuator_forcelimited[joints] = True
            model.actuator_ctrllimited[first : first + 8] = model.jnt_limited[fingers] = False
            model.actuator_gainprm[fingers, 0] = _LINKAGE_STIFFNESS
            model.actuator_biasprm[fingers, 1] = -_LINKAGE_STIFFNESS
            model.dof_damping[fingers], model.dof_frictionloss[fingers] = _LINKAGE_DAMPING, 0
            model.dof_armature[fingers] = _LINKAGE_INERTIA
            self.push_gripper(arm, arm.angles[GRIPPER])
            self.set_servos(arm)
        self.place(0)

    def place(self, seed: int) -> None:
        """Put the object where the twin has it under this seed."""
        self.twin.reset(seed)
        self.data.qpos[16:], self.data.qvel[16:] = self.twin.data.qpos[16:], 0
        self.data.qfrc_applied[:] = 0
        self.best = (False, False)
        self.touched_at: float | None = None
        """Seconds into the episode at which an arm first touched a person whom a shift draws."""
        self._plan()

    def set_goal(self, sentence: str) -> bool:
        """In a scene of several goals, the scripted person then demonstrates this one, and it is judged."""
        if (twin := offered(self.twin, SetsGoal)) is None:
            return True
        taken = twin.set_goal(sentence)
        self._plan()
        return taken

    def _plan(self) -> None:
        self.scene.take_goal(self.twin)
        self.plan = np.empty((0, 14))
        """The twin's expert's actions for the object as it was placed, if it has one: steps x 14."""
        if not self.twin.has_expert:
            return
        # Planned now, while the client waits. Later, the buses would fall silent for as long as it takes.
        expert, seen = self.twin.untidy_expert() if self._untidy else self.twin.expert(), self.twin.observe()
        actions = (expert.act(seen, step) for step in range(self.twin.episode_steps))
        self.plan = np.array([action for action in actions if action is not None])

    def show_twin(self) -> Observation:
        """Put the twin's bodies where these are, for its operator to look at."""
        self.twin.data.qpos[:], self.twin.data.qvel[:] = self.data.qpos, self.data.qvel
        return self.twin.observe()

    def goal_action(self) -> np.ndarray:
        """Return the twin's action that asks for what the motors are holding."""
        action = self.show_twin().qpos.reshape(2, 7).copy()
        for arm, first in self._arms.items():
            pairs = zip(arm.drivers, arm.angles, strict=True)
            *joints, horn = (driver.goal if driver else angle for driver, angle in pairs)
            opening = (self._kit.finger_at(horn) - FINGER_CLOSED) / self._kit.finger_travel
            action[first // 8] = *joints, opening
        return action.ravel()

    def push_gripper(self, arm: Arm, horn: float) -> None:
        """Put a gripper's horn at this angle, as a hand does."""
        first = self._arms[arm]
        fingers, finger = slice(first + GRIPPER, first + 8), self._kit.finger_at(horn)
        arm.shafts[GRIPPER].angle = horn
        self.data.qpos[fingers] = self.data.ctrl[fingers] = finger, -finger
        self.data.qvel[fingers] = 0

    def set_servos(self, arm: Arm) -> None:
        """Call this whenever a follower's motors may have changed their settings."""
        model = self.model
        for joint, driver in enumerate(arm.drivers[:GRIPPER]):
            index, stall_torque = self._arms[arm] + joint, _STIFFNESS[joint] * FULL_POWER_ERROR
            if driver:
                gain, torque = _STIFFNESS[joint] * driver.stiffness, stall_torque * driver.strength
                damping, friction = stall_torque / driver.model.free_speed, 0.0
            else:
                gain, torque, damping, friction = 0.0, 0.0, _LIMP_DAMPING, _LIMP_FRICTION
            model.actuator_gainprm[index, 0], model.actuator_biasprm[index, 1] = gain, -gain
            model.actuator_forcerange[index] = -torque, torque
            model.dof_damping[index], model.dof_frictionloss[index] = damping, friction

    def advance(self, now: float) -> None:
        self._time = max(self._time, now - _CATCH_UP)
        timestep = self.model.opt.timestep
        if not (steps := int((now - self._time) / timestep)):
            return
        self._time += steps * timestep
        controls, speeds = np.tile(self.data.ctrl, (steps, 1)), np.empty((steps, 16))
        for arm, first in self._arms.items():
            trajectories = {motor: motor.advance(timestep, steps) for motor in arm.motors if motor.powered}
            *joints, gripper = arm.drivers
            for index, driver in enumerate(joints, first):
                if driver:
                    controls[:, index] = trajectories[driver]
            if gripper:
                controls[:, first + GRIPPER] = self._turn_horn(first, gripper, trajectories[gripper])
                controls[:, first + GRIPPER + 1] = -controls[:, first + GRIPPER]
            else:
                arm.shafts[GRIPPER].velocity = 0.0
        ctrl, qvel = self.data.ctrl, self.data.qvel[:16]
        for step in range(steps):
            ctrl[:] = controls[step]
            mujoco.mj_step(self.model, self.data)
            speeds[step] = qvel
        for joint in self._objects:
            if joint.qpos[2] < _FLOOR:  # the scene has none, and an endless fall ends in a blow-up
                joint.qpos[2], joint.qvel = _FLOOR, 0
        angles, peaks = self.data.qpos.tolist(), np.abs(speeds).max(axis=0).tolist()
        for arm, first in self._arms.items():
            for index, shaft in enumerate(arm.shafts[:GRIPPER], first):
                shaft.angle, shaft.velocity = angles[index], float(qvel[index])
                shaft.peak_speed = peaks[index]

    def score_task(self, seconds: float) -> None:
        """`seconds` have passed since the episode began."""
        if self.touched_at is None and self.twin.shows_person:
            self.show_twin()
            self.twin.data.time = seconds
            self.touched_at = float(seconds) if self.twin.touches_person() else None
        if seconds >= 0 and any(shift.disturbs for shift in self.twin.shifts):
            self.show_twin()
            twin = self.twin.data
            twin.time = seconds
            if self.twin.disturb():
                self.data.qpos[:], self.data.qvel[:] = twin.qpos, twin.qvel
                self.data.qfrc_applied[:] = twin.qfrc_applied
        _, picked_up, handed_over = self.scene.score()
        self.best = (self.best[0] or picked_up, handed_over)

    def _turn_horn(self, first: int, motor: Motor, trajectory: list[float]) -> list[float]:
        """Return where the linkage pulls a finger at each step. The horn stalls on what the fingers grip."""
        shaft, travel, timestep = motor.shaft, self._kit.follower_gripper, self.model.opt.timestep
        left, right = self.data.qpos[first + GRIPPER : first + 8].tolist()
        finger = float(self.data.ctrl[first + GRIPPER])
        stalled = finger < (left - right) / 2 - _LINKAGE_FLEX
        least = shaft.angle if stalled else travel.closed
        rate, free_speed = motor.stiffness / FULL_POWER_ERROR, motor.model.free_speed
        duty, fingers, shaft.peak_speed = motor.max_duty, [], 0.0
        for setpoint in trajectory:
            speed = min(max((setpoint - shaft.angle) * rate, -duty), duty) * free_speed
            angle = min(max(shaft.angle + speed * timestep, least), travel.open)
            shaft.angle, shaft.velocity = angle, (angle - shaft.angle) / timestep
            shaft.peak_speed = max(shaft.peak_speed, abs(shaft.velocity))
            if abs(shaft.velocity) > 1e-6:
                finger = self._kit.finger_at(angle)
            fingers.append(finger)
        return fingers
