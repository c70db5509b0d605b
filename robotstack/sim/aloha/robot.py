"""This module steps two ViperX arms on gym-aloha's scenes, with MuJoCo alone."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from robotstack.core.aloha import joint_names
from robotstack.core.capabilities import HasExpert, lacks
from robotstack.core.loop import Controller
from robotstack.core.robot import Step, SuccessRule
from robotstack.sim.aloha.expert import Script, ScriptedExpert
from robotstack.sim.aloha.tasks import UNTIDY
from robotstack.sim.aloha.untidy_expert import UntidyExpert
from robotstack.sim.aloha.untidy_scene import UntidyScene
from robotstack.sim.options import SimOptions
from robotstack.sim.placements import Placement
from robotstack.sim.robot import SimRobot, package_folder
from robotstack.sim.shifts import compile_scene
from robotstack.sim.task import Protocol, Task

RATE_HZ = 50.0
CAMERAS = ("top", "angle", "front_close", "left_pillar", "right_pillar", "left_wrist", "right_wrist")

START_ANGLES = np.array([0.0, -0.96, 1.16, 0.0, -0.3, 0.0])
START_FINGER = 0.02239
FINGER_CLOSED, FINGER_OPEN = 0.01844, 0.058  # metres of a finger's travel at a gripper value of 0 and of 1
CHATTER = 0.001  # metres. Parts that are pressed together spring apart by less, on about one step in seven
TIME_FOR_WAITS = 100  # steps that the untidy protocol adds to an episode
_USUAL_STARTS = 200  # which find the edges of an object's area to about 1%
ARM_POSITIONS = 16  # in the model, each arm has 6 joints and then 2 fingers that mirror each other

Touching = Callable[[str, str], bool]
"""Whether any geoms with names that start with these two strings are in contact."""


def load_scene(file: str) -> mujoco.MjSpec:
    """Load one of gym-aloha's scenes, ready for more bodies."""
    scene = mujoco.MjSpec.from_file(str(package_folder("gym_aloha") / "assets" / file))
    for key in scene.keys:  # another joint would not fit them
        key.delete()
    # As shipped, only unseen geoms give a body its mass. The scene's own bodies keep the masses they have.
    for body in scene.bodies[1:]:
        if not body.explicitinertial:
            body.explicitinertial, body.ipos, body.iquat = True, body.pos, body.quat
    scene.compiler.inertiagrouprange = (0, 5)
    return scene


def empty_table() -> mujoco.MjSpec:
    """Return the two arms at a table with nothing on it."""
    scene = load_scene("bimanual_viperx_transfer_cube.xml")
    scene.detach_body(scene.body("box"))
    # A mesh touches a box at one point, on which a long object would rock. Two boxes touch at several.
    table = scene.geom("table")
    table.contype = table.conaffinity = 0
    box, size = mujoco.mjtGeom.mjGEOM_BOX, (0.6096, 0.381, 0.05)
    scene.body("table").add_geom(name="table_top", type=box, pos=(0, 0, -0.05), size=size, group=3)
    return scene


def from_model(values: np.ndarray, closed: float = FINGER_CLOSED) -> np.ndarray:
    """Return the model's joint positions as 14 ALOHA values. For velocities, pass `closed=0`."""
    arms = values[:ARM_POSITIONS].reshape(2, 8)
    return np.hstack([arms[:, :6], (arms[:, 6:7] - closed) / (FINGER_OPEN - FINGER_CLOSED)]).ravel()


