"""Burns's three kinds of shift on robosuite's scenes. Burns does not use them, so the values are ours."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from robotstack.sim.shifts import DISTRACTOR_SETS, TABLE_WOODS, Lighting, Retexture, Shift, distractor_shifts

if TYPE_CHECKING:
    from mujoco import MjsGeom, MjSpec

# These scenes have one light, from nearly straight above.
_LIGHTING = {
    "cast_left": Lighting({0: (-0.2, -1, -0.7)}),
    "cast_right": Lighting({0: (-0.2, 1, -0.7)}),
    "brighter": Lighting({}, gain=1.8),
    "darker": Lighting({}, gain=0.3),
}


def _made_of(materials: Sequence[str], scene: "MjSpec") -> list["MjsGeom"]:
    return [geom for geom in scene.geoms if geom.material in materials]


def _shifts(
    materials: Sequence[str], height: float, places: Sequence[tuple[float, float]]
) -> dict[str, Shift]:
    """The cracker box, which only ever stands alone, takes the first of the nine places."""
    standing = {
        name: (*at, height) for name, at in zip(DISTRACTOR_SETS["distractor_hard"], places, strict=True)
    }
    surfaces, on_floor = partial(_made_of, materials), "floorplane" in materials
    return {
        **_LIGHTING,
        **{name: Retexture(wood, surfaces, cube=not on_floor) for name, wood in TABLE_WOODS.items()},
        **distractor_shifts(standing | {"cracker_box": (*places[0], height)}),
    }


# In the camera's view and out of the arms' way: on the table where it has room, and otherwise on the floor.
_AROUND_THE_CUBE = [(-0.15, 0.22), (0.14, -0.15), (-0.22, -0.26), (-0.05, -0.23), (0.15, 0.15)]
_AROUND_THE_CUBE += [(0.02, 0.21), (0.05, -0.19), (-0.3, 0.28), (-0.35, -0.2)]
_BESIDE_THE_NUT = [(-0.1, -0.22), (0.08, -0.12), (-0.28, -0.28), (0.02, -0.22), (0.13, -0.2)]
_BESIDE_THE_NUT += [(-0.02, -0.1), (0.14, -0.05), (-0.2, -0.12), (-0.36, -0.15)]


def _floor(x: float, y: float) -> list[tuple[float, float]]:
    return [(x - 0.3 * row, y + 0.2 * column) for row in range(3) for column in range(3)]


LIFT = _shifts(["table_ceramic"], 0.8, _AROUND_THE_CUBE)
SQUARE = _shifts(["table_ceramic"], 0.82, _BESIDE_THE_NUT)
DOOR = _shifts(["table_ceramic"], 0.0, _floor(-0.75, 0.45))
CAN = _shifts(["light-wood"], 0.0, _floor(-1.3, 0.35))
PEG = _shifts(["floorplane"], 0.0, _floor(-0.6, -0.2))
