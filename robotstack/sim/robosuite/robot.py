"""robosuite's scenes, resets, rewards and success flags, with our stepping and our frames."""

import pkgutil

import mujoco
import numpy as np

from robotstack.core.controller import Controller
from robotstack.core.robot import Step
from robotstack.sim.options import SimOptions
from robotstack.sim.renderer import View
from robotstack.sim.robosuite.arm import Arm
from robotstack.sim.robosuite.package import CONTROL_HZ, contained, make_environment
from robotstack.sim.robosuite.sizes import resize
from robotstack.sim.robosuite.tasks import RobosuiteTask
from robotstack.sim.robot import SimRobot
from robotstack.sim.shifts import compile_scene

_POSE_ACTIONS = ("x", "y", "z", "rx", "ry", "rz")
_COLLISION_GROUP = 0


class RobosuiteRobot(SimRobot):
    gripper_speed = 0.2
    """How far the fingers' target, in -1..1, moves in a control step. It takes effect at a reset.

    This is the Panda's speed. The Jaco's is 0.01 in robosuite 1.5.1, too slow to close within an episode.
    """

    def __init__(self, task: RobosuiteTask, options: SimOptions) -> None:
        self._scene = scene = task.scene
        self._expert = task.expert
        self._environment = make_environment(
            scene.environment, [task.arm] * scene.arms, lambda spec: compile_scene(spec, task.shifts, options)
        )
        model, data = self._environment.sim.model._model, self._environment.sim.data._data
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # nothing reads the wrists' sensors
        actions: tuple[str, ...] = (*_POSE_ACTIONS, "gripper")
        if scene.arms == 2:
            actions = tuple(f"{holder}_{name}" for holder in ("peg", "hole") for name in _POSE_ACTIONS)
        cameras = [model.camera(index).name for index in range(model.ncam)]
        spec = scene.protocol.spec(task.name, options, cameras, actions, 1 / CONTROL_HZ)
        super().__init__(spec, options, model, data, {name: View(name) for name in cameras})
        self.renderer.visible.geomgroup[_COLLISION_GROUP] = False
        self._substeps = round(1 / CONTROL_HZ / model.opt.timestep)
        self.arms: list[Arm] = []

    def expert(self) -> Controller:
        return pkgutil.resolve_name(self._expert)(self)

    def _reset(self, seed: int) -> None:
        """The scene that robosuite's own hard reset gives after `numpy.random.seed(seed)`."""
        environment = self._environment
        with contained(seed):
            if sized := self._scene.sized:
                item = getattr(environment, sized.name)
                item.size = np.random.uniform(sized.low, sized.high)  # noqa: NPY002
                resize(self.model, item.root_body, item.size, item.density)
            environment.reset()
        self._seed = seed
        self.arms = [Arm(robot, self.model, self.data, self.gripper_speed) for robot in environment.robots]

    def _step(self, action: np.ndarray) -> Step:
        reward = 0.0
        for _ in range(self.spec.action_repeat):
            self._control_step(action)
            reward += float(self._environment.reward(action))
        success = bool(self._environment._check_success())
        # robosuite scores poses that are one physics step old. The state must be what a restore gives.
        mujoco.mj_kinematics(self.model, self.data)
        return Step(action, reward, success)

    def _control_step(self, action: np.ndarray) -> None:
        for substep in range(self._substeps):
            mujoco.mj_step1(self.model, self.data)
            if substep == 0:
                for arm, part in zip(self.arms, action.reshape(len(self.arms), -1), strict=True):
                    arm.aim(part)
            for arm in self.arms:
                arm.drive()
            mujoco.mj_step2(self.model, self.data)

    def _qpos(self) -> np.ndarray:
        return np.empty(0)

    def _state(self) -> np.ndarray:
        """Each arm's joints, their velocities, its grip and hand; then the objects, from the first hand."""
        parts: list[np.ndarray] = []
        for arm in self.arms:
            parts += [*arm.joint_state(), np.array([arm.grip]), arm.hand.xpos, arm.hand.xmat]
        for body in map(self.data.body, self._scene.bodies):
            parts += [body.xpos, body.xmat, body.xpos - self.arms[0].hand.xpos]
        return np.concatenate(parts)

    def _save_task(self) -> np.ndarray:
        """The seed stands for all that a reset draws: sizes, the door's place, and the arms' rest poses."""
        return np.array([self._seed, *(arm.grip for arm in self.arms)])

    def _restore_task(self, saved: np.ndarray) -> None:
        if saved[0] != self._seed:
            positions = self.data.qpos.copy()
            self._reset(int(saved[0]))
            self.data.qpos = positions  # the caller poses the scene from these, then sets the rest again
        for arm, grip in zip(self.arms, saved[1:], strict=True):
            arm.grip = grip
