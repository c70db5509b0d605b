"""The kitchen's five tasks, the two papers' protocols, and Burns's ten shifts."""

from functools import partial
from typing import TYPE_CHECKING

from robotstack.core.robot import SuccessRule
from robotstack.sim import textures
from robotstack.sim.kitchen.goals import GOALS
from robotstack.sim.protocols import Protocol
from robotstack.sim.shifts import Lighting, Retexture, Shift, distractor_shifts
from robotstack.sim.task import Task

if TYPE_CHECKING:
    from mujoco import MjsGeom, MjSpec

JOINT_NAMES = (*(f"joint{number}" for number in range(1, 8)), "finger_joint1", "finger_joint2")
CAMERAS = ("left_cap2", "right_cap2")

FURNITURE_NOISE = {"hu": 0.0, "burns": 0.1}
"""How far each protocol's reset may move the furniture along each axis, in metres."""

_HU_CAMERAS = {
    "knob1_on": "left_cap2",
    "light_on": "right_cap2",
    "sdoor_open": "right_cap2",
    "ldoor_open": "left_cap2",
    "micro_open": "left_cap2",
}
_OBJECTS = {
    "knob1_on": "knob 1",
    "light_on": "lightswitchroot",
    "sdoor_open": "slidelink",
    "ldoor_open": "hingeleftdoor",
    "micro_open": "microdoorroot",
}
EPISODE_STEPS = 50
SUCCESS_RULE = SuccessRule("any", more_than=5)
_SHARED = partial(Protocol, action_repeat=1, episode_steps=EPISODE_STEPS, success_rule=SUCCESS_RULE)

PROTOCOLS = {
    name: {"hu": _SHARED((camera,), (224, 224), ()), "burns": _SHARED(CAMERAS[:1], (256, 256), JOINT_NAMES)}
    for name, camera in _HU_CAMERAS.items()
}
"""By task, then by paper."""

# The cracker box's place is Burns's. The others are ours: on the stove and the counter, in both cameras'
# view, and clear of the arm, the kettle and the microwave's door.
_DISTRACTOR_PLACES = {
    "cracker_box": (0.25, 0.55, 1.6),
    "sugar_box": (0.2, 0.5, 1.62),
    "tomato_soup_can": (0.02, 0.42, 1.62),
    "power_drill": (0.1, 0.72, 1.62),
    "mustard_bottle": (-0.1, 0.75, 1.62),
    "tuna_fish_can": (0.2, 0.32, 1.62),
    "pudding_box": (0.38, 0.42, 1.62),
    "gelatin_box": (0.08, 0.27, 1.62),
    "potted_meat_can": (0.36, 0.62, 1.62),
    "master_chef_can": (0.28, 0.85, 1.62),
}

_CABINET_SURFACES = {
    "wood2": partial(textures.wood, (174, 121, 79), rings=18, seed=4),
    "metal2": partial(textures.metal, (162, 162, 162), seed=5),
    "tile1": partial(textures.mosaic, (59, 110, 122), tiles=16, seed=6),
}


def _sliding_cabinet(scene: "MjSpec") -> list["MjsGeom"]:
    """The cabinet's box and door, without the handle."""
    return [geom for geom in scene.geoms if geom.material == "M_slide_blue"]


SHIFTS: dict[str, Shift] = {
    "cast_left": Lighting({0: (-1, -1, -1)}),
    "cast_right": Lighting({1: (-1, 0, -1)}),
    "brighter": Lighting({0: (0, 0, -1), 1: (0, 0, -1)}),
    "darker": Lighting({0: (1, 1, 1), 1: (-1, 1, 1)}),
    **{
        name: Retexture(image, _sliding_cabinet, repeat=3, reflectance=0.7, shininess=0.4)
        for name, image in _CABINET_SURFACES.items()
    },
    **distractor_shifts(_DISTRACTOR_PLACES),
}

TASKS = [
    Task(
        f"kitchen/{name}",
        "robotstack.sim.kitchen.robot:KitchenRobot",
        "gymnasium_robotics",
        tuple(PROTOCOLS[name]),
        SHIFTS,
        objects=(_OBJECTS[name],),
    )
    for name in GOALS
]
