"""Draws a MuJoCo scene. A frame depends on the joint and mocap positions and the model, nothing else."""

from collections.abc import Callable
from dataclasses import dataclass

import mujoco
import numpy as np

from robotstack.core.robot import ImageSize, Quality
from robotstack.sim import opengl
from robotstack.sim.meshes import simplified

_MAX_GEOMS = 5000


@dataclass(frozen=True)
class View:
    """How one of the model's cameras becomes an upright image."""

    camera: str
    flip_rows: bool = False
    flip_columns: bool = False
    aspect: float | None = None
    """Width over height of the field of view, if it is to be squashed into an image of another shape."""


def copy_pose(model: mujoco.MjModel, data: mujoco.MjData, posed: mujoco.MjData) -> None:
    """Place the bodies, geoms, cameras and lights of `posed` where the joints of `data` put them."""
    posed.qpos, posed.mocap_pos, posed.mocap_quat = data.qpos, data.mocap_pos, data.mocap_quat
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_tendon):
        stage(model, posed)


class Renderer:
    """Takes OpenGL resources at the first frame, so a robot that is never looked at needs none."""

    def __init__(self, model: mujoco.MjModel, size: ImageSize, quality: Quality) -> None:
        self.visible = mujoco.MjvOption()
        """Which groups of geoms and sites are drawn."""
        self.adjustments: list[Callable[[mujoco.MjData], None]] = []
        """Each moves cameras or geoms in the posed copy of the state, before a frame is drawn."""
        self._model = model
        self._size = size
        self._quality = quality
        # After a step, the robot's own positions lag its joints by one physics step. Posing a copy
        # makes a restored state give the frame that was first seen.
        self._posed = mujoco.MjData(model)
        self._scene = mujoco.MjvScene(model, _MAX_GEOMS)
        self._context: mujoco.MjrContext | None = None

    def render(self, data: mujoco.MjData, view: View) -> np.ndarray:
        """uint8 RGB, height x width x 3."""
        opengl.make_current()
        self._context = self._context or self._open()
        self._compose(data, view)
        height, width = self._size
        viewport = mujoco.MjrRect(0, 0, width, height)
        bottom_up = np.empty((height, width, 3), np.uint8)
        # Every robot of a process shares one OpenGL context, which draws to the buffer that was last bound.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(bottom_up, None, viewport, self._context)
        return np.ascontiguousarray(
            bottom_up[:: 1 if view.flip_rows else -1, :: -1 if view.flip_columns else 1]
        )

    def geoms(self, data: mujoco.MjData, view: View) -> np.ndarray:
        """The model's geom that each pixel shows, or -1. It fails at `full` quality, which blends edges."""
        flags = [int(mujoco.mjtRndFlag.mjRND_SEGMENT), int(mujoco.mjtRndFlag.mjRND_IDCOLOR)]
        self._scene.flags[flags] = True
        try:
            numbers = self.render(data, view) @ np.array([1, 1 << 8, 1 << 16])  # from 1; 0 is the sky
        finally:
            self._scene.flags[flags] = False
        owners = np.full(self._scene.ngeom + 1, -1)
        for drawn in self._scene.geoms[: self._scene.ngeom]:
            if drawn.objtype == mujoco.mjtObj.mjOBJ_GEOM:
                owners[drawn.segid + 1] = drawn.objid
        return owners[numbers]

    def close(self) -> None:
        if self._context:
            opengl.make_current()
            self._context.free()
            self._context = None

    def _open(self) -> mujoco.MjrContext:
        visual = self._model.vis
        visual.global_.offheight, visual.global_.offwidth = self._size
        if self._quality != "full":
            visual.quality.offsamples = visual.quality.shadowsize = 0
            self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        # The context holds the shapes that are drawn, so the physics keeps the model's own.
        drawn = simplified(self._model) if self._quality == "draft" else self._model
        return mujoco.MjrContext(drawn, mujoco.mjtFontScale.mjFONTSCALE_50)

    def _compose(self, data: mujoco.MjData, view: View) -> None:
        model, posed = self._model, self._posed
        copy_pose(model, data, posed)
        for adjust in self.adjustments:
            adjust(posed)
        camera = mujoco.MjvCamera()
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = model.camera(view.camera).id
        mujoco.mjv_updateScene(
            model, posed, self.visible, None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        if view.aspect:
            for eye in self._scene.camera:  # frustum_width is half the width
                eye.frustum_width = view.aspect * (eye.frustum_top - eye.frustum_bottom) / 2