class AlohaRobot(SimRobot):
    """A task supplies the scene, the objects' start, the score and the expert's script."""

    cameras: tuple[str, ...] = CAMERAS
    default_cameras: tuple[str, ...] = ("top",)
    episode_steps = 400
    image_size = (480, 640)

    def __init__(self, task: Task, options: SimOptions) -> None:
        scene, untidy = self._scene(), options.protocol == UNTIDY
        if untidy:
            self.surroundings = (UntidyScene(),)
            self.surroundings[0].apply(scene, options)
            self.episode_steps += TIME_FOR_WAITS
        model = compile_scene(scene, task.shifts, options)
        low, high = (from_model(bound) for bound in model.actuator_ctrlrange.T)
        low[6::7], high[6::7] = 0.0, 1.0
        names, rule = joint_names(), SuccessRule("any")
        protocol = Protocol(self.default_cameras, self.image_size, names, 1, self.episode_steps, rule)
        spec = protocol.spec(task.name, options, self.cameras, names, 1 / RATE_HZ, (low, high), absolute=True)
        super().__init__(spec, options, model, mujoco.MjData(model))
        self.renderer.shadows |= untidy
        self.has_expert = task.has_expert
        self._substeps = round(1 / RATE_HZ / model.opt.timestep)
        self._geom_names = [model.geom(index).name for index in range(model.ngeom)]

    @abstractmethod
    def _scene(self) -> mujoco.MjSpec: ...

    @abstractmethod
    def _place_objects(self, random: np.random.RandomState) -> None:
        """Write the objects' start into `self.data.qpos`."""

    @abstractmethod
    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        """Return the reward, the published success flag, and the strict one."""

    def _script(self) -> Script:
        """Return the waypoints that solve the task from where the objects now lie."""
        raise lacks(self.spec.name, HasExpert)

    def expert(self) -> Controller:
        if not self.has_expert:
            raise lacks(self.spec.name, HasExpert)
        return ScriptedExpert(self.model, self._script, self.episode_steps)

    def untidy_expert(self) -> Controller:
        if not self.has_expert:
            raise lacks(self.spec.name, HasExpert)
        return UntidyExpert(self.model, self._script, self.episode_steps, lambda: self._seed)

    def object_joints(self) -> dict[str, Any]:
        """Return each free joint's part of `self.data`, by the name of its body."""
        free = np.flatnonzero(self.model.jnt_type == mujoco.mjtJoint.mjJNT_FREE)
        bodies = (self.model.body(body) for body in self.model.jnt_bodyid[free])
        return {body.name or f"body_{body.id}": self.data.joint(body.jntadr[0]) for body in bodies}

    def object_poses(self) -> dict[str, np.ndarray]:
        """Return where each free object is now: x, y, z and a quaternion that begins with w."""
        return {name: joint.qpos.copy() for name, joint in self.object_joints().items()}

    def other_starts(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Just after a reset, return the model's positions as other episodes begin: count x positions."""
        own, starts = self._seed, []
        for seed in random.integers(2**31, size=count):
            self._reset(int(seed))
            starts.append(self.data.qpos.copy())
        self._reset(own)
        return np.array(starts)

    def _reset(self, seed: int) -> None:
        self._seed = seed
        self._start_arms()
        # gym-aloha's generator and order of draws, so that a seed is the same scene there.
        self._place_objects(random := np.random.RandomState(seed))
        for shift in self.shifts:
            if isinstance(shift, Placement):
                shift.move(self.model, self.data, self._usual_starts, random)
        self._warm_solver()
        self._warm_solver()

    @cached_property
    def _usual_starts(self) -> np.ndarray:
        """Return the model's positions at many of the task's own starts: count x positions."""
        own, random, starts = self.data.qpos.copy(), np.random.RandomState(0), []
        for _ in range(_USUAL_STARTS):
            self._place_objects(random)
            starts.append(self.data.qpos.copy())
            self.data.qpos = own
        return np.array(starts)

    def _start_arms(self) -> None:
        mujoco.mj_resetData(self.model, self.data)
        self._warm_solver()
        start = np.tile([*START_ANGLES, START_FINGER, -START_FINGER], 2)
        self.data.qpos[:ARM_POSITIONS] = self.data.ctrl[:] = start

    def _warm_solver(self) -> None:
        """Solve with the motors off, as often as gym-aloha: contacts amplify a difference in the last bit."""
        self.model.opt.disableflags ^= mujoco.mjtDisableBit.mjDSBL_ACTUATION
        mujoco.mj_forward(self.model, self.data)
        self.model.opt.disableflags ^= mujoco.mjtDisableBit.mjDSBL_ACTUATION

    def _step(self, action: np.ndarray) -> Step:
        arms = action.reshape(2, 7)
        finger = FINGER_CLOSED + arms[:, 6:] * (FINGER_OPEN - FINGER_CLOSED)
        self.data.ctrl[:] = np.hstack([arms[:, :6], finger, -finger]).ravel()
        mujoco.mj_step(self.model, self.data, self._substeps)
        return Step(action, *self.score())

    def score(self) -> tuple[float, bool, bool]:
        """Return the reward, the published success flag and the strict one, as things now lie."""
        return self._score(self.contacts())

    def contacts(self) -> Touching:
        mujoco.mj_kinematics(self.model, self.data)  # a step leaves contacts one substep behind
        mujoco.mj_collision(self.model, self.data)
        names = self._geom_names
        geoms = self.data.contact.geom.tolist()
        pairs = {(names[a], names[b]) for pair in geoms for a, b in (pair, pair[::-1])}
        return lambda one, other: any(a.startswith(one) and b.startswith(other) for a, b in pairs)

    def _qpos(self) -> np.ndarray:
        return from_model(self.data.qpos)

    def _qvel(self) -> np.ndarray:
        return from_model(self.data.qvel, closed=0.0)

    def _state(self) -> np.ndarray:
        return np.concatenate([self._qpos(), self.data.qpos[ARM_POSITIONS:]])
