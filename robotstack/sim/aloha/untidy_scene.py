"""This module puts the ALOHA in a lab: a pale table, shadows, a busy floor, and imperfect cameras.

It changes only what the cameras see, so a seed is the same episode as in the published scene.
"""

from typing import TYPE_CHECKING

import numpy as np

from robotstack.sim import textures
from robotstack.sim.aloha.tasks import table_top
from robotstack.sim.field_shifts import SensorNoise
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import FrameEffect, Retexture, Shift, add_material

if TYPE_CHECKING:
    from mujoco import MjData, MjSpec

    from robotstack.sim.robot import SimRobot

_FLOOR, _ROOM = -0.75, 2.2  # metres: the floor's height, and from the table's middle to each wall
_MIDDLE = np.array([0.0, 0.6])
_BOXES, _LOOSE_BOXES = 28, 4
_LOOSE = "untidy_loose"
# These are standard deviations between episodes, along each axis.
_CREEP, _CREEP_TURN = 0.003, 0.5  # metres and degrees: together, 3 pixels of the top camera's 480 x 640
_PUSHED = 0.08  # metres, of a loose box
_DAYLIGHT = 0.12  # of a light's direction, which is a unit vector
_SHADOW_MAP, _SHADOW_REACH = 512, 0.9  # pixels a side, and metres from the table's middle


class UntidyScene(Shift):
    """This shift lies under all others, so another table or light replaces the lab's own."""

    kind = "untidy"

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        import mujoco

        # Clipping planes follow the scene's size, which the room would change.
        plain = scene.compile().stat
        scene.stat.extent, scene.stat.center = plain.extent, plain.center
        # A software renderer takes longer to fill the stock map of 4,096 pixels than to draw the frame.
        scene.visual.quality.shadowsize = _SHADOW_MAP
        scene.visual.map.shadowclip = _SHADOW_REACH / plain.extent
        for light in scene.lights:
            light.diffuse = (0.5, 0.48, 0.44) if light.castshadow else (0.15, 0.15, 0.17)
        scene.visual.headlight.diffuse = (0.15, 0.15, 0.15)
        birch = Retexture(lambda: textures.wood((170, 156, 132), rings=5, seed=11), table_top, cube=False)
        birch.apply(scene, options)

        def add_box(centre: np.ndarray, half_size: np.ndarray, material: str, name: str = "") -> None:
            body = scene.worldbody.add_body(name=name, pos=centre)
            box = mujoco.mjtGeom.mjGEOM_BOX
            geom = body.add_geom(type=box, size=half_size, material=material, contype=0, conaffinity=0)
            geom.rgba = (1, 1, 1, 1)

        random = np.random.default_rng(0)
        tiles = add_material(scene, textures.mosaic((105, 110, 115), tiles=14, seed=12), cube=False).name
        add_box(np.append(_MIDDLE, _FLOOR - 0.01), np.array([_ROOM, _ROOM, 0.01]), tiles)
        colours = (150, 110, 70), (40, 60, 120), (170, 45, 40), (45, 45, 50), (205, 205, 195)
        labels = [
            add_material(scene, textures.packaging(colour, seed)[::4, ::4], cube=True).name
            for seed, colour in enumerate(colours)
        ]
        for index, side in enumerate([(1, 0), (0, 1), (-1, 0), (0, -1)]):
            half_size = np.append(np.where(side, 0.01, _ROOM), 1.3)
            add_box(np.append(_MIDDLE + _ROOM * np.array(side), _FLOOR + 1.3), half_size, labels[-1 - index])
        for index, angle in enumerate(np.linspace(0, 2 * np.pi, _BOXES, endpoint=False)):
            half_size = random.uniform((0.05, 0.05, 0.03), (0.2, 0.2, 0.3))
            around = random.uniform(1, 1.4) * np.array([1.15 * np.cos(angle), 0.85 * np.sin(angle)])
            name = f"{_LOOSE}_{index}" if index % (_BOXES // _LOOSE_BOXES) == 2 else ""
            centre = np.append(_MIDDLE + around, _FLOOR + half_size[2])
            add_box(centre, half_size, labels[index % len(labels)], name)

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        from scipy.spatial.transform import Rotation

        model = robot.model
        develop = SensorNoise().start_episode(robot, random).develop
        moves = random.normal(0, _CREEP, (model.ncam, 3))
        turns = Rotation.from_rotvec(random.normal(0, _CREEP_TURN, (model.ncam, 3)), degrees=True).as_matrix()
        slant = random.normal(0, _DAYLIGHT, 3)
        pushes = np.zeros((model.ngeom, 3))
        for body in map(model.body, range(model.nbody)):
            if body.name.startswith(_LOOSE):
                pushes[model.geom_bodyid == body.id, :2] = random.normal(0, _PUSHED, 2)

        def pose(posed: "MjData") -> None:
            frames = posed.cam_xmat.reshape(-1, 3, 3)
            posed.cam_xpos += np.einsum("cij,cj->ci", frames, moves)
            posed.cam_xmat = (frames @ turns).reshape(-1, 9)
            directions = posed.light_xdir + slant
            posed.light_xdir = directions / np.linalg.norm(directions, axis=1, keepdims=True)
            # A shadow map is centred on its light's ray, which therefore has to meet the table's middle.
            posed.light_xpos = np.append(_MIDDLE, 0) - 2 * posed.light_xdir
            posed.geom_xpos += pushes

        return FrameEffect(pose, develop)
