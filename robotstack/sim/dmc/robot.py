"""This module makes a robot of a control-suite task. The package gives the scene, start and reward."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mujoco
import numpy as np

from robotstack.core.environment import variables
from robotstack.core.robot import Step
from robotstack.sim.dmc.tasks import ACTION_REPEATS, PACKAGE_NAMES
from robotstack.sim.options import SimOptions
from robotstack.sim.robot import SimRobot, camera_names
from robotstack.sim.task import Protocol, Task

_HORIZON = 1000  # control steps in an episode of any task


class _Repairs:
    """These methods override those of the package's Physics classes."""

    model: Any
    contexts = None  # quadruped_escape asks for its rendering contexts at every reset, which creates them

    def check_invalid_state(self) -> AbstractContextManager[None]:
        """The package's raises an error when the physics blows up. The robot marks the step instead."""
        return nullcontext()

    def _get_sensor_names(self, *types: int) -> list[str]:
        """The quadruped's own calls `np.in1d`, which NumPy 2.4 removed."""
        indices = np.flatnonzero(np.isin(self.model.sensor_type, types))
        return [self.model.sensor(index).name for index in indices]


def make_environment(domain: str, task: str) -> Any:
    """Load an environment without dm_control's renderer, which fights ours over EGL at exit."""
    # The import picks an OpenGL backend from MUJOCO_GL, and sets up the root logger unless it has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        with variables({"MUJOCO_GL": "off"}):
            from dm_control import suite
    finally:
        logging.root.removeHandler(placeholder)

    environment = suite.load(domain, task, task_kwargs={"random": 0})
    environment.physics.__class__ = type("Physics", (_Repairs, type(environment.physics)), {})
    return environment


class ControlSuiteRobot(SimRobot):
    def __init__(self, task: Task, options: SimOptions) -> None:
        domain, name = PACKAGE_NAMES[task.name]
        self._environment = environment = make_environment(domain, name)
        model, data = environment.physics.model.ptr, environment.physics.data.ptr
        cameras = camera_names(model)
        camera = cameras[2 if domain == "quadruped" else 0]  # as in DrQ-v2
        actuators = [model.actuator(index).name for index in range(model.nu)]
        period, bounds = environment.control_timestep(), environment.action_spec()
        repeat = ACTION_REPEATS[str(options.protocol)]
        protocol = Protocol((camera,), (84, 84), (), repeat, _HORIZON // repeat, success_rule=None)
        spec = protocol.spec(task.name, options, cameras, actuators, period, (bounds.minimum, bounds.maximum))
        super().__init__(spec, options, model, data)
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

    def _state(self) -> np.ndarray:
        """Return the package's observations, joined in its own order."""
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
