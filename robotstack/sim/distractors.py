"""Adds a YCB object to a scene, as a generated shape or as the real scan. Both collide alike."""

from typing import TYPE_CHECKING

import numpy as np

from robotstack.sim import textures
from robotstack.sim.materials import add_material
from robotstack.sim.ycb import OBJECTS, Vector, scan_files

if TYPE_CHECKING:
    from mujoco import MjsBody, MjsGeom, MjSpec

_DRAWN_GROUP = 1  # the one geom group that every suite draws
_SCAN_TEXTURE_SIDE = 512  # the files have 4096, which takes 50 MB an object and adds nothing in a frame


def add_distractor(
    scene: "MjSpec", name: str, base: Vector, source: str, *, collides: bool = True
) -> "MjsBody":
    """`source` is `generated`, `ycb`, or a folder of scans."""
    import mujoco

    item = OBJECTS[name]
    x, y, z = item.half_size
    # A body of its own, after all others, leaves the ids of the scene's bodies and geoms as they were.
    body = scene.worldbody.add_body(pos=np.add(base, (0, 0, z)))
    kind, size = (mujoco.mjtGeom.mjGEOM_BOX, (x, y, z))
    if item.shape == "cylinder":
        kind, size = (mujoco.mjtGeom.mjGEOM_CYLINDER, (x, z, 0))
    shape = body.add_geom(
        type=kind, size=size, contype=1, conaffinity=1, group=_DRAWN_GROUP, rgba=(1, 1, 1, 1)
    )
    if not collides:
        shape.contype = shape.conaffinity = 0
    if source == "generated":
        shape.material = add_material(
            scene, textures.packaging(item.colour, int(item.number)), cube=True
        ).name
    else:
        shape.rgba = (0, 0, 0, 0)
        _add_scan(scene, body, name, source)
    return body


def _add_scan(scene: "MjSpec", body: "MjsBody", name: str, source: str) -> "MjsGeom":
    import mujoco
    from PIL import Image

    item = OBJECTS[name]
    mesh_file, texture_file = scan_files(name, source)
    with Image.open(texture_file) as texture:
        image = np.asarray(texture.convert("RGB").resize((_SCAN_TEXTURE_SIDE,) * 2, Image.Resampling.BOX))
    material = add_material(scene, image, cube=False)
    scene.add_mesh(name=material.name, file=str(mesh_file))
    return body.add_geom(
        type=mujoco.mjtGeom.mjGEOM_MESH,
        meshname=material.name,
        material=material.name,
        pos=np.negative(item.scan_centre),
        quat=(np.cos(item.scan_yaw / 2), 0, 0, np.sin(item.scan_yaw / 2)),
        contype=0,
        conaffinity=0,
        group=_DRAWN_GROUP,
        rgba=(1, 1, 1, 1),
    )
