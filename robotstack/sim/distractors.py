"""This module adds one of ten YCB objects to a scene, as a generated shape or as its scan.

The scans are those of vikashplus/YCB_sim (Apache-2.0). Both forms collide alike.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.core.files import cache_folder
from robotstack.sim.textures import Colour, add_material, packaging

if TYPE_CHECKING:
    from mujoco import MjsBody, MjSpec

Vector = tuple[float, float, float]

SCANS_URL = "https://raw.githubusercontent.com/vikashplus/YCB_sim/57546b87f4724c947eadd4241a7892473febb88d/"

_DRAWN_GROUP = 1  # the one geom group that every suite draws
_SCAN_TEXTURE_SIDE = 512  # the files have 4096, which takes 50 MB an object and adds nothing in a frame


@dataclass(frozen=True)
class YcbObject:
    number: str
    shape: Literal["box", "cylinder"]
    half_size: Vector
    """Of the shape that collides, in metres."""
    colour: Colour
    scan_yaw: float
    """The turn, in radians, that squares the scan with the shape."""
    scan_centre: Vector
    """The middle of the scan's bounding box after that turn."""


OBJECTS = {
    "master_chef_can": YcbObject(
        "002", "cylinder", (0.05, 0.05, 0.07), (35, 60, 130), 0, (-0.017, -0.01, 0.07)
    ),
    "cracker_box": YcbObject(
        "003", "box", (0.033, 0.08, 0.105), (190, 35, 30), 0.009, (-0.013, -0.014, 0.103)
    ),
    "sugar_box": YcbObject(
        "004", "box", (0.021, 0.045, 0.088), (230, 205, 70), 0.035, (-0.007, -0.017, 0.088)
    ),
    "tomato_soup_can": YcbObject(
        "005", "cylinder", (0.033, 0.033, 0.05), (170, 40, 35), 0, (-0.009, 0.084, 0.051)
    ),
    "mustard_bottle": YcbObject(
        "006", "box", (0.048, 0.029, 0.096), (225, 190, 25), 0.428, (-0.004, -0.027, 0.092)
    ),
    "tuna_fish_can": YcbObject(
        "007", "cylinder", (0.042, 0.042, 0.016), (60, 100, 170), 0, (-0.026, -0.022, 0.014)
    ),
    "pudding_box": YcbObject(
        "008", "box", (0.045, 0.055, 0.018), (120, 70, 45), 1.091, (-0.016, 0.009, 0.019)
    ),
    "gelatin_box": YcbObject(
        "009", "box", (0.036, 0.044, 0.014), (200, 60, 70), -0.227, (-0.024, -0.003, 0.014)
    ),
    "potted_meat_can": YcbObject(
        "010", "box", (0.048, 0.026, 0.041), (40, 65, 120), -0.044, (-0.034, -0.025, 0.039)
    ),
    "power_drill": YcbObject(
        "035", "box", (0.092, 0.094, 0.029), (205, 80, 30), -0.017, (-0.045, 0.012, 0.025)
    ),
}


def add_distractor(
    scene: "MjSpec", name: str, base: Vector, source: str, *, collides: bool = True
) -> "MjsBody":
    """Add an object that stands on `base`. `source` is `generated`, `ycb`, or a folder of scans."""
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
        shape.material = add_material(scene, packaging(item.colour, int(item.number)), cube=True).name
    else:
        shape.rgba = (0, 0, 0, 0)
        _add_scan(scene, body, name, source)
    return body


def _add_scan(scene: "MjSpec", body: "MjsBody", name: str, source: str) -> None:
    import mujoco
    from PIL import Image

    item = OBJECTS[name]
    stem = f"{item.number}_{name}"
    mesh_file = _scan_file(f"meshes/{stem}.msh", source)
    with Image.open(_scan_file(f"textures/{stem}.png", source)) as texture:
        image = np.asarray(texture.convert("RGB").resize((_SCAN_TEXTURE_SIDE,) * 2, Image.Resampling.BOX))
    material = add_material(scene, image, cube=False)
    scene.add_mesh(name=material.name, file=str(mesh_file))
    body.add_geom(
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


def _scan_file(file: str, source: str) -> Path:
    """Return a file of YCB_sim whose checksum is right. `source` is `ycb`, to download it, or a folder."""
    import pooch

    lines = Path(__file__).with_name("ycb_checksums.txt").read_text().splitlines()
    checksum = dict(line.split() for line in lines)[file]
    if source == "ycb":
        try:
            return Path(pooch.retrieve(SCANS_URL + file, checksum, file, cache_folder("ycb")))
        except (OSError, ValueError) as error:
            raise RobotstackError(
                f"Cannot download {SCANS_URL + file} ({str(error)[:200]}). Copy that repository here and "
                "pass its folder as --distractors, or use --distractors generated."
            ) from error
    path = Path(source).expanduser() / file
    if not path.is_file() or pooch.file_hash(str(path)) != checksum:
        raise RobotstackError(
            f"{path} is missing, or is not the file at {SCANS_URL + file}. "
            "For --distractors give `generated`, `ycb`, or a folder with YCB_sim's meshes/ and textures/."
        )
    return path.resolve()
