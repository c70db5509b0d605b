"""This module reads from the simulator where the hands and the objects are, and what touches what."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from robotstack.datatools.generation.kinematics import pose_of
from robotstack.hardware.config import SIDES

if TYPE_CHECKING:
    from robotstack.sim.aloha.robot import AlohaRobot

_RAYS, _RINGS = 48, 8  # around an axis, and outwards from it, with which an object's shape is felt
_FOLDS = (12, 8, 6, 4, 3, 2, 1)  # the symmetries that are looked for; the first is as good as round
_CORNERS = 2 * np.array(list(np.ndindex(2, 2, 2))) - 1
_SAME_DEPTH, _SAME_SHAPE = 0.002, 0.98  # metres, and the share of the rays that must agree so closely


@dataclass(frozen=True)
class Track:
    """This is a demonstration as the simulator saw it. Arrays start with its rows."""

    names: tuple[str, ...]
    """Of the objects: the bodies that can move, and are no part of an arm."""
    periods: np.ndarray
    """Objects x 3: the radians about its own axes after which each is the same again, or 0 for any."""
    radii: np.ndarray
    loose: np.ndarray
    """Whether each object is free, and not on a hinge or a slide."""
    actions: np.ndarray
    """Rows x arms x 7."""
    hands: np.ndarray
    """Rows x arms x 4 x 4, as measured."""
    objects: np.ndarray
    """Rows x objects x 4 x 4, at their centres of mass."""
    touches: np.ndarray
    """Rows x arms x objects: 2 where both fingers touch it, and 1 where any other part of the arm does."""
    contacts: np.ndarray
    """Rows x objects x (objects + 1), of which the last is the table, or anything else that is fixed."""


class Scene:
    def __init__(self, robot: "AlohaRobot") -> None:
        import mujoco

        self._robot, model = robot, robot.model
        bases = [model.body(f"vx300s_{side}").id for side in SIDES]
        self._bodies = np.flatnonzero((model.body_jntnum > 0) & ~np.isin(model.body_rootid, bases))
        self.names = tuple(model.body(body).name or f"body {body}" for body in self._bodies)
        self._tips = [model.site(f"cali_{side}_site1").id for side in SIDES]
        self._loose = model.jnt_type[model.body_jntadr[self._bodies]] == mujoco.mjtJoint.mjJNT_FREE
        # Each geom's owner: an object, the fixed world, or one of each arm's two fingers and the rest of it.
        count, owners = len(self._bodies), np.full(model.nbody, len(self._bodies))
        for index, body in enumerate(self._bodies):
            owners[model.body_weldid == body] = index
        for first, side, base in zip((count + 1, count + 4), SIDES, bases, strict=True):
            owners[model.body_rootid == base] = first + 2
            owners[[model.body(f"vx300s_{side}/{each}_finger_link").id for each in SIDES]] = first, first + 1
        self._owners = owners[model.geom_bodyid]

    def hands(self) -> np.ndarray:
        data = self._robot.data
        return pose_of(data.site_xmat[self._tips].reshape(-1, 3, 3), data.site_xpos[self._tips])

    def objects(self) -> np.ndarray:
        data = self._robot.data
        return pose_of(data.xmat[self._bodies].reshape(-1, 3, 3), data.xipos[self._bodies])

    def sighted(self, camera: str, names: list[str]) -> dict[str, np.ndarray]:
        """Return these objects' rows and columns in a camera's frame, as shares of its height and width."""
        robot = self._robot
        (height, width), own = robot.spec.cameras[camera], robot.renderer.posed(robot.data).camera(camera)
        right, up, back = ((self.objects()[:, :3, 3] - own.xpos) @ own.xmat.reshape(3, 3)).T
        span = 2 * np.tan(np.radians(robot.model.camera(camera).fovy[0]) / 2) * (-back).clip(1e-6)
        places = 0.5 + np.column_stack([-up / span, right / span * height / width])
        return {name: places[self.names.index(name)] for name in names}

    def track(self, snapshots: np.ndarray, actions: np.ndarray) -> Track:
        count, hands, objects = len(self.names), [], []
        pairs = np.zeros((len(snapshots), count + 7, count + 7), bool)
        for row, snapshot in enumerate(snapshots):
            self._robot.restore(snapshot)
            hands.append(self.hands())
            objects.append(self.objects())
            one, other = self._owners[self._robot.data.contact.geom].T
            pairs[row, one, other] = pairs[row, other, one] = True
        parts = pairs[:, count + 1 :, :count].reshape(len(pairs), 2, 3, count)
        touches = parts.any(2).astype(int) + parts[:, :, :2].all(2)
        periods, radii = map(np.array, zip(*map(self._shape, range(count)), strict=True))
        motion = actions.reshape(-1, 2, 7), np.array(hands), np.array(objects)
        return Track(self.names, periods, radii, self._loose, *motion, touches, pairs[:, :count, : count + 1])

    def _shape(self, index: int) -> tuple[list[float], float]:
        """Return an object's periods and radius. Rings of rays along each of its axes feel its shape."""
        model, data, pose = self._robot.model, self._robot.data, self.objects()[index]
        geoms, centre = np.flatnonzero(self._owners == index), pose[:3, 3]
        boxes = model.geom_aabb[geoms, None]
        corners = (boxes[..., :3] + _CORNERS * boxes[..., 3:]) @ data.geom_xmat[geoms].reshape(
            -1, 3, 3
        ).swapaxes(1, 2)
        half = np.abs((corners + data.geom_xpos[geoms, None] - centre) @ pose[:3, :3]).max((0, 1), initial=0)
        radius, periods = float(np.linalg.norm(half)), []
        angles = 0.01 + np.linspace(0, 2 * np.pi, _RAYS, endpoint=False)  # so that no ray runs along a face
        rings = np.multiply.outer((np.arange(_RINGS) + 0.5) / _RINGS, np.exp(1j * angles))[..., None]
        for axis in range(3):
            along, across, up = np.roll(pose[:3, :3].T, -axis, axis=0)
            outwards = np.hypot(*np.delete(half, axis)) * (rings.real * across + rings.imag * up)
            origins = centre + 2 * radius * along + outwards
            depths = np.array([[self._depth(geoms, each, -along) for each in ring] for ring in origins])
            unlike = [(np.abs(depths - np.roll(depths, by, 1)) > _SAME_DEPTH).sum() for by in range(_RAYS)]
            allowed = (1 - _SAME_SHAPE) * np.count_nonzero(depths)
            fold = next(fold for fold in _FOLDS if max(unlike[:: _RAYS // fold]) <= allowed)
            periods.append(2 * np.pi / fold if fold < _FOLDS[0] else 0.0)
        return periods, radius

    def _depth(self, geoms: np.ndarray, origin: np.ndarray, direction: np.ndarray) -> float:
        """Return how far a ray runs to the nearest of these geoms, or 0 if it meets none."""
        import mujoco

        model, data, depths = self._robot.model, self._robot.data, []
        for geom in geoms:
            if (kind := model.geom_type[geom]) == mujoco.mjtGeom.mjGEOM_MESH:
                depths.append(mujoco.mj_rayMesh(model, data, geom, origin, direction))
            else:
                placed = data.geom_xpos[geom], data.geom_xmat[geom], model.geom_size[geom]
                depths.append(mujoco.mju_rayGeom(*placed, origin, direction, kind))
        return min((depth for depth in depths if depth > 0), default=0.0)
