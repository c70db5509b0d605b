"""This module makes a robot of a Meta-World task. The package gives the scene, reward and success flag."""

import dataclasses
import sys
from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from robotstack.core.loop import Controller
from robotstack.core.robot import Observation, Step
from robotstack.core.takeover import Operator
from robotstack.sim.metaworld.experts import MetaWorldOperator, ScriptedExpert
from robotstack.sim.metaworld.tasks import SENTENCES, protocols
from robotstack.sim.options import SimOptions
from robotstack.sim.renderer import View
from robotstack.sim.robot import SimRobot
from robotstack.sim.shifts import compile_scene
from robotstack.sim.task import Task

_UPSIDE_DOWN = ("corner", "corner2", "corner3", "corner4")
_STOCK = ("topview", "behindGripper", "gripperPOV")
# R3M's three cameras, which Burns's protocol needs.
_R3M = {"left_cap2": (-0.5, 0, 0.4), "right_cap2": (0.3, 0, 0.5), "top_cap2": (0, 0.9, 0.6)}

_ACTIONS = ("move_x", "move_y", "move_z", "grip")


def _views(protocol: str | None) -> dict[str, View]:
    """Hu squashes a 640 x 480 frame, and rights a corner camera by its rows alone, which mirrors it."""
    hu = protocol == "hu"
    aspect = 640 / 480 if hu else None
    return {
        **{name: View(name, flip_rows=True, flip_columns=not hu, aspect=aspect) for name in _UPSIDE_DOWN},
        **{name: View(name, aspect=aspect) for name in (*_R3M, *_STOCK)},
    }


def _make_environment(name: str, task: Task, options: SimOptions) -> Any:
    """Return the package's environment, on a scene that we compile."""
    stock: Any = ALL_V3_ENVIRONMENTS[f"{name}-v3"]

    class Environment(stock):
        max_path_length = sys.maxsize  # the protocol ends an episode
        settling = True

        def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
            scene, aimed = mujoco.MjSpec.from_file(self.fullpath), mujoco.mjtCamLight.mjCAMLIGHT_TARGETBODY
            for camera, position in _R3M.items():
                scene.worldbody.add_camera(name=camera, pos=position, mode=aimed, targetbody="tablelink")
            model = compile_scene(scene, task.shifts, options)
            return model, mujoco.MjData(model)

        def _reset_hand(self, steps: int = 50) -> None:
            super()._reset_hand(steps if self.settling else 0)

    environment = Environment()
    environment._partially_observable = False
    del environment.sawyer_observation_space  # cached with the goal's bounds at zero, to hide it
    environment._set_task_called = environment.seeded_rand_vec = True
    return environment


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Views stay views: the package's rewards read the simulator through some of them."""
    return {
        name: value.copy() if isinstance(value, np.ndarray) and value.flags.owndata else value
        for name, value in attributes.items()
    }


class MetaWorldRobot(SimRobot):
    def __init__(self, task: Task, options: SimOptions) -> None:
        self._task = task.name.removeprefix("metaworld/")
        self._environment = environment = _make_environment(self._task, task, options)
        self._attributes = _copied(vars(environment))
        self._fields = {name: getattr(environment.model, name).copy() for name in ("body_pos", "site_pos")}
        views = _views(options.protocol)
        protocol = protocols(self._task)[str(options.protocol)]
        spec = protocol.spec(task.name, options, list(views), _ACTIONS, environment.dt)
        super().__init__(spec, options, environment.model, environment.data, views)

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        sentence = SENTENCES.get(self._task, self._task.replace("-", " "))
        return dataclasses.replace(super().observe(cameras), task=sentence)

    def set_goal(self, sentence: str) -> bool:
        """Its scene has one goal, so any sentence is taken for a wording of that."""
        return True

    def expert(self) -> Controller:
        return ScriptedExpert(self._task, self._state)

    def operator(self) -> Operator:
        return MetaWorldOperator(self, self._state)

    def _reset(self, seed: int) -> None:
        """The package's reset ignores its seed, and in some tasks starts from what the last one left."""
        self._seed, environment = seed, self._environment
        vars(environment).update(_copied(self._attributes))
        for name, values in self._fields.items():
            setattr(self.model, name, values)
        mujoco.mj_resetData(self.model, self.data)
        mujoco.mj_forward(self.model, self.data)
        environment.np_random = np.random.default_rng(seed)

        # As in the package, one pass moves the furniture and a second starts from there. Only the
        # second needs the 250 physics steps that bring the hand to its start.
        environment._freeze_rand_vec = environment.settling = False
        environment.reset_model()
        mujoco.mj_resetData(self.model, self.data)
        environment._freeze_rand_vec = environment.settling = True
        self._observation = environment.reset_model()
        self._observation[18:36] = environment._prev_obs = self._observation[:18].copy()

    def _step(self, action: np.ndarray) -> Step:
        total = 0.0
        for _ in range(self.spec.action_repeat):
            self._observation, reward, _, _, info = self._environment.step(action)
            total += float(reward)
        return Step(action, total, bool(info["success"]))

    def _qpos(self) -> np.ndarray:
        return self._observation[: len(self.spec.joint_names)].copy()

    def _state(self) -> np.ndarray:
        """Return the package's 39 numbers: hand, gripper and two objects, now and before, and the goal."""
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
        self._observation, self._environment._prev_obs = np.split(saved[2:].copy(), [self._observation.size])
