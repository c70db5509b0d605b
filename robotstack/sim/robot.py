"""This module holds what simulated robots share: lazy cameras, seeding, and exact save and restore."""

import dataclasses
import zlib
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError, warn
from robotstack.core.robot import Observation, Robot, RobotSpec, Step
from robotstack.core.seeds import MAX_SEED, check_seed
from robotstack.sim.options import SimOptions
from robotstack.sim.renderer import Renderer, View, copy_pose
from robotstack.sim.shifts import FrameEffect, Shift

# Forces on bodies are left out: no task applies any, and distractors change the number of bodies.
_PHYSICS = int(mujoco.mjtState.mjSTATE_INTEGRATION) & ~int(mujoco.mjtState.mjSTATE_XFRC_APPLIED)
_ARM_JOINTS = 6
_BLOW_UPS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{x}")) for x in ("QPOS", "QVEL", "QACC", "CTRL")]


def package_folder(name: str) -> Path:
    """Return where a package of scenes is installed. Importing one can load a renderer, or print a notice."""
    package = find_spec(name)
    assert package and package.origin
    return Path(package.origin).parent


def camera_names(model: mujoco.MjModel) -> list[str]:
    return [model.camera(index).name for index in range(model.ncam)]


def _on_warning(message: str) -> None:
    """Replace MuJoCo's own handler, which writes MUJOCO_LOG.TXT into the working folder."""
    _warn_once("The simulation went unstable." if "unstable" in message else message.partition(" Time =")[0])


@cache
def _warn_once(message: str) -> None:
    warn(f"MuJoCo: {message}")


def _body_classes(model: mujoco.MjModel) -> np.ndarray:
    """Return each body's class, as uint8: 1 in an arm, 2 if it can move otherwise, and 0 if it is fixed."""
    # An arm is told by its long chain of joints, as some are moved by no actuator.
    depth = np.zeros(model.nbody, int)
    for body in range(1, model.nbody):
        depth[body] = depth[model.body_parentid[body]] + min(model.body_jntnum[body], 1)
    in_arm = np.isin(model.body_rootid, model.body_rootid[depth >= _ARM_JOINTS])
    return np.where(depth > 0, np.where(in_arm, 1, 2), 0).astype(np.uint8)


