"""This module runs the Franka arm in the kitchen, with the papers' resets, rewards and state."""

import mujoco
import numpy as np

from robotstack.core.loop import Controller
from robotstack.core.robot import Step, SuccessRule
from robotstack.sim.kitchen.experts import scripts
from robotstack.sim.kitchen.tasks import ACTION_SCALE, GOALS, START_POSE, STEP_SECONDS
from robotstack.sim.options import SimOptions
from robotstack.sim.rehearsal import RehearsedExpert
from robotstack.sim.robot import SimRobot, package_folder
from robotstack.sim.shifts import compile_scene
from robotstack.sim.task import Protocol, Task

_FIXTURE_RANGES = {
    "knob_Joint_1": 1.57,
    "knob_Joint_2": 1.57,
    "knob_Joint_3": 1.57,
    "knob_Joint_4": 1.57,
    "light_switch": 0.7,
    "slide_cabinet": 0.44,
    "left_hinge_cabinet": 1.57,
    "right_hinge_cabinet": 1.57,
    "microwave": 2.094,
}
"""The furniture's joints, which rest at 0, with the length of their travel."""

_KETTLE_REST = (-0.269, 0.35, 1.619)

# In the papers' model the kettle has three slides and three hinges, which follow the fixtures.
_RANGES = np.array([*_FIXTURE_RANGES.values(), 3.0, 3.0, 3.0, 6.28, 6.28, 6.28])
_SOLVED_SHARE, _BONUS_SHARES = 0.15, (0.25, 0.75)

_ARM = slice(0, 9)  # the 7 joints and 2 fingers, among the model's positions, velocities and actuators alike
_JOINT_NAMES = (*(f"joint{number}" for number in range(1, 8)), "finger_joint1", "finger_joint2")
_CAMERAS = {"left_cap2": ((-1.4, -1.0, 1.8), "knob 1"), "right_cap2": ((1.3, -0.7, 3.4), "microwave")}
_SUBSTEPS = 40

_FURNITURE_NOISE = {"hu": 0.0, "burns": 0.1}  # metres by which a reset may move it along each axis
_START_NOISE = 0.025  # of each joint's range
_RESTING_CONTACTS = 4  # the kettle's corners on the stove

_STATE_SITES = (
    *("knob1_site", "knob2_site", "knob3_site", "knob4_site", "light_site", "slide_site"),
    *("hinge_site1", "hinge_site2", "microhandle_site", "kettle_site"),
)


class KitchenRobot(SimRobot):
    def __init__(self, task: Task, options: SimOptions) -> None:
        self._name = task.name.removeprefix("kitchen/")
        self._goal = goal = GOALS[self._name]
        # When the task is done, all of the 15 object joints but its own are still at rest.
        fixtures = [goal.value if joint == goal.joint else 0.0 for joint in _FIXTURE_RANGES]
        self._targets = np.array([*fixtures, *_KETTLE_REST, 0.0, 0.0, 0.0])
        folder = package_folder("gymnasium_robotics") / "envs/assets/kitchen_franka/kitchen_assets"
        scene = mujoco.MjSpec.from_file(str(folder / "kitchen_env_model.xml"))
        aimed = mujoco.mjtCamLight.mjCAMLIGHT_TARGETBODY
        for name, (position, target) in _CAMERAS.items():
            scene.worldbody.add_camera(name=name, pos=position, mode=aimed, targetbody=target)
        self._unshifted_geoms = len(scene.geoms)
        model = compile_scene(scene, task.shifts, options)
        self._furniture = model.body("desk").pos  # a view, through which a reset moves it
        self._furniture_rest = self._furniture.copy()
        rule = SuccessRule("any", more_than=5)
        hu = Protocol((goal.camera,), (224, 224), (), 1, 50, rule)
        burns = Protocol(("left_cap2",), (256, 256), _JOINT_NAMES, 1, 50, rule)
        protocol = hu if options.protocol == "hu" else burns
        spec = protocol.spec(task.name, options, list(_CAMERAS), _JOINT_NAMES, STEP_SECONDS)
        super().__init__(spec, options, model, mujoco.MjData(model))

    def expert(self) -> Controller:
        return RehearsedExpert(self, lambda: scripts(self._name, self.model, self.data))

    def _reset(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        mujoco.mj_resetData(self.model, self.data)
        low, high = self.model.jnt_range[_ARM].T
        noise = random.uniform(-_START_NOISE, _START_NOISE, len(START_POSE)) * (high - low)
        self.data.qpos[_ARM] = self.data.ctrl[:] = np.clip(START_POSE + noise, low, high)
        self.data.joint("kettle").qpos[:3] = _KETTLE_REST
        spread = _FURNITURE_NOISE[str(self.options.protocol)]
        while True:
            self._furniture[:] = self._furniture_rest + spread * random.uniform(-1, 1, 3)
            mujoco.mj_forward(self.model, self.data)
            # Distractors' contacts do not count, so that a seed is one scene in every condition.
            contacts = np.sum(self.data.contact.geom.max(axis=1) < self._unshifted_geoms)
            if not spread or contacts <= _RESTING_CONTACTS:
                return

    def _step(self, action: np.ndarray) -> Step:
        """Give the papers' reward. Disturbing another object is a failure, as is overshooting."""
        model, data = self.model, self.data
        data.ctrl[:] = np.clip(data.qpos[_ARM] + action * ACTION_SCALE, *model.actuator_ctrlrange.T)
        mujoco.mj_step(model, data, _SUBSTEPS)
        mujoco.mj_kinematics(model, data)  # a step leaves the sites one substep behind
        distance = np.linalg.norm(data.site(self._goal.site).xpos - data.site("end_effector").xpos)
        errors = np.abs(self._object_joints() - self._targets)
        bonus = sum(0.5 for share in _BONUS_SHARES if np.all(errors < share * _RANGES))
        solved = bool(np.all(errors < _SOLVED_SHARE * _RANGES))
        return Step(action, float(bonus - errors.sum() - 0.5 * distance), solved)

    def _object_joints(self) -> np.ndarray:
        """Return the papers' 15 values. The kettle's slides and hinges are derived from its free joint."""
        kettle = self.data.body("kettle")
        (xx, xy, xz), (_, _, yz), (_, _, zz) = kettle.xmat.reshape(3, 3)
        hinges = np.arctan2([-yz, xz, -xy], [zz, np.hypot(yz, zz), xx])  # about x, then y, then z
        fixtures = [self.data.joint(name).qpos for name in _FIXTURE_RANGES]
        return np.concatenate([*fixtures, kettle.xpos, hinges])

    def _state(self) -> np.ndarray:
        """Return the papers' 72 numbers: arm 9, objects 15, goal 15, hand 3, and 10 handles from the hand."""
        hand = self.data.site("end_effector").xpos
        offsets = [self.data.site(site).xpos - hand for site in _STATE_SITES]
        return np.concatenate([self.data.qpos[_ARM], self._object_joints(), self._targets, hand, *offsets])

    def _save_task(self) -> np.ndarray:
        return self._furniture.copy()

    def _restore_task(self, saved: np.ndarray) -> None:
        self._furniture[:] = saved
