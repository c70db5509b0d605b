"""This module adds YCB objects to a scene, as generated shapes or as their scans.

The scans are those of vikashplus/YCB_sim (Apache-2.0). Both forms collide alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image

from robotstack.core.files import cache_folder
from robotstack.core.messages import RobotstackError
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import GradedShift, Shift, Vector, add_material
from robotstack.sim.textures import Colour, packaging

if TYPE_CHECKING:
    from mujoco import MjsBody, MjSpec

SCANS_URL = "https://raw.githubusercontent.com/vikashplus/YCB_sim/57546b87f4724c947eadd4241a7892473febb88d/"

DRAWN_GROUP = 1  # the one geom group that every suite draws
OUT_OF_SIGHT = (0.0, 0.0, -50.0)  # where a body waits that an episode places only in its frames
_SCAN_TEXTURE_SIDE = 512  # the files have 4096, which takes 50 MB an object and adds nothing in a frame


@dataclass(frozen=True)
class Ycb:
    number: int
    shape: Literal["box", "cylinder"]
    half_size: Vector
    """Of the shape that collides, in metres."""
    colour: Colour
    scan_yaw: float
    """The turn, in radians, that squares the scan with the shape."""
    scan_centre: Vector
    """The middle of the scan's bounding box after that turn."""


OBJECTS = {
    "master_chef_can": Ycb(2, "cylinder", (0.05, 0.05, 0.07), (35, 60, 130), 0, (-0.017, -0.01, 0.07)),
    "cracker_box": Ycb(3, "box", (0.033, 0.08, 0.105), (190, 35, 30), 0.009, (-0.013, -0.014, 0.103)),
    "sugar_box": Ycb(4, "box", (0.021, 0.045, 0.088), (230, 205, 70), 0.035, (-0.007, -0.017, 0.088)),
    "tomato_soup_can": Ycb(5, "cylinder", (0.033, 0.033, 0.05), (170, 40, 35), 0, (-0.009, 0.084, 0.051)),
    "mustard_bottle": Ycb(6, "box", (0.048, 0.029, 0.096), (225, 190, 25), 0.428, (-0.004, -0.027, 0.092)),
    "tuna_fish_can": Ycb(7, "cylinder", (0.042, 0.042, 0.016), (60, 100, 170), 0, (-0.026, -0.022, 0.014)),
    "pudding_box": Ycb(8, "box", (0.045, 0.055, 0.018), (120, 70, 45), 1.091, (-0.016, 0.009, 0.019)),
    "gelatin_box": Ycb(9, "box", (0.036, 0.044, 0.014), (200, 60, 70), -0.227, (-0.024, -0.003, 0.014)),
    "potted_meat_can": Ycb(10, "box", (0.048, 0.026, 0.041), (40, 65, 120), -0.044, (-0.034, -0.025, 0.039)),
    "power_drill": Ycb(35, "box", (0.092, 0.094, 0.029), (205, 80, 30), -0.017, (-0.045, 0.012, 0.025)),
}

DISTRACTOR_SETS = {
    "distractor_easy": ("cracker_box",),
    "distractor_medium": ("sugar_box", "tomato_soup_can", "power_drill"),
    "distractor_hard": (
        *("sugar_box", "tomato_soup_can", "power_drill", "mustard_bottle", "tuna_fish_can"),
        *("pudding_box", "gelatin_box", "potted_meat_can", "master_chef_can"),
    ),
}


@dataclass(frozen=True)
class Distractors(GradedShift):
    """At a lower strength each object is smaller, and covers that share of its area in a frame."""

    kind = "distractor"
    places: Mapping[str, Vector]
    """Where each YCB object's base stands, in the world. Objects are fixed there, and do collide."""
    for_burns: Mapping[str, Vector]
    """More of them, which only Burns's protocol has."""

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        more = self.for_burns if options.protocol == "burns" else {}
        for name, place in [*self.places.items(), *more.items()]:
            add_distractor(scene, name, place, options.distractors, scale=self.strength**0.5)


def distractor_shifts(places: Mapping[str, Vector], for_burns: Mapping | None = None) -> dict[str, Shift]:
    """Return Burns's sets of 1, 3 and 9 objects, from a place for each of the ten. `for_burns` is by set."""
    return {
        shift: Distractors({name: places[name] for name in names}, (for_burns or {}).get(shift, {}))
        for shift, names in DISTRACTOR_SETS.items()
    }


def add_distractor(
    scene: "MjSpec", name: str, base: Vector, source: str, *, collides: bool = True, scale: float = 1.0
) -> "MjsBody":
    """Add an object that stands on `base`. `source` is `generated`, `ycb`, or a folder of scans."""
    import mujoco

    item = OBJECTS[name]
    x, y, z = (scale * side for side in item.half_size)
    # A body of its own, after all others, leaves the ids of the scene's bodies and geoms as they were.
    body = scene.worldbody.add_body(pos=np.add(base, (0, 0, z)))
    kind, size = (mujoco.mjtGeom.mjGEOM_BOX, (x, y, z))
    if item.shape == "cylinder":
        kind, size = (mujoco.mjtGeom.mjGEOM_CYLINDER, (x, z, 0))
    shape = body.add_geom(type=kind, size=size, group=DRAWN_GROUP, rgba=(1, 1, 1, 1))
    shape.contype = shape.conaffinity = int(collides)
    if source == "generated":
        shape.material = add_material(scene, packaging(item.colour, item.number), cube=True).name
        return body
    shape.rgba = (0, 0, 0, 0)
    stem = f"{item.number:03}_{name}"
    mesh_file = _scan_file(f"meshes/{stem}.msh", source)
    with Image.open(_scan_file(f"textures/{stem}.png", source)) as texture:
        image = np.asarray(texture.convert("RGB").resize((_SCAN_TEXTURE_SIDE,) * 2, Image.Resampling.BOX))
    material = add_material(scene, image, cube=False)
    scene.add_mesh(name=material.name, file=str(mesh_file), scale=[scale] * 3)
    body.add_geom(
        type=mujoco.mjtGeom.mjGEOM_MESH,
        meshname=material.name,
        material=material.name,
        pos=-scale * np.array(item.scan_centre),
        quat=(np.cos(item.scan_yaw / 2), 0, 0, np.sin(item.scan_yaw / 2)),
        contype=0,
        conaffinity=0,
        group=DRAWN_GROUP,
        rgba=(1, 1, 1, 1),
    )
    return body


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
