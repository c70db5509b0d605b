"""The screwdriver task's scene, and its test condition. MuJoCo loads only when the scene is built."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import Lighting, Shift

if TYPE_CHECKING:
    from mujoco import MjSpec

SCREWDRIVER = "screwdriver"
"""The body and its free joint, whose origin is the middle of the handle. Its geoms' names start so too."""
HANDLE_RADIUS, HANDLE_LENGTH = 0.014, 0.11
SHAFT_RADIUS, SHAFT_LENGTH = 0.003, 0.09
HOME = (0.11, 0.5, HANDLE_RADIUS)
"""The middle of the placements. The shaft points along x, at the right arm."""
SPREAD = (0.11, 0.15, 10.0)
"""How far a placement's x and y, in metres, and its yaw, in degrees, stray to either side."""

_ORANGE, _BLACK, _STEEL = (1, 0.55, 0, 1), (0.05, 0.05, 0.05, 1), (0.8, 0.8, 0.85, 1)


@dataclass(frozen=True)
class MovedAndRelit(Shift):
    """The paper moves the screwdriver and the light for its test, and does not say how far."""

    kind = "placement"
    offset: tuple[float, float] = (-0.04, 0.06)
    """Added to every placement, in metres. About half of them then lie where no demonstration's did."""

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        scene.body(SCREWDRIVER).pos[:2] += self.offset
        # All three lights, which surround the table, now shine from its right, and lower.
        Lighting({0: (-1, 0.5, -0.5), 1: (-1, 0, -0.5), 2: (-1, -0.5, -0.5)}).apply(scene, options)


def screwdriver_scene() -> "MjSpec":
    import mujoco

    from robotstack.sim.aloha.robot import load_scene

    scene = load_scene("bimanual_viperx_transfer_cube.xml")
    for key in scene.keys:
        key.delete()
    scene.detach_body(scene.body("box"))
    _add_screwdriver(scene)

    # A mesh touches a box at one point, on which a long handle would rock. Two boxes touch at several.
    table = scene.geom("table")
    table.contype = table.conaffinity = 0
    scene.body("table").add_geom(
        name="table_top",
        type=mujoco.mjtGeom.mjGEOM_BOX,
        pos=(0, 0, -0.05),
        size=(0.6096, 0.381, 0.05),
        group=3,
    )

    # The stock top view is too wide to show the handle well, and the wrists' too narrow to show the table.
    for camera in ("top", "left_wrist", "right_wrist"):
        scene.camera(camera).fovy = 58
    scene.worldbody.add_camera(name="front", pos=(0, -0.05, 0.25), xyaxes=(1, 0, 0, 0, 0.25, 1), fovy=58)
    return scene


def _add_screwdriver(scene: "MjSpec") -> None:
    import mujoco

    shapes = mujoco.mjtGeom
    body = scene.worldbody.add_body(name=SCREWDRIVER, pos=HOME, explicitinertial=True)
    body.mass, body.ipos, body.inertia = 0.08, (0.02, 0, 0), (2e-5, 2e-4, 2e-4)
    body.add_freejoint(name=SCREWDRIVER)
    neck, tip = HANDLE_LENGTH / 2, HANDLE_LENGTH / 2 + SHAFT_LENGTH

    # The handle has flats, so it does not roll. Its rubber resists a twist between the fingers.
    body.add_geom(
        name=f"{SCREWDRIVER}_handle",
        type=shapes.mjGEOM_BOX,
        size=(neck, HANDLE_RADIUS, HANDLE_RADIUS),
        rgba=_ORANGE,
        condim=4,
        friction=(1.0, 0.01, 0.0001),
        solref=(0.01, 1),
    )
    body.add_geom(
        name=f"{SCREWDRIVER}_shaft",
        type=shapes.mjGEOM_CAPSULE,
        fromto=(neck, 0, 0, tip - 0.01, 0, 0),
        size=(SHAFT_RADIUS, 0, 0),
        rgba=_STEEL,
    )
    drawn_only = {"contype": 0, "conaffinity": 0}
    body.add_geom(
        type=shapes.mjGEOM_CYLINDER,
        fromto=(neck, 0, 0, neck + 0.012, 0, 0),
        size=(0.009, 0, 0),
        rgba=_BLACK,
        **drawn_only,
    )
    blade = np.array([0.008, 0.004, 0.001])
    body.add_geom(type=shapes.mjGEOM_BOX, pos=(tip - blade[0], 0, 0), size=blade, rgba=_STEEL, **drawn_only)
