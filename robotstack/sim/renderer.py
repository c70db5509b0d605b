"""This module draws a MuJoCo scene. A frame depends only on the model, and the joint and mocap positions."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import mujoco
import numpy as np

from robotstack.core.robot import ImageSize, Quality
from robotstack.sim import opengl

# The meshes of `draft` quality. Stored data depends on this look, so it must never change.
_CELL = 0.02  # metres, at most
_CELLS_ALONG = 12  # a mesh's longest side, at least, so that a finger keeps its shape
_FEWEST_FACES = 200  # of a mesh that is worth simplifying
_SLICES, _STACKS = 12, 6  # of spheres, capsules and cylinders
_PULL = 1e-2  # towards a cell's mean, which places a vertex where the faces' planes leave it free


@dataclass(frozen=True)
class View:
    """A view says how one of the model's cameras becomes an upright image."""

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
    """A renderer takes OpenGL resources at the first frame, so a robot that is never looked at needs none."""

    def __init__(self, model: mujoco.MjModel, size: ImageSize, quality: Quality) -> None:
        self.visible = mujoco.MjvOption()
        """Which groups of geoms and sites are drawn."""
        self.adjustments: list[Callable[[mujoco.MjData], None]] = []
        """Each moves cameras or geoms in the posed copy of the state, before a frame is drawn."""
        self.shadows = quality == "full"
        """Whether lights cast shadows. It is read at the first frame."""
        self._model = model
        self._size = size
        self._quality = quality
        # After a step, the robot's own positions lag its joints by one physics step. Posing a copy
        # makes a restored state give the frame that was first seen.
        self._posed = mujoco.MjData(model)
        self._scene = mujoco.MjvScene(model, maxgeom=5000)
        self._context: mujoco.MjrContext | None = None

    def posed(self, data: mujoco.MjData) -> mujoco.MjData:
        """Return this state as it is drawn, until the next call."""
        copy_pose(self._model, data, self._posed)
        for adjust in self.adjustments:
            adjust(self._posed)
        return self._posed

    def render(self, data: mujoco.MjData, view: View) -> np.ndarray:
        """Return uint8 RGB, height x width x 3."""
        opengl.make_current()
        self._context = self._context or self._open()
        model, posed = self._model, self.posed(data)
        camera = mujoco.MjvCamera()
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = model.camera(view.camera).id
        mujoco.mjv_updateScene(
            model, posed, self.visible, None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        if view.aspect:
            for eye in self._scene.camera:  # frustum_width is half the width
                eye.frustum_width = view.aspect * (eye.frustum_top - eye.frustum_bottom) / 2

        height, width = self._size
        viewport = mujoco.MjrRect(0, 0, width, height)
        bottom_up = np.empty((height, width, 3), np.uint8)
        # Every robot of a process shares one OpenGL context, which draws to the buffer that was last bound.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(bottom_up, None, viewport, self._context)
        rows, columns = 1 if view.flip_rows else -1, -1 if view.flip_columns else 1
        return np.ascontiguousarray(bottom_up[::rows, ::columns])

    def geoms(self, data: mujoco.MjData, view: View) -> np.ndarray:
        """Return the geom that each pixel shows, or -1. It fails at `full` quality, which blends edges."""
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
            visual.quality.offsamples = 0
            self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        if not self.shadows:
            visual.quality.shadowsize = 0
            self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        # The context holds the shapes that are drawn, so the physics keeps the model's own.
        drawn = simplified(self._model) if self._quality == "draft" else self._model
        return mujoco.MjrContext(drawn, mujoco.mjtFontScale.mjFONTSCALE_50)


def simplified(model: mujoco.MjModel) -> mujoco.MjModel:
    """Return a copy that is only fit for drawing. Each corner of a face keeps its normal and its texture."""
    drawn = copy.copy(model)
    drawn.vis.quality.numslices, drawn.vis.quality.numstacks = _SLICES, _STACKS
    for mesh in np.flatnonzero(model.mesh_facenum >= _FEWEST_FACES):
        first_vertex, first = model.mesh_vertadr[mesh], model.mesh_faceadr[mesh]
        vertices = drawn.mesh_vert[first_vertex : first_vertex + model.mesh_vertnum[mesh]]
        rows = slice(first, first + model.mesh_facenum[mesh])
        vertices[:], kept = _cluster(vertices.astype(np.float64), model.mesh_face[rows])
        for name in ("mesh_face", "mesh_facenormal", "mesh_facetexcoord"):
            getattr(drawn, name)[first : first + len(kept)] = getattr(model, name)[rows][kept]
        drawn.mesh_facenum[mesh] = len(kept)
    return drawn


def _cluster(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each vertex's new place, and the indices of the faces that still have an area.

    The vertices in each cell of a grid meet at the point nearest to their faces' planes.
    """
    size = min(_CELL, np.ptp(vertices, axis=0).max() / _CELLS_ALONG)
    grid = ((vertices - vertices.min(0)) // size).astype(np.int64)
    _, cells, counts = np.unique(
        np.ravel_multi_index(tuple(grid.T), grid.max(0) + 1), return_inverse=True, return_counts=True
    )
    means = np.stack([np.bincount(cells, axis) for axis in vertices.T], 1) / counts[:, None]

    corners, in_cells = vertices[faces], cells[faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    lengths = np.linalg.norm(normals, axis=1).clip(1e-20)
    planes = normals[:, :, None] * normals[:, None] / lengths[:, None, None]
    quadrics, pulls = np.zeros((len(means), 3, 3)), np.zeros((len(means), 3, 1))
    for corner, own in zip(corners.swapaxes(0, 1), in_cells.T, strict=True):
        np.add.at(quadrics, own, planes)
        np.add.at(pulls, own, planes @ (corner - means[own])[..., None])
    quadrics += np.eye(3) * (_PULL * np.trace(quadrics, axis1=1, axis2=2) + 1e-20)[:, None, None]
    places = means + np.linalg.solve(quadrics, pulls)[..., 0].clip(-size, size)

    whole = np.flatnonzero((in_cells != np.roll(in_cells, 1, axis=1)).all(1))
    # Of the faces that now coincide, one is kept for each side from which it is seen.
    turned = (in_cells[whole].argmin(1)[:, None] + np.arange(3)) % 3
    _, firsts = np.unique(np.take_along_axis(in_cells[whole], turned, 1), axis=0, return_index=True)
    return places[cells], whole[np.sort(firsts)]
