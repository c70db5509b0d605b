"""This module holds Hu's robosuite tasks. Burns does not use them, so their shifts' values are ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from robotstack.sim.distractors import DISTRACTOR_SETS, distractor_shifts
from robotstack.sim.shifts import TABLE_WOODS, Lighting, Retexture, Shift
from robotstack.sim.task import Task

# These scenes have one light, from nearly straight above.
_LIGHTING = {
    "cast_left": Lighting({0: (-0.2, -1, -0.7)}),
    "cast_right": Lighting({0: (-0.2, 1, -0.7)}),
    "brighter": Lighting({}, gain=1.8),
    "darker": Lighting({}, gain=0.3),
}


def _shifts(material: str, height: float, places: Sequence[tuple[float, float]]) -> dict[str, Shift]:
    """The cracker box, which only ever stands alone, takes the first of the nine places."""
    standing = {
        name: (*at, height) for name, at in zip(DISTRACTOR_SETS["distractor_hard"], places, strict=True)
    }
    return {
        **_LIGHTING,
        **{
            name: Retexture(wood, material, cube=material != "floorplane")
            for name, wood in TABLE_WOODS.items()
        },
        **distractor_shifts(standing | {"cracker_box": (*places[0], height)}),
    }


# In the camera's view and out of the arms' way: on the table where it has room, and otherwise on the floor.
_AROUND_THE_CUBE = [(-0.15, 0.22), (0.14, -0.15), (-0.22, -0.26), (-0.05, -0.23), (0.15, 0.15)]
_AROUND_THE_CUBE += [(0.02, 0.21), (0.05, -0.19), (-0.3, 0.28), (-0.35, -0.2)]
_BESIDE_THE_NUT = [(-0.1, -0.22), (0.08, -0.12), (-0.28, -0.28), (0.02, -0.22), (0.13, -0.2)]
_BESIDE_THE_NUT += [(-0.02, -0.1), (0.14, -0.05), (-0.2, -0.12), (-0.36, -0.15)]


def _floor(x: float, y: float) -> list[tuple[float, float]]:
    return [(x - 0.3 * row, y + 0.2 * column) for row in range(3) for column in range(3)]


@dataclass(frozen=True)
class Scene:
    environment: str
    """robosuite's name for it."""
    decisions: int
    bodies: tuple[str, ...]
    """Those whose poses are in the privileged state."""
    shifts: Mapping[str, Shift]
    objects: tuple[str, ...] = ()
    """The bodies that the task moves, if they are not all of `bodies`."""


_CERAMIC = "table_ceramic"
SCENES = {
    "lift": Scene("Lift", 40, ("cube_main",), _shifts(_CERAMIC, 0.8, _AROUND_THE_CUBE)),
    "door": Scene(
        "Door",
        40,
        ("Door_frame", "Door_door", "Door_latch"),
        _shifts(_CERAMIC, 0.0, _floor(-0.75, 0.45)),
        objects=("Door_latch", "Door_door"),
    ),
    "two_arm_peg_in_hole": Scene(
        "TwoArmPegInHole", 40, ("peg_main", "hole_main"), _shifts("floorplane", 0.0, _floor(-0.6, -0.2))
    ),
    "pick_place_can": Scene(
        "PickPlaceCan", 75, ("Can_main",), _shifts("light-wood", 0.0, _floor(-1.3, 0.35))
    ),
    "nut_assembly_square": Scene(
        "NutAssemblySquare", 80, ("SquareNut_main",), _shifts(_CERAMIC, 0.82, _BESIDE_THE_NUT)
    ),
}

TASKS = [
    Task(
        f"robosuite/{arm}_{name}",
        "robotstack.sim.robosuite.robot:RobosuiteRobot",
        "robosuite",
        ("hu",),
        scene.shifts,
        objects=scene.objects or scene.bodies,
    )
    for arm in ("panda", "jaco")
    for name, scene in SCENES.items()
    if arm == "panda" or name in ("lift", "door", "two_arm_peg_in_hole")
]
