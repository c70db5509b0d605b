"""The followers' bodies and the screwdriver, in MuJoCo. A joint without torque falls."""

import math

import mujoco
import numpy as np

from robotstack.hardware.virtual.arm import FOLLOWER_GRIPPER, GRIPPER, MOTOR_JOINTS, Arm
from robotstack.sim.aloha.robot import AlohaRobot
from robotstack.sim.catalogue import make_simulated
from robotstack.sim.options import SimOptions

TASK = "aloha/screwdriver"
BASES = {"left": ((-0.469, 0.5, 0.0), 0.0), "right": ((0.469, 0.5, 0.0), math.pi)}
"""Each follower's place and yaw in the scene."""

_HORN, _ROD = 0.022, 0.036  # metres
_FULL_POWER_ERROR = 0.217  # radians, at the factory's gain
_LIMP_FRICTION, _LIMP_DAMPING = 0.8, 1.5  # of the gears alone, in N m and N m s
_CATCH_UP = 0.1  # seconds of physics in one call at most, so that a slow machine still answers the bus


def finger_at(horn: float) -> float:
    return _HORN * math.sin(horn) + math.sqrt(_ROD**2 - (_HORN * math.cos(horn)) ** 2)


def horn_at(finger: float) -> float:
    return math.asin(min(max((_HORN**2 + finger**2 - _ROD**2) / (2 * _HORN * finger), -1.0), 1.0))


def open_scene(shifts: tuple[str, ...], size: tuple[int, int] | None = None) -> AlohaRobot:
    robot = make_simulated(TASK, SimOptions(shifts=shifts, image_size=size))
    assert isinstance(robot, AlohaRobot)
    robot.reset(0)
    return robot


class World:
    """With torque, a joint behaves as in the simulated twin, so that the twin's expert works here."""

    def __init__(self, followers: list[Arm], shifts: tuple[str, ...], now: float) -> None:
        self.scene, self._twin = open_scene(shifts), open_scene(shifts)
        self.model, self.data = model, data = self.scene.model, self.scene.data
        self._arms = {8 * ("left", "right").index(arm.side): arm for arm in followers}  # by first joint
        self._stock = [values.copy() for values in (model.actuator_gainprm[:, 0], *self._losses())]
        self._time = now
        self._pushed: dict[int, float] = {}  # by first joint: the fingers' place, where a hand holds them
        self.best = (False, False)
        """Whether the screwdriver has been picked up since it was placed, and whether it is handed over."""
        travel = np.array([finger_at(FOLLOWER_GRIPPER.closed), finger_at(FOLLOWER_GRIPPER.open)])
        for first, arm in self._arms.items():
            fingers = slice(first + GRIPPER, first + 8)
            model.jnt_range[fingers] = model.actuator_ctrlrange[fingers] = [travel, -travel[::-1]]
            data.qpos[first : first + GRIPPER] = arm.angles[:GRIPPER]
            self.push_gripper(arm, arm.angles[GRIPPER])
        self.place(0)
        self.apply_settings()

    def place(self, seed: int | None) -> None:
        """Put the screwdriver where the twin has it under this seed."""
        self._twin.reset(seed)
        self.data.qpos[16:], self.data.qvel[16:] = self._twin.data.qpos[16:], 0
        self.best = (False, False)
        # Planned now, while the client waits. Later, the buses would fall silent for as long as it takes.
        expert, seen = self._twin.expert(), self._twin.observe()
        self._plan = np.array([expert.act(seen, step) for step in range(self._twin.episode_steps)])

    def plan(self) -> np.ndarray:
        """The twin's expert's actions for the screwdriver as it was placed: steps x 14."""
        return self._plan.copy()

    def push_gripper(self, arm: Arm, horn: float) -> None:
        """A hand holds it there, until its motor has torque."""
        self._pushed[next(first for first, known in self._arms.items() if known is arm)] = finger_at(horn)
        self._hold_pushed()

    def _hold_pushed(self) -> None:
        for first, finger in self._pushed.items():
            fingers = slice(first + GRIPPER, first + 8)
            self.data.qpos[fingers], self.data.qvel[fingers] = (finger, -finger), 0

    def apply_settings(self) -> None:
        """Call whenever a motor's settings may have changed."""
        model = self.model
        gains, friction, damping = self._stock
        self._drivers = {first: arm.drivers() for first, arm in self._arms.items()}
        for first, drivers in self._drivers.items():
            if drivers[GRIPPER]:
                self._pushed.pop(first, None)
            for index, driver in enumerate([*drivers, drivers[GRIPPER]], first):
                gain = gains[index] * driver.stiffness if driver else 0.0
                model.actuator_gainprm[index, 0], model.actuator_biasprm[index, 1] = gain, -gain
                if index < first + GRIPPER:
                    model.dof_frictionloss[index] = friction[index] if driver else _LIMP_FRICTION
                    model.dof_damping[index] = damping[index] if driver else _LIMP_DAMPING

    def advance(self, now: float) -> None:
        self._time = max(self._time, now - _CATCH_UP)
        if not (steps := int((now - self._time) / self.model.opt.timestep)):
            return
        self._time += steps * self.model.opt.timestep
        for first, drivers in self._drivers.items():
            goals = [driver.setpoint(now) if driver else 0.0 for driver in drivers]
            finger = finger_at(goals[GRIPPER])
            self.data.ctrl[first : first + 8] = *goals[:GRIPPER], finger, -finger
        mujoco.mj_step(self.model, self.data, steps)
        self._hold_pushed()
        for first, arm in self._arms.items():
            self._sense(first, arm, steps * self.model.opt.timestep, now)

    def score_task(self) -> None:
        _, picked_up, handed_over = self.scene.score()
        self.best = (self.best[0] or picked_up, handed_over)

    def _sense(self, first: int, arm: Arm, elapsed: float, now: float) -> None:
        *angles, finger, other = self.data.qpos[first : first + 8].tolist()
        horn = horn_at((finger - other) / 2)
        speeds = [
            *self.data.qvel[first : first + GRIPPER].tolist(),
            (horn - arm.shafts[GRIPPER].angle) / elapsed,
        ]
        for shaft, angle, speed in zip(arm.shafts, [*angles, horn], speeds, strict=True):
            shaft.angle, shaft.velocity = angle, speed
        for joint, motor in zip(MOTOR_JOINTS, arm.motors, strict=True):
            driver = self._drivers[first][joint]
            pull = (driver.setpoint(now) - motor.shaft.angle) / _FULL_POWER_ERROR if driver else 0.0
            motor.load = math.copysign(min(abs(pull), motor.strength), pull) if motor.powered else 0.0

    def _losses(self) -> tuple[np.ndarray, np.ndarray]:
        return self.model.dof_frictionloss, self.model.dof_damping
