"""A Meta-World task as a robot. The package gives the scene, the reward and the success flag."""

import mujoco
import numpy as np

from robotstack.core.controller import Controller
from robotstack.core.robot import Step
from robotstack.core.takeover import Operator
from robotstack.sim.metaworld import cameras
from robotstack.sim.metaworld.environment import SeededReset, make_environment
from robotstack.sim.metaworld.experts import make_expert
from robotstack.sim.metaworld.operator import MetaWorldOperator
from robotstack.sim.metaworld.tasks import protocols
from robotstack.sim.options import SimOptions
from robotstack.sim.robot import SimRobot
from robotstack.sim.shifts import compile_scene
from robotstack.sim.task import Task

_ACTIONS = ("move_x", "move_y", "move_z", "grip")
_OBSERVATION_SIZE = 39


class MetaWorldRobot(SimRobot):
    def __init__(self, task: Task, options: SimOptions) -> None:
        def compile_file(path: str) -> mujoco.MjModel:
            scene = mujoco.MjSpec.from_file(path)
            cameras.add_r3m_cameras(scene)
            return compile_scene(scene, task.shifts, options)

        self._task = task.name.removeprefix("metaworld/")
        self._environment = environment = make_environment(self._task, compile_file)
        self._start = SeededReset(environment)
        views = cameras.views(options.protocol)
        protocol = protocols(self._task)[str(options.protocol)]
        spec = protocol.spec(task.name, options, list(views), _ACTIONS, environment.dt)
        super().__init__(spec, options, environment.model, environment.data, views)

    def expert(self) -> Controller:
        return make_expert(self._task, self._state)

    def operator(self) -> Operator:
        return MetaWorldOperator(self)

    def hand_position(self) -> np.ndarray:
        return self._observation[:3].copy()

    def _reset(self, seed: int) -> None:
        self.last_step: Step | None = None
        self._seed = seed
        self._observation = self._start(seed)

    def _step(self, action: np.ndarray) -> Step:
        total = 0.0
        for _ in range(self.spec.action_repeat):
            self._observation, reward, _, _, info = self._environment.step(action)
            total += float(reward)
        self.last_step = Step(action, total, bool(info["success"]))
        return self.last_step

    def _qpos(self) -> np.ndarray:
        return self._observation[: len(self.spec.joint_names)].copy()

    def _state(self) -> np.ndarray:
        """The package's observation: hand, gripper and two objects, now and a step ago, then the goal."""
        return self._observation.copy()

    def _save_task(self) -> np.ndarray:
        # The seed stands for all that a reset sets. Beyond that, bin-picking's reward remembers the
        # distance that it saw at the first step.
        distance = getattr(self._environment, "_target_to_obj_init", None) or 0.0
        return np.concatenate([[self._seed, distance], self._observation, self._environment._prev_obs])

    def _restore_task(self, saved: np.ndarray) -> None:
        seed, distance = saved[:2]
        if seed != self._seed:
            self._reset(int(seed))
        self._environment._target_to_obj_init = distance or None
        self._observation, self._environment._prev_obs = np.split(saved[2:].copy(), [_OBSERVATION_SIZE])
