"""This module holds the kitchen's five goals, the papers' reward and protocols, and Burns's ten shifts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from robotstack.core.robot import SuccessRule
from robotstack.sim import textures
from robotstack.sim.shifts import Lighting, Retexture, Shift, distractor_shifts
from robotstack.sim.task import Protocol, Task

FIXTURE_RANGES = {
    "knob_Joint_1": 1.57,
    "knob_Joint_2": 1.57,
    "knob_Joint_3": 1.57,
    "knob_Joint_4": 1.57,
    "light_switch": 0.7,
    "slide_cabinet": 0.44,
    "left_hinge_cabinet": 1.57,
    "right_hinge_cabinet": 1.57,
    "microwave": 2.094,
}
"""The furniture's joints, which rest at 0, with the length of their travel."""

KETTLE_REST = (-0.269, 0.35, 1.619)

# In the papers' model the kettle has three slides and three hinges, which follow the fixtures.
_RANGES = np.array([*FIXTURE_RANGES.values(), 3.0, 3.0, 3.0, 6.28, 6.28, 6.28])
_SOLVED_SHARE, _BONUS_SHARES = 0.15, (0.25, 0.75)

JOINT_NAMES = (*(f"joint{number}" for number in range(1, 8)), "finger_joint1", "finger_joint2")
CAMERAS = ("left_cap2", "right_cap2")

FURNITURE_NOISE = {"hu": 0.0, "burns": 0.1}
"""How far each protocol's reset may move the furniture along each axis, in metres."""

EPISODE_STEPS = 50
SUCCESS_RULE = SuccessRule("any", more_than=5)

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

    def targets(self) -> np.ndarray:
        """Return the 15 object joints when the task is done: all but its own stay at rest."""
        fixtures = [self.value if joint == self.joint else 0.0 for joint in FIXTURE_RANGES]
        return np.array([*fixtures, *KETTLE_REST, 0.0, 0.0, 0.0])

    def protocol(self, paper: str) -> Protocol:
        if paper == "hu":
            return Protocol((self.camera,), (224, 224), (), 1, EPISODE_STEPS, SUCCESS_RULE)
        return Protocol(CAMERAS[:1], (256, 256), JOINT_NAMES, 1, EPISODE_STEPS, SUCCESS_RULE)


GOALS = {
    "knob1_on": Goal("knob_Joint_1", -1.57, "knob1_site", "knob 1", "left_cap2"),
    "light_on": Goal("light_switch", -0.7, "light_site", "lightswitchroot", "right_cap2"),
    "sdoor_open": Goal("slide_cabinet", 0.44, "slide_site", "slidelink", "right_cap2"),
    "ldoor_open": Goal("left_hinge_cabinet", -1.25, "hinge_site1", "hingeleftdoor", "left_cap2"),
    "micro_open": Goal("microwave", -1.25, "microhandle_site", "microdoorroot", "left_cap2"),
}


def is_solved(errors: np.ndarray) -> bool:
    """Judge the 15 joints' errors. Disturbing another object fails, as does overshooting."""
    return bool(np.all(np.abs(errors) < _SOLVED_SHARE * _RANGES))


def reward(errors: np.ndarray, hand_distance: float) -> float:
    """Return the papers' reward, from the 15 joints' errors and the hand's distance to the handle."""
    bonus = sum(0.5 for share in _BONUS_SHARES if np.all(np.abs(errors) < share * _RANGES))
    return float(bonus - np.abs(errors).sum() - 0.5 * hand_distance)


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

TASKS = [
    Task(
        f"kitchen/{name}",
        "robotstack.sim.kitchen.robot:KitchenRobot",
        "gymnasium_robotics",
        ("hu", "burns"),
        SHIFTS,
        objects=(goal.body,),
    )
    for name, goal in GOALS.items()
]
