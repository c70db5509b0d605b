"""This module holds the shifts that start an ALOHA's objects elsewhere than their task does, or turned."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from robotstack.core.messages import RobotstackError
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import Shift

if TYPE_CHECKING:
    from mujoco import MjData, MjModel, MjSpec

_NAME = re.compile(r"(?:(wider|outside)_([0-9]{1,2}(?:\.[0-9])?)(?:_(?=t)|$))?(?:turned_([0-9]{1,3}))?")
_DRAWS = 1000  # the most starts that are tried for one
_FIXED = 1e-3  # metres: an object whose starts spread less stays as it is
_OVERLAP = 1e-3  # metres, beyond what the task's own start has


@dataclass(frozen=True)
class Placement(Shift):
    """An object's area is the rectangle in which the task starts it."""

    kind = "placement"
    margin: float = 0.0
    """Metres by which each area grows on every side."""
    on_edge: bool = False
    """Whether objects start only on the edge of that grown area."""
    turn: float = 0.0
    """The most degrees by which an object is turned further, to either side."""

    @property
    def name(self) -> str:
        area = f"{'outside' if self.on_edge else 'wider'}_{round(100 * self.margin, 1):g}"
        return "_".join([area] * bool(self.margin) + [f"turned_{self.turn:.0f}"] * bool(self.turn))

    def variant(self, name: str) -> "Placement | None":
        """Take names such as `wider_7`, `turned_30` and `outside_5_turned_45`, in centimetres and degrees."""
        if not (name and (match := _NAME.fullmatch(name))):
            return None
        return Placement(float(match[2] or 0) / 100, match[1] == "outside", float(match[3] or 0))

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        """The scene stays as it is."""

    def move(
        self, model: "MjModel", data: "MjData", usual: np.ndarray, random: np.random.RandomState
    ) -> None:
        """Move the objects in `data`. No two come closer than in `usual`, the task's starts x positions."""
        import mujoco
        from scipy.spatial.transform import Rotation

        joints = np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_FREE)
        poses, bodies = model.jnt_qposadr[joints, None] + np.arange(7), model.jnt_bodyid[joints].tolist()

        def overlap() -> float:
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
            return -float(data.contact.dist.min(initial=0))

        places = usual[:, poses[:, :2]]
        middle, half = (places.max(0) + places.min(0)) / 2, np.ptp(places, axis=0) / 2
        half *= (len(usual) + 1) / (len(usual) - 1)  # a sample falls short of its range by so much
        free, closest = half.max(1) > _FIXED, _distances(places).min(0) - _OVERLAP
        allowed, start = overlap() + _OVERLAP, data.qpos[poses]
        lowest = [bodies.index(_lowest_of_stack(model, data, body, bodies)) for body in bodies]
        for _ in range(_DRAWS):
            for index in (each for each in sorted(set(lowest)) if free[each]):
                stack, place = np.equal(lowest, index), start[index, :2].copy()
                moved = self._place(place, middle[index], half[index], random)
                turn = Rotation.from_euler("z", random.uniform(-self.turn, self.turn), degrees=True)
                start[stack, :2] = moved + (start[stack, :2] - place) @ turn.as_matrix()[:2, :2].T
                turned = turn * Rotation.from_quat(start[stack, 3:], scalar_first=True)
                start[stack, 3:] = turned.as_quat(scalar_first=True)
            data.qpos[poses] = start
            if (_distances(start[:, :2]) >= closest).all() and overlap() <= allowed:
                return
            start = usual[random.randint(len(usual)), poses]
        raise RobotstackError(f"With the shift {self.name}, the objects always overlap. Ask for less.")

    def _place(
        self, place: np.ndarray, middle: np.ndarray, half: np.ndarray, random: np.random.RandomState
    ) -> np.ndarray:
        if not self.margin:
            return place
        grown = half + self.margin
        shares = np.where(half > _FIXED, (place - middle) / half.clip(_FIXED), random.uniform(-1, 1, 2))
        if self.on_edge:  # a side is chosen by its length
            shares[int(random.uniform(0, grown.sum()) < grown[0])] = random.choice([-1, 1])
        return middle + shares * grown


def _lowest_of_stack(model: "MjModel", data: "MjData", body: int, bodies: list[int]) -> int:
    """Return the one of these bodies that stands on the table with this one on it, or else this one."""
    import mujoco

    geom, down = np.zeros(1, np.int32), np.array([0.0, 0.0, -1.0])
    mujoco.mj_ray(model, data, data.xipos[body], down, None, 1, body, geom)
    under = int(model.body_rootid[model.geom_bodyid[geom[0]]]) if geom[0] >= 0 else 0
    others = [each for each in bodies if each != body]
    return _lowest_of_stack(model, data, under, others) if under in others else body


def _distances(places: np.ndarray) -> np.ndarray:
    """From ... x objects x 2, return ... x objects x objects."""
    return np.linalg.norm(places[..., None, :] - places[..., None, :, :], axis=-1)


PLACEMENTS: dict[str, Shift] = {
    each.name: each for each in (Placement(0.05), Placement(0.05, on_edge=True), Placement(turn=45))
}
