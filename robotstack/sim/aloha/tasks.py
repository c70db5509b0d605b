"""This module lists the simulated ALOHA's tasks, and the shifts of its table."""

import math
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

from robotstack.sim.distractors import OBJECTS, distractor_shifts
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import METAWORLD_LIGHTING, TABLE_WOODS, Lighting, Retexture, Shift
from robotstack.sim.task import Task

if TYPE_CHECKING:
    from mujoco import MjsGeom, MjSpec

UNTIDY = "untidy"
"""The protocol whose scene is a lab, and whose episodes leave time for a person's waits."""
SCREWDRIVER = "screwdriver"
"""The body and its free joint, whose origin is the middle of the handle. Its geoms' names start so too."""
SPREAD = (0.11, 0.15, 10.0)
"""How far a placement's x and y, in metres, and its yaw, in degrees, stray to either side."""
_CLEARANCE = 0.1  # metres from a distractor's side to where the middle of a task file's object may start
# Along the table's near and far edges: in the top camera's view, and clear of the arms' work around y = 0.5.
_DISTRACTOR_PLACES = {
    "cracker_box": (0.22, 0.85, 0.0),
    "sugar_box": (-0.25, 0.8, 0.0),
    "tomato_soup_can": (0.27, 0.28, 0.0),
    "power_drill": (0.1, 0.85, 0.0),
    "mustard_bottle": (0.38, 0.85, 0.0),
    "tuna_fish_can": (-0.1, 0.29, 0.0),
    "pudding_box": (-0.3, 0.3, 0.0),
    "gelatin_box": (0.12, 0.28, 0.0),
    "potted_meat_can": (-0.11, 0.88, 0.0),
    "master_chef_can": (-0.43, 0.85, 0.0),
}


class MovedAndRelit(Shift):
    """The paper moves the screwdriver and the light for its test, and does not say how far."""

    kind = "placement"

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        # About half of the placements then lie where no demonstration's did.
        scene.body(SCREWDRIVER).pos[:2] += (-0.04, 0.06)
        # All three lights, which surround the table, now shine from its right, and lower.
        Lighting({0: (-1, 0.5, -0.5), 1: (-1, 0, -0.5), 2: (-1, -0.5, -0.5)}).apply(scene, options)


def table_top(scene: "MjSpec") -> list["MjsGeom"]:
    """The table's mesh has no texture coordinates, so a box of its size is drawn in its place."""
    import mujoco

    if drawn := [geom for geom in scene.geoms if geom.name == "drawn_table"]:
        return drawn
    scene.geom("table").rgba = (0, 0, 0, 0)
    body = scene.worldbody.add_body(pos=(0, 0.6, -0.015))
    box, size = mujoco.mjtGeom.mjGEOM_BOX, (0.6096, 0.381, 0.015)
    return [body.add_geom(name="drawn_table", type=box, size=size, contype=0, conaffinity=0)]


def _table_as_drawn(scene: "MjSpec") -> list["MjsGeom"]:
    """The mesh shows only a straight grain, but lacks the box's highlight, which no faint shift may add."""
    return [geom for geom in scene.geoms if geom.name == "drawn_table"] or [scene.geom("table")]


SHIFTS: dict[str, Shift] = {
    **METAWORLD_LIGHTING,
    **{
        name: Retexture(wood, table_top, cube=False, faded=_table_as_drawn)
        for name, wood in TABLE_WOODS.items()
    },
    **distractor_shifts(_DISTRACTOR_PLACES),
}
# Its objects lie up to the table's near edge, so all distractors stand along the far one.
_FAR_PLACES = {
    name: (x, y, z) if y > 0.5 else (1.5 * x, 0.95, z) for name, (x, y, z) in _DISTRACTOR_PLACES.items()
}
_TABLETOP_SHIFTS = SHIFTS | distractor_shifts(_FAR_PLACES)


def distractors_around(areas: Sequence[Sequence[tuple[float, float]]]) -> dict[str, Shift]:
    """Return the sets of distractors, each moved along the table's edges until it is clear of these areas."""
    edges = [(x / 20, y, 0.0) for x, y in product(range(-11, 12), (0.28, 0.85, 0.95))]
    places: dict[str, tuple[float, float, float]] = {}
    radii = {name: math.hypot(*item.half_size[:2]) for name, item in OBJECTS.items()}

    def is_clear(name: str, place: tuple[float, float, float]) -> bool:
        gaps = (
            [max(low - at, at - high, 0) for at, (low, high) in zip(place, a, strict=False)] for a in areas
        )
        return all(math.hypot(*gap) > radii[name] + _CLEARANCE for gap in gaps) and all(
            math.dist(place, at) > 0.7 * (radii[name] + radii[other]) for other, at in places.items()
        )

    for name, usual in _DISTRACTOR_PLACES.items():
        nearest = sorted([usual, *edges], key=lambda place: math.dist(place, usual))
        places[name] = next((place for place in nearest if is_clear(name, place)), (usual[0], 1.2, 0.0))
    return distractor_shifts(places)


EMPTY_TABLE = Task(
    "aloha/empty", "robotstack.sim.taskfile.robot:EmptyTable", "gym_aloha", ("act", UNTIDY), SHIFTS, False
)
TASKS = [
    Task(f"aloha/{name}", f"robotstack.sim.aloha.{name}:{robot}", "gym_aloha", ("act", UNTIDY), shifts)
    for name, robot, shifts in (
        ("transfer_cube", "TransferCube", SHIFTS),
        ("insertion", "Insertion", SHIFTS),
        ("screwdriver", "Screwdriver", {**SHIFTS, "burns_test": MovedAndRelit()}),
        ("tabletop", "Tabletop", _TABLETOP_SHIFTS),
    )
]
