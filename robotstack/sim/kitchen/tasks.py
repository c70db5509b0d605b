"""This module holds the kitchen's five goals, the papers' control of the arm, and Burns's ten shifts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from robotstack.sim import textures
from robotstack.sim.distractors import distractor_shifts
from robotstack.sim.shifts import Lighting, Retexture, Shift
from robotstack.sim.task import Task

START_POSE = np.array([0.101, -1.763, 1.890, -2.477, 0.325, 0.829, 1.625, 0.04, 0.04])
STEP_SECONDS = 0.08
ACTION_SCALE = 2 * np.pi * STEP_SECONDS
"""How far ahead of its joint an action of 1 puts the position target: an action is turns a second."""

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


@dataclass(frozen=True)
class Goal:
    joint: str
    value: float
    site: str
    """The handle, which the reward draws the hand to."""
    body: str
    camera: str
    """The one that Hu's protocol uses."""


GOALS = {
    "knob1_on": Goal("knob_Joint_1", -1.57, "knob1_site", "knob 1", "left_cap2"),
    "light_on": Goal("light_switch", -0.7, "light_site", "lightswitchroot", "right_cap2"),
    "sdoor_open": Goal("slide_cabinet", 0.44, "slide_site", "slidelink", "right_cap2"),
    "ldoor_open": Goal("left_hinge_cabinet", -1.25, "hinge_site1", "hingeleftdoor", "left_cap2"),
    "micro_open": Goal("microwave", -1.25, "microhandle_site", "microdoorroot", "left_cap2"),
}

SHIFTS: dict[str, Shift] = {
    "cast_left": Lighting({0: (-1, -1, -1)}),
    "cast_right": Lighting({1: (-1, 0, -1)}),
    "brighter": Lighting({0: (0, 0, -1), 1: (0, 0, -1)}),
    "darker": Lighting({0: (1, 1, 1), 1: (-1, 1, 1)}),
    **{  # the sliding cabinet's box and door, without the handle
        name: Retexture(image, "M_slide_blue", repeat=3, reflectance=0.7, shininess=0.4)
        for name, image in _CABINET_SURFACES.items()
    },
    **distractor_shifts(_DISTRACTOR_PLACES),
}

_ROBOT = "robotstack.sim.kitchen.robot:KitchenRobot"
TASKS = [
    Task(f"kitchen/{name}", _ROBOT, "gymnasium_robotics", ("hu", "burns"), SHIFTS, objects=(goal.body,))
    for name, goal in GOALS.items()
]
