"""This module loads gymnasium-robotics' kitchen, with the papers' cameras and their control of the arm."""

import mujoco
import numpy as np

from robotstack.sim.kitchen.tasks import FIXTURE_RANGES
from robotstack.sim.robot import package_folder

ARM = slice(0, 9)
"""The 7 joints and 2 fingers, among the model's positions, velocities and actuators alike."""
HINGES = slice(0, 7)

START_POSE = np.array([0.101, -1.763, 1.890, -2.477, 0.325, 0.829, 1.625, 0.04, 0.04])

SUBSTEPS = 40
STEP_SECONDS = 0.08
ACTION_SCALE = 2 * np.pi * STEP_SECONDS
"""How far ahead of its joint an action of 1 puts the position target."""

_GRIP_ACTION = 0.1  # enough to put the fingers' target at either end of their travel
_CAMERAS = {"left_cap2": ((-1.4, -1.0, 1.8), "knob 1"), "right_cap2": ((1.3, -0.7, 3.4), "microwave")}


def load_scene() -> mujoco.MjSpec:
    folder = package_folder("gymnasium_robotics") / "envs/assets/kitchen_franka/kitchen_assets"
    scene = mujoco.MjSpec.from_file(str(folder / "kitchen_env_model.xml"))
    for name, (position, target) in _CAMERAS.items():
        scene.worldbody.add_camera(
            name=name, pos=position, mode=mujoco.mjtCamLight.mjCAMLIGHT_TARGETBODY, targetbody=target
        )
    return scene


def advance(model: mujoco.MjModel, data: mujoco.MjData, action: np.ndarray) -> None:
    """Carry out one decision. An action is each joint's velocity, as a fraction of one turn a second."""
    data.ctrl[:] = np.clip(data.qpos[ARM] + action * ACTION_SCALE, *model.actuator_ctrlrange.T)
    mujoco.mj_step(model, data, SUBSTEPS)
    mujoco.mj_kinematics(model, data)  # a step leaves the sites one substep behind


def action_for(
    model: mujoco.MjModel, data: mujoco.MjData, move: np.ndarray, fingers_open: bool
) -> np.ndarray:
    """Return the action that turns the hinges by `move` in one step, as far as their force allows."""
    stiffness = model.actuator_gainprm[HINGES, 0]
    # The share of the way to its target that a joint covers in a step.
    response = 1 - np.exp(-stiffness / model.dof_damping[HINGES] * STEP_SECONDS)
    lead = move / response + data.qfrc_bias[HINGES] / stiffness  # the bias holds the arm up
    grip = _GRIP_ACTION if fingers_open else -_GRIP_ACTION
    return np.array([*np.clip(lead / ACTION_SCALE, -1, 1), grip, grip])


def object_joints(data: mujoco.MjData) -> np.ndarray:
    """Return the papers' 15 values. The kettle's slides and hinges are derived from our one free joint."""
    kettle = data.body("kettle")
    (xx, xy, xz), (_, _, yz), (_, _, zz) = kettle.xmat.reshape(3, 3)
    hinges = np.arctan2([-yz, xz, -xy], [zz, np.hypot(yz, zz), xx])  # about x, then y, then z
    return np.concatenate([*(data.joint(name).qpos for name in FIXTURE_RANGES), kettle.xpos, hinges])
