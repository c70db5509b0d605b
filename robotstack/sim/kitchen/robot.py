"""This module runs the Franka arm in the kitchen, with the papers' resets, rewards and state."""

import mujoco
import numpy as np

from robotstack.core.controller import Controller
from robotstack.core.robot import Step
from robotstack.sim.kitchen.expert import KeyframeExpert
from robotstack.sim.kitchen.scene import ARM, START_POSE, STEP_SECONDS, advance, load_scene, object_joints
from robotstack.sim.kitchen.scripts import SCRIPTS
from robotstack.sim.kitchen.tasks import (
    CAMERAS,
    FURNITURE_NOISE,
    GOALS,
    JOINT_NAMES,
    KETTLE_REST,
    is_solved,
    reward,
)
from robotstack.sim.options import SimOptions
from robotstack.sim.robot import SimRobot
from robotstack.sim.shifts import compile_scene
from robotstack.sim.task import Task

_START_NOISE = 0.025  # of each joint's range
_RESTING_CONTACTS = 4  # the kettle's corners on the stove

_STATE_SITES = (
    *("knob1_site", "knob2_site", "knob3_site", "knob4_site", "light_site", "slide_site"),
    *("hinge_site1", "hinge_site2", "microhandle_site", "kettle_site"),
)


class KitchenRobot(SimRobot):
    def __init__(self, task: Task, options: SimOptions) -> None:
        assert options.protocol
        self._name = task.name.removeprefix("kitchen/")
        self._goal = GOALS[self._name]
        self._furniture_noise = FURNITURE_NOISE[options.protocol]
        scene = load_scene()
        self._unshifted_geoms = len(scene.geoms)
        model = compile_scene(scene, task.shifts, options)
        self._furniture = model.body("desk").pos  # a view, through which a reset moves it
        self._furniture_rest = self._furniture.copy()
        protocol = self._goal.protocol(options.protocol)
        spec = protocol.spec(task.name, options, CAMERAS, JOINT_NAMES, STEP_SECONDS)
        super().__init__(spec, options, model, mujoco.MjData(model))

    def expert(self) -> Controller:
        return KeyframeExpert(self.model, self.data, self._goal, SCRIPTS[self._name])

    def _reset(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        mujoco.mj_resetData(self.model, self.data)
        low, high = self.model.jnt_range[ARM].T
        noise = random.uniform(-_START_NOISE, _START_NOISE, len(START_POSE)) * (high - low)
        self.data.qpos[ARM] = self.data.ctrl[:] = np.clip(START_POSE + noise, low, high)
        self.data.joint("kettle").qpos[:3] = KETTLE_REST
        while True:
            self._furniture[:] = self._furniture_rest + self._furniture_noise * random.uniform(-1, 1, 3)
            mujoco.mj_forward(self.model, self.data)
            if not self._furniture_noise or self._contacts() <= _RESTING_CONTACTS:
                return

    def _contacts(self) -> int:
        """Count the contacts but those of distractors, so that a seed is one scene in every condition."""
        return int(np.sum(self.data.contact.geom.max(axis=1) < self._unshifted_geoms))

    def _step(self, action: np.ndarray) -> Step:
        advance(self.model, self.data, action)
        distance = np.linalg.norm(self.data.site(self._goal.site).xpos - self.data.site("end_effector").xpos)
        errors = object_joints(self.data) - self._goal.targets()
        return Step(action, reward(errors, float(distance)), is_solved(errors))

    def _qpos(self) -> np.ndarray:
        return self.data.qpos[: len(self.spec.joint_names)].copy()

    def _state(self) -> np.ndarray:
        """Return the papers' 72 numbers: arm 9, objects 15, goal 15, hand 3, and 10 handles from the hand."""
        hand = self.data.site("end_effector").xpos
        offsets = [self.data.site(site).xpos - hand for site in _STATE_SITES]
        parts = [self.data.qpos[ARM], object_joints(self.data), self._goal.targets(), hand, *offsets]
        return np.concatenate(parts)

    def _save_task(self) -> np.ndarray:
        return self._furniture.copy()

    def _restore_task(self, saved: np.ndarray) -> None:
        self._furniture[:] = saved
