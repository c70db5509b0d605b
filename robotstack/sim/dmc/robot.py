"""A control-suite task as a robot. The package gives the scene, the start and the reward."""

import dataclasses

import mujoco
import numpy as np

from robotstack.core.robot import Step
from robotstack.sim.dmc.environment import make_environment
from robotstack.sim.dmc.tasks import PACKAGE_NAMES, protocol
from robotstack.sim.options import SimOptions
from robotstack.sim.renderer import View
from robotstack.sim.robot import SimRobot
from robotstack.sim.task import Task


class ControlSuiteRobot(SimRobot):
    def __init__(self, task: Task, options: SimOptions) -> None:
        domain, name = PACKAGE_NAMES[task.name]
        self._environment = environment = make_environment(domain, name)
        model, data = environment.physics.model.ptr, environment.physics.data.ptr
        cameras = [model.camera(index).name for index in range(model.ncam)]
        camera = cameras[2 if domain == "quadruped" else 0]  # as in DrQ-v2
        actuators = [model.actuator(index).name for index in range(model.nu)]
        period, bounds = environment.control_timestep(), environment.action_spec()
        spec = dataclasses.replace(
            protocol(str(options.protocol), camera).spec(task.name, options, cameras, actuators, period),
            action_low=tuple(bounds.minimum.tolist()),
            action_high=tuple(bounds.maximum.tolist()),
        )
        super().__init__(spec, options, model, data, {camera: View(camera) for camera in cameras})
        self.renderer.visible.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False  # as in the package
        self._substeps = round(period / model.opt.timestep)
        self._observation: np.ndarray | None = None  # worked out when it is asked for

    def _reset(self, seed: int) -> None:
        self._seed = seed
        self._environment.task.random.seed(seed)
        self._environment.reset()
        self._observation = None
        if self.model.nhfield:
            self.renderer.close()  # so that the next frame uploads the new terrain

    def _step(self, action: np.ndarray) -> Step:
        # Not the environment's own step, which builds an observation and resets itself at the time limit.
        physics, task = self._environment.physics, self._environment.task
        total = 0.0
        for _ in range(self.spec.action_repeat):
            task.before_step(action, physics)
            physics.step(self._substeps)
            task.after_step(physics)
            total += float(task.get_reward(physics))
        self._observation = None
        return Step(action, total)

    def _qpos(self) -> np.ndarray:
        return np.empty(0)

    def _state(self) -> np.ndarray:
        """The package's observations, joined in its own order."""
        if self._observation is None:
            parts = self._environment.task.get_observation(self._environment.physics).values()
            self._observation = np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)
        return self._observation.copy()

    def _save_task(self) -> np.ndarray:
        # The seed stands for the targets and terrain that a reset draws. The observation holds force
        # sensors from within the last step, which the joints' state does not give back.
        return np.concatenate([[self._seed], self._state()])

    def _restore_task(self, saved: np.ndarray) -> None:
        if saved[0] != self._seed:
            self._reset(int(saved[0]))
        self._observation = saved[1:].copy()
