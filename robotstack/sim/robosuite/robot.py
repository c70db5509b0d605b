"""This module runs robosuite's scenes, resets, rewards and success flags with our stepping and frames."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco
import numpy as np

from robotstack.core.environment import variables
from robotstack.core.loop import Controller
from robotstack.core.robot import Step, SuccessRule
from robotstack.sim.options import SimOptions
from robotstack.sim.rehearsal import RehearsedExpert
from robotstack.sim.robosuite.arm import Arm
from robotstack.sim.robosuite.experts import EXPERTS
from robotstack.sim.robosuite.tasks import SCENES
from robotstack.sim.robot import SimRobot, camera_names
from robotstack.sim.shifts import compile_scene
from robotstack.sim.task import Protocol, Task

_POSE_ACTIONS = ("x", "y", "z", "rx", "ry", "rz")
CONTROL_HZ = 20
# The objects whose half sizes robosuite draws anew for each episode, with the least and the most.
_SIZED = {
    "Lift": ("cube", (0.02,) * 3, (0.022,) * 3),
    "TwoArmPegInHole": ("peg", (0.015, 0.13), (0.03, 0.13)),
}


class RobosuiteRobot(SimRobot):
    gripper_speed = 0.2
    """How far the fingers' target, in -1..1, moves in a control step. It takes effect at a reset.

    This is the Panda's speed. The Jaco's is 0.01 in robosuite 1.5.1, too slow to close within an episode.
    """

    def __init__(self, task: Task, options: SimOptions) -> None:
        self._name = task.name.removeprefix("robosuite/")
        arm, _, name = self._name.partition("_")
        self._scene = scene = SCENES[name]
        arms = [arm.title()] * (2 if name.startswith("two_arm") else 1)
        self._environment = _make_environment(scene.environment, arms, task, options)
        model, data = self._environment.sim.model._model, self._environment.sim.data._data
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # nothing reads the wrists' sensors
        actions: tuple[str, ...] = (*_POSE_ACTIONS, "gripper")
        if len(arms) == 2:
            actions = tuple(f"{holder}_{name}" for holder in ("peg", "hole") for name in _POSE_ACTIONS)
        protocol = Protocol(
            ("agentview",), (224, 224), (), 2, scene.decisions, SuccessRule("any", more_than=5)
        )
        spec = protocol.spec(task.name, options, camera_names(model), actions, 1 / CONTROL_HZ)
        super().__init__(spec, options, model, data)
        self.renderer.visible.geomgroup[0] = False  # collision shapes
        self._substeps = round(1 / CONTROL_HZ / model.opt.timestep)

    def expert(self) -> Controller:
        script, variants = EXPERTS[self._name]
        return RehearsedExpert(self, lambda: [script(self.data, *self.arms, **each) for each in variants])

    def _reset(self, seed: int) -> None:
        """Draw the scene that robosuite's own hard reset gives after `numpy.random.seed(seed)`."""
        environment = self._environment
        with _contained(seed):
            if self._scene.environment in _SIZED:
                name, low, high = _SIZED[self._scene.environment]
                item = getattr(environment, name)
                item.size = np.random.uniform(low, high)  # noqa: NPY002
                _resize(self.model, item.root_body, item.size, item.density)
            environment.reset()
        self._seed = seed
        self.arms = [Arm(robot, self.model, self.data, self.gripper_speed) for robot in environment.robots]

    def _step(self, action: np.ndarray) -> Step:
        reward, parts = 0.0, action.reshape(len(self.arms), -1)
        for _ in range(self.spec.action_repeat):
            for substep in range(self._substeps):
                mujoco.mj_step1(self.model, self.data)
                if substep == 0:
                    for arm, part in zip(self.arms, parts, strict=True):
                        arm.aim(part)
                for arm in self.arms:
                    arm.drive()
                mujoco.mj_step2(self.model, self.data)
            reward += float(self._environment.reward(action))
        success = bool(self._environment._check_success())
        # robosuite scores poses that are one physics step old. The state must be what a restore gives.
        mujoco.mj_kinematics(self.model, self.data)
        return Step(action, reward, success)

    def _state(self) -> np.ndarray:
        """Return each arm's joints, velocities, grip and hand; then the objects, from the first hand."""
        parts: list[np.ndarray] = []
        for arm in self.arms:
            parts += [joint.qpos for joint in arm.every_joint] + [joint.qvel for joint in arm.every_joint]
            parts += [np.array([arm.grip]), arm.hand.xpos, arm.hand.xmat]
        for body in map(self.data.body, self._scene.bodies):
            parts += [body.xpos, body.xmat, body.xpos - self.arms[0].hand.xpos]
        return np.concatenate(parts)

    def _save_task(self) -> np.ndarray:
        """The seed stands for all that a reset draws: sizes, the door's place, and the arms' rest poses."""
        return np.array([self._seed, *(arm.grip for arm in self.arms)])

    def _restore_task(self, saved: np.ndarray) -> None:
        if saved[0] != self._seed:
            self._reset(int(saved[0]))
        for arm, grip in zip(self.arms, saved[1:], strict=True):
            arm.grip = grip


