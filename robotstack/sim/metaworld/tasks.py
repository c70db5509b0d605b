"""This module lists Meta-World's tasks, the two papers' protocols for them, and Burns's shifts."""

from math import ceil

from robotstack.core.robot import SuccessRule
from robotstack.sim.distractors import distractor_shifts
from robotstack.sim.shifts import METAWORLD_LIGHTING, TABLE_WOODS, Retexture, Shift
from robotstack.sim.task import Protocol, Task

HORIZON = 500
"""Meta-World's own episode length, in simulator steps."""

HU_TASKS = {
    "hammer": ("corner3", 125),
    "bin-picking": ("corner", 175),
    "button-press-topdown": ("corner", 125),
    "drawer-close": ("corner", 125),
    "door-open": ("corner3", 125),
    "window-close": ("corner", 125),
    "lever-pull": ("corner", 175),
    "coffee-pull": ("corner", 125),
}
"""The camera, and the episode's length in simulator steps."""

SENTENCES = {
    "hammer": "hammer the nail into the wall",
    "bin-picking": "move the cube from one bin to the other",
    "button-press-topdown": "press the button from above",
    "drawer-close": "close the drawer",
    "door-open": "open the door",
    "window-close": "close the window",
    "lever-pull": "pull the lever up",
    "coffee-pull": "pull the mug away from the coffee machine",
}
"""Any other task's sentence is the words of its name."""

BURNS_TASKS = ("assembly", "bin-picking", "button-press-topdown", "drawer-open", "hammer")

OTHER_TASKS = (
    *("basketball", "box-close", "button-press", "button-press-topdown-wall", "button-press-wall"),
    *("coffee-button", "coffee-push", "dial-turn", "disassemble", "door-close", "door-lock", "door-unlock"),
    *("faucet-close", "faucet-open", "hand-insert", "handle-press", "handle-press-side", "handle-pull"),
    *("handle-pull-side", "peg-insert-side", "peg-unplug-side", "pick-out-of-hole", "pick-place"),
    *("pick-place-wall", "plate-slide", "plate-slide-back", "plate-slide-back-side", "plate-slide-side"),
    *("push", "push-back", "push-wall", "reach", "reach-wall", "shelf-place", "soccer", "stick-pull"),
    *("stick-push", "sweep", "sweep-into", "window-open"),
)


def protocols(task: str) -> dict[str, Protocol]:
    """Return a task's protocols, the default first. One that Hu did not use keeps Meta-World's horizon."""
    camera, steps = HU_TASKS.get(task, ("corner", HORIZON))
    hu = Protocol((camera,), (224, 224), (), 2, ceil(steps / 2), SuccessRule("any", more_than=10))
    hand = ("hand_x", "hand_y", "hand_z", "gripper")
    burns = Protocol(("left_cap2",), (256, 256), hand, 1, HORIZON, SuccessRule("last"))
    if task in BURNS_TASKS and task not in HU_TASKS:
        return {"burns": burns, "hu": hu}
    return {"hu": hu, "burns": burns}


# Burns's places, which leave objects 0.06 above the table, and the last two near the floor beyond it.
_DISTRACTOR_PLACES = {
    "cracker_box": (0.5, 0.7, 0.06),
    "sugar_box": (-0.4, 0.4, 0.06),
    "tomato_soup_can": (0.3, 0.8, 0.06),
    "power_drill": (0.5, 0.6, 0.06),
    "mustard_bottle": (-0.5, 0.7, 0.06),
    "tuna_fish_can": (0.6, 0.7, 0.06),
    "pudding_box": (0.3, 0.3, 0.06),
    "gelatin_box": (0.3, 0.7, 0.06),
    "potted_meat_can": (0.28, 2.1, -0.8),
    "master_chef_can": (-1.1, 2.7, -0.8),
}


# right_cap2 sees at most a sliver of the two smaller sets. These are in its view, and not in left_cap2's.
# Hu's cameras would see both sets, so only Burns's protocol adds them.
_FOR_THE_RIGHT_CAMERA = {
    "distractor_easy": {"cracker_box": (-0.4, 0.75, 0.06)},
    "distractor_medium": {"sugar_box": (-0.4, 0.75, 0.06), "tomato_soup_can": (-0.36, 0.95, 0.06)},
}


SHIFTS: dict[str, Shift] = {
    **METAWORLD_LIGHTING,
    **{name: Retexture(wood, "table_wood", shininess=0.3) for name, wood in TABLE_WOODS.items()},
    **distractor_shifts(_DISTRACTOR_PLACES, _FOR_THE_RIGHT_CAMERA),
}

_ROBOT = "robotstack.sim.metaworld.robot:MetaWorldRobot"
TASKS = [
    Task(f"metaworld/{name}", _ROBOT, "metaworld", tuple(protocols(name)), SHIFTS)
    for name in dict.fromkeys([*HU_TASKS, *BURNS_TASKS, *OTHER_TASKS])
]
