"""This module builds a task's scene as one of the kits."""

import math
from typing import cast

import mujoco
import numpy as np

from robotstack.hardware.virtual.arm import KITS, VirtualKit
from robotstack.sim.aloha.robot import AlohaRobot
from robotstack.sim.catalogue import make_simulated
from robotstack.sim.options import SimOptions
from robotstack.sim.renderer import View
from robotstack.sim.task import Task

TASK = "aloha/screwdriver"

# A D405 on ALOHA 2's mount, in the hand's frame: the middle of its front, and how far it looks down.
_D405_FRONT, _D405_TILT = (0.0254, 0.0, 0.0825), math.radians(25)
_D405_HALF_SIZE = (0.0115, 0.021, 0.021)


class RigScene(AlohaRobot):
    """The rig's cameras draw only when something has moved, and yet give each frame its own noise."""

    kit: VirtualKit

    def __init__(self, task: Task, options: SimOptions) -> None:
        super().__init__(task, options)
        self._views = {"front": View("angle"), **self._views}  # the cube's scene has none of that name

    def restart_moving_shifts(self, seed: int) -> None:
        """Draw anew what moves during an episode. The rest, such as a camera's pose, stays as it is."""
        shifts, effects = self.shifts, self._effects
        self.shifts = [shift for shift in shifts if shift.moves]
        self.reset(seed)
        self.shifts, anew = shifts, iter(self._effects)
        self._effects = [next(anew) if one.moves else old for one, old in zip(shifts, effects, strict=True)]
        self.renderer.adjustments = [effect.pose for effect in self._effects if effect.pose]

    def take_goal(self, twin: "RigScene") -> None:
        self._restore_task(twin._save_task())

    def draw(self, camera: str) -> np.ndarray:
        return self.renderer.render(self.data, self._views[camera])

    def develop(self, image: np.ndarray, camera: str, seconds: float) -> np.ndarray:
        """Return a drawn image as the sensor gives it at this time."""
        for effect in self._effects:
            image = effect.develop(image, camera, seconds) if effect.develop else image
        return image

    def _scene(self) -> mujoco.MjSpec:
        scene = super()._scene()  # type: ignore[safe-super]
        for side in ("left", "right"):
            scene.body(f"vx300s_{side}").pos[2] += self.kit.base_height
            if self.kit.wrist_cameras:
                _mount_d405(scene, side)
        return scene


def open_scene(
    shifts: tuple[str, ...], size: tuple[int, int] | None = None, kit: str = "aloha1", task: str = TASK
) -> RigScene:
    front = type("RigScene", (RigScene,), {"kit": KITS[kit]})
    robot = cast(RigScene, make_simulated(task, SimOptions(shifts=shifts, image_size=size), front))
    robot.reset(0)
    return robot


def _mount_d405(scene: mujoco.MjSpec, side: str) -> None:
    sine, cosine = math.sin(_D405_TILT), math.cos(_D405_TILT)
    (x, y, z), depth = _D405_FRONT, _D405_HALF_SIZE[0] + 0.001
    scene.body(f"vx300s_{side}/gripper_link").add_geom(
        name=f"vx300s_{side}/d405",
        type=mujoco.mjtGeom.mjGEOM_BOX,
        pos=(x - depth * cosine, y, z + depth * sine),
        quat=(math.cos(_D405_TILT / 2), 0, math.sin(_D405_TILT / 2), 0),
        size=_D405_HALF_SIZE,
        rgba=(0.75, 0.75, 0.78, 1),
    )
    camera = scene.camera(f"{side}_wrist")
    camera.pos, camera.mode = _D405_FRONT, mujoco.mjtCamLight.mjCAMLIGHT_FIXED
    camera.alt.type = mujoco.mjtOrientation.mjORIENTATION_XYAXES
    camera.alt.xyaxes = (0, -1, 0, sine, 0, cosine)
    scene.stat.extent = 0.2  # which scales the near clipping plane, to keep the fingers in view