@contextmanager
def _contained(seed: int) -> Iterator[None]:
    """robosuite draws from numpy's global generator: seed that for a while, and hide its log meanwhile."""
    generator, silenced = np.random.get_state(), logging.root.manager.disable  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    logging.disable(max(silenced, logging.WARNING))
    try:
        yield
    finally:
        np.random.set_state(generator)  # noqa: NPY002
        logging.disable(silenced)


def _make_environment(name: str, arms: list[str], task: Task, options: SimOptions) -> Any:
    """Return the environment with Hu's settings and no renderer. Its model lasts through every reset."""
    with _contained(0):
        # The import overwrites MUJOCO_GL. It also takes EGL's number of a GPU for CUDA's, and fails an
        # assertion if that one is not visible.
        with variables({"MUJOCO_GL": os.environ.get("MUJOCO_GL"), "MUJOCO_EGL_DEVICE_ID": None}):
            import robosuite
        from robosuite.utils.binding_utils import MjSim

        stock: Any = robosuite.environments.base.REGISTERED_ENVS[name]

        class Recompiled(stock):
            def _initialize_sim(self, xml_string: None = None) -> None:
                scene = mujoco.MjSpec.from_string(self.model.get_xml())
                self.sim = MjSim(compile_scene(scene, task.shifts, options))
                self.sim.forward()
                self.initialize_time(self.control_freq)

        del robosuite.environments.base.REGISTERED_ENVS[Recompiled.__name__]  # defining it listed it
        return Recompiled(
            robots=arms,
            env_configuration="opposed" if len(arms) == 2 else "default",
            control_freq=CONTROL_HZ,
            reward_shaping=True,
            hard_reset=False,
            has_offscreen_renderer=False,
            use_camera_obs=False,
            renderer="mujoco",
        )


def _resize(model: mujoco.MjModel, name: str, size: np.ndarray, density: float) -> None:
    """Make a body's box or cylinder, and its drawn copy, what the compiler would have made at this size.

    robosuite would rebuild the scene, which takes seconds.
    """
    body = model.body(name)
    geoms = slice(body.geomadr[0], body.geomadr[0] + body.geomnum[0])
    scene = mujoco.MjSpec()
    scene.worldbody.add_body().add_geom(
        type=mujoco.mjtGeom(model.geom_type[geoms.start]),
        size=np.pad(size, (0, 3 - len(size))),
        density=density,
    )
    sample = scene.compile()
    for field in ("geom_size", "geom_rbound", "geom_aabb"):
        getattr(model, field)[geoms] = getattr(sample, field)[0]
    body.mass, body.inertia = sample.body_mass[1], sample.body_inertia[1]
    first_box = model.body_bvhadr[body.id]
    model.bvh_aabb[first_box : first_box + model.body_bvhnum[body.id]] = sample.geom_aabb[0]

    # The solver's scales follow the masses. The clipping planes, which this would move too, must not.
    extent, centre = model.stat.extent, model.stat.center.copy()
    mujoco.mj_setConst(model, mujoco.MjData(model))
    model.stat.extent, model.stat.center = extent, centre
