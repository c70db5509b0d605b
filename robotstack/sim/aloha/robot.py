"""Two ViperX arms on gym-aloha's scenes, stepped by MuJoCo itself."""

from abc import abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import mujoco
import numpy as np

from robotstack.core.aloha import joint_names
from robotstack.core.robot import RobotSpec, Step, SuccessRule
from robotstack.sim.options import SimOptions
from robotstack.sim.renderer import View
from robotstack.sim.robot import SimRobot
from robotstack.sim.shifts import compile_scene
from robotstack.sim.task import Task

RATE_HZ = 50.0
IMAGE_SIZE = (480, 640)
CAMERAS = ("top", "angle", "front_close", "left_pillar", "right_pillar", "left_wrist", "right_wrist")

START_ANGLES = np.array([0.0, -0.96, 1.16, 0.0, -0.3, 0.0])
START_FINGER = 0.02239
FINGER_CLOSED, FINGER_OPEN = 0.01844, 0.058  # metres of a finger's travel at a gripper value of 0 and of 1
ARM_POSITIONS = 16  # in the model, each arm has 6 joints and then 2 fingers that mirror each other

Touching = Callable[[str, str], bool]
"""Whether any geoms with names that start with these two strings are in contact."""


def load_scene(file: str) -> mujoco.MjSpec:
    """One of gym-aloha's scenes. The package is not imported, since that would load dm_control."""
    package = find_spec("gym_aloha")
    assert package and package.origin
    return mujoco.MjSpec.from_file(str(Path(package.origin).with_name("assets") / file))


def to_model(vector: np.ndarray) -> np.ndarray:
    """14 ALOHA values as the model's 16 joint positions."""
    arms = vector.reshape(2, 7)
    finger = FINGER_CLOSED + arms[:, 6:] * (FINGER_OPEN - FINGER_CLOSED)
    return np.hstack([arms[:, :6], finger, -finger]).ravel()


def from_model(values: np.ndarray, closed: float = FINGER_CLOSED) -> np.ndarray:
    """The model's joint positions as 14 ALOHA values. For velocities, pass `closed=0`."""
    arms = values[:ARM_POSITIONS].reshape(2, 8)
    return np.hstack([arms[:, :6], (arms[:, 6:7] - closed) / (FINGER_OPEN - FINGER_CLOSED)]).ravel()


class AlohaRobot(SimRobot):
    """A task supplies the scene, the objects' start and the score."""

    cameras: tuple[str, ...] = CAMERAS
    default_cameras: tuple[str, ...] = ("top",)
    episode_steps = 400

    def __init__(self, task: Task, options: SimOptions) -> None:
        model = compile_scene(self._scene(), task.shifts, options)
        low, high = (from_model(bound) for bound in model.actuator_ctrlrange.T)
        low[6::7], high[6::7] = 0.0, 1.0
        spec = RobotSpec(
            name=task.name,
            rate_hz=RATE_HZ,
            joint_names=joint_names(),
            action_names=joint_names(),
            action_low=tuple(low.tolist()),
            action_high=tuple(high.tolist()),
            absolute_actions=True,
            cameras=dict.fromkeys(self.cameras, options.image_size or IMAGE_SIZE),
            default_cameras=self.default_cameras,
            episode_steps=self.episode_steps,
            success_rule=SuccessRule("any"),
            has_reward=True,
            simulated=True,
            protocol=options.protocol,
            quality=options.quality,
        )
        super().__init__(
            spec, options, model, mujoco.MjData(model), {name: View(name) for name in self.cameras}
        )
        self._substeps = round(1 / RATE_HZ / model.opt.timestep)
        self._geom_names = [model.geom(index).name for index in range(model.ngeom)]

    @abstractmethod
    def _scene(self) -> mujoco.MjSpec: ...

    @abstractmethod
    def _place_objects(self, random: np.random.RandomState) -> None:
        """Write the objects' start into `self.data.qpos`."""

    @abstractmethod
    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        """The reward, the published success flag, and the strict one."""

    def _reset(self, seed: int) -> None:
        mujoco.mj_resetData(self.model, self.data)
        self._warm_solver()
        start = np.tile([*START_ANGLES, START_FINGER, -START_FINGER], 2)
        self.data.qpos[:ARM_POSITIONS] = self.data.ctrl[:] = start
        # gym-aloha's generator and order of draws, so that a seed is the same scene there.
        self._place_objects(np.random.RandomState(seed))
        self._warm_solver()
        self._warm_solver()

    def _warm_solver(self) -> None:
        """With the motors off, and as often as gym-aloha: contacts amplify a difference in the last bit."""
        self.model.opt.disableflags ^= mujoco.mjtDisableBit.mjDSBL_ACTUATION
        mujoco.mj_forward(self.model, self.data)
        self.model.opt.disableflags ^= mujoco.mjtDisableBit.mjDSBL_ACTUATION

    def _step(self, action: np.ndarray) -> Step:
        self.data.ctrl[:] = to_model(action)
        mujoco.mj_step(self.model, self.data, self._substeps)
        return Step(action, *self.score())

    def score(self) -> tuple[float, bool, bool]:
        """The reward, the published success flag and the strict one, as things now lie."""
        return self._score(self.contacts())

    def contacts(self) -> Touching:
        mujoco.mj_kinematics(self.model, self.data)  # a step leaves contacts one substep behind
        mujoco.mj_collision(self.model, self.data)
        names = self._geom_names
        pairs = {
            (names[a], names[b]) for pair in self.data.contact.geom.tolist() for a, b in (pair, pair[::-1])
        }
        return lambda one, other: any(a.startswith(one) and b.startswith(other) for a, b in pairs)

    def _qpos(self) -> np.ndarray:
        return from_model(self.data.qpos)

    def _qvel(self) -> np.ndarray:
        return from_model(self.data.qvel, closed=0.0)

    def _state(self) -> np.ndarray:
        return np.concatenate([self._qpos(), self.data.qpos[ARM_POSITIONS:]])