class SimRobot(Robot):
    """A suite's robot passes its compiled scene here, and implements the methods that start with `_`."""

    stages: tuple[str, ...] = ()
    """Where the reward counts stages from 0: what is still to be done at each level, such as `grasp`."""
    objects: Sequence[str] = ()
    """As in its Task. `make_simulated` sets this, and the shifts."""
    shifts: Sequence[Shift] = ()
    surroundings: Sequence[Shift] = ()
    """The shifts that belong to its protocol's own scene. They act before those that were asked for."""

    def __init__(
        self,
        spec: RobotSpec,
        options: SimOptions,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        views: Mapping[str, View] | None = None,
    ) -> None:
        """By default, each of the spec's cameras is the model's camera of that name, as it is."""
        mujoco.set_mju_user_warning(_on_warning)
        self.spec = spec
        self.options = options
        self.model = model
        self.data = data
        self.renderer = Renderer(model, next(iter(spec.cameras.values())), options.quality)
        self._views = views or {name: View(name) for name in spec.cameras}
        self._decisions: int | None = None  # None until the first reset
        self.start_pose = mujoco.MjData(model)
        """Where everything was at the last reset."""
        self._effects: list[FrameEffect] = []
        self._best_reward = 0.0
        self.last_step: Step | None = None
        self.contact_step: int | None = None
        """The first step of this episode at which the robot touched a person whom a shift draws."""
        self.disturbed_step: int | None = None
        """The step of this episode at which a shift disturbed the task."""

    def reset(self, seed: int | None = None) -> None:
        seed = int(np.random.default_rng().integers(MAX_SEED)) if seed is None else check_seed(seed)
        self._reset(seed)
        self._decisions, self._best_reward, self.last_step, self.contact_step = 0, 0.0, None, None
        self.disturbed_step = None
        copy_pose(self.model, self.data, self.start_pose)
        self._effects = [
            shift.start_episode(self, np.random.default_rng([seed, zlib.crc32(shift.kind.encode())]))
            for shift in (*self.surroundings, *self.shifts)
        ]
        self.renderer.adjustments = [effect.pose for effect in self._effects if effect.pose]

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        self.spec.check_cameras(cameras)
        time = self._elapsed() / self.spec.rate_hz
        return Observation(
            qpos=self._qpos(),
            qvel=self._qvel(),
            time=time,
            images={camera: self._image(camera, time) for camera in cameras},
            image_times=dict.fromkeys(cameras, time),
            state=self._state() if self.options.state else None,
            snapshot=self.save() if self.options.state else None,
        )

    def act(self, action: ArrayLike) -> Step:
        applied = np.clip(self.spec.checked_action(action), self.spec.action_low, self.spec.action_high)
        if self.disturb() and self.disturbed_step is None:
            self.disturbed_step = self._elapsed()
        self._decisions = self._elapsed() + 1
        counts = self.data.warning.number
        counts[_BLOW_UPS] = 0
        self.last_step = step = self._step(applied)
        self._best_reward = max(self._best_reward, step.reward or 0.0)
        if self.contact_step is None and self.touches_person():
            self.contact_step = self._decisions
        # MuJoCo has then reset the scene, and goes on as if nothing had happened.
        return dataclasses.replace(step, unstable=True) if counts[_BLOW_UPS].any() else step

    def close(self) -> None:
        self.renderer.close()

    @property
    def shifts_move(self) -> bool:
        return any(shift.moves for shift in self.shifts)

    @property
    def shows_person(self) -> bool:
        return any(effect.touched for effect in self._effects)

    def touches_person(self) -> bool:
        return any(effect.touched and effect.touched() for effect in self._effects)

    def disturb(self) -> bool:
        """Let the shifts change the physics, and return whether any has in this episode."""
        return any([effect.disturb() for effect in self._effects if effect.disturb])  # noqa: C419 (all act)

    def segment(self, camera: str) -> np.ndarray:
        """Return each pixel's class, as uint8: 1 for an arm, 2 for whatever else can move, 0 for the rest."""
        self.spec.check_cameras([camera])
        classes = np.append(_body_classes(self.model)[self.model.geom_bodyid], np.uint8(0))
        return classes[self.renderer.geoms(self.data, self._views[camera])]

    def arm_geoms(self) -> np.ndarray:
        """Return the ids of the geoms of the robot's arms."""
        return np.flatnonzero(_body_classes(self.model)[self.model.geom_bodyid] == 1)

    def object_geoms(self) -> list[np.ndarray]:
        """Return the ids of each object's geoms, with those of the bodies that are fixed to it."""
        model = self.model
        movable = np.flatnonzero((_body_classes(model) == 2) & (model.body_jntnum > 0)).tolist()
        bodies = [model.body(name).id for name in self.objects] or movable
        owners = np.arange(model.nbody)
        for body in range(1, model.nbody):
            if body not in bodies and not model.body_jntnum[body]:
                owners[body] = owners[model.body_parentid[body]]
        found = (np.flatnonzero(owners[model.geom_bodyid] == body) for body in bodies)
        return [geoms for geoms in found if geoms.size]

    def object_start(self) -> np.ndarray | None:
        """Return where the middle of the chief object was at the last reset, or None if there is none."""
        geoms = self.object_geoms()
        return self.start_pose.geom_xpos[geoms[0]].mean(axis=0) if geoms else None

    def pending_stage(self) -> str | None:
        """Return the first stage that this episode has not passed, in a task that has stages."""
        return self.stages[min(int(self._best_reward), len(self.stages) - 1)] if self.stages else None

    def save(self) -> np.ndarray:
        """Return this moment, as a float64 vector. It fits the same task under any shift, size or quality."""
        physics = np.empty(mujoco.mj_stateSize(self.model, _PHYSICS))
        mujoco.mj_getState(self.model, self.data, physics, _PHYSICS)
        return np.concatenate([[self._elapsed()], physics, self._save_task()])

    def restore(self, snapshot: np.ndarray) -> None:
        """Return to a saved moment: the same actions then give exactly the same episode.

        What a shift draws for an episode, such as a camera's move, stays that of the last reset.
        """
        if self._decisions is None:
            self.reset(0)
        if snapshot.shape != self.save().shape:
            raise RobotstackError(f"This snapshot is not of {self.spec.name}. Restore it on its own task.")
        physics, task = np.split(snapshot[1:].astype(np.float64), [mujoco.mj_stateSize(self.model, _PHYSICS)])
        self._decisions = int(snapshot[0])
        mujoco.mj_setState(self.model, self.data, physics, _PHYSICS)
        self._restore_task(task)
        mujoco.mj_setState(self.model, self.data, physics, _PHYSICS)  # the task may have reset its scene
        mujoco.mj_forward(self.model, self.data)
        mujoco.mj_setState(self.model, self.data, physics, _PHYSICS)  # forward overwrote the warm start

    def expert(self) -> Controller:
        """Return the task's demonstrator, which may read the simulator, but moves it only through `act`."""
        raise RobotstackError(f"{self.spec.name} has no scripted expert. Use a trained run instead.")

    def _image(self, camera: str, time: float) -> np.ndarray:
        image = self.renderer.render(self.data, self._views[camera])
        for effect in self._effects:
            if effect.develop:
                image = effect.develop(image, camera, time)
        return image

    def _elapsed(self) -> int:
        if self._decisions is None:
            raise RobotstackError(f"{self.spec.name} has no scene yet. Call reset() first.")
        return self._decisions

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """Draw a scene from this seed alone, leaving the global random state as it was."""

    @abstractmethod
    def _step(self, action: np.ndarray) -> Step:
        """Carry out an action that is within bounds, action repeat included."""

    def _qpos(self) -> np.ndarray:
        """Return the protocol's proprioception as a new array. By default, it is the first joints."""
        return self.data.qpos[: len(self.spec.joint_names)].copy()

    def _qvel(self) -> np.ndarray | None:
        return None

    @abstractmethod
    def _state(self) -> np.ndarray:
        """Return a new vector with all that a policy needs to solve the task without images."""

    def _save_task(self) -> np.ndarray:
        """Return what MuJoCo's state leaves out: goals, controller state, and fields that a reset changes."""
        return np.empty(0)

    def _restore_task(self, saved: np.ndarray) -> None:
        """Put back what `_save_task` gave."""
