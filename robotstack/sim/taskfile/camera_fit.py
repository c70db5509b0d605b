"""This module finds where a fixed camera is, from frames of arms whose joints are known.

The arms need not look like the simulated ones. The right camera is the one for which each pixel changes its
colour just when an arm comes over it or leaves it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import mujoco
import numpy as np
from PIL import Image
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from robotstack.sim.aloha.robot import ARM_POSITIONS, FINGER_CLOSED, FINGER_OPEN, AlohaRobot
from robotstack.sim.taskfile.scene import camera_rotation

_MIDDLE = np.array([0.0, 0.5, 0.15])  # of where the arms work, about which a camera is swung
_NEAR = 0.02  # metres, within which a camera sees nothing
_PLATE = ((0.042, -0.102, 0.009), (0.102, -0.042, 0.009), (0.102, 0.042, 0.009), (0.042, 0.102, 0.009))
"""The front corners of the plate under an arm, in the frame of its base."""
_NOISE = 8.0  # of a pixel's colour, out of 255, at least
_STEADY = 25  # the percentile of the pixels' changes that is taken to be the sensor's own
_TILTS, _ROLLS = (-70, -45, -20, 0, 20, 45, 70), range(0, 360, 30)  # degrees, of the first guesses
# Each round: the frames' width, points on the arms, guesses that go on, the first step, and generations.
_ROUNDS = ((32, 400, 6, 0.1, 18), (64, 1500, 2, 0.04, 40), (160, 12_000, 1, 0.012, 40))
ROUNDS, POINTS, _POPULATION = len(_ROUNDS), _ROUNDS[-1][1], 20
_STEPS = np.array([1, 1, 0.7, 0.2, 0.2, 0.5, 3])  # for `Pinhole.moved`; each changes a frame about equally


@dataclass(frozen=True)
class Pinhole:
    """A camera looks along its own -z, with y up, as in MuJoCo."""

    position: np.ndarray
    rotation: Rotation
    fov: float
    """Vertical, in degrees."""

    def project(self, points: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and rows of points (... x 3), from the frame's top left corner."""
        turn = self.rotation.as_matrix()
        seen = points @ turn.astype(points.dtype) - (self.position @ turn).astype(points.dtype)
        scale = size[0] / 2 / float(np.tan(np.radians(self.fov) / 2)) / np.maximum(-seen[..., 2], _NEAR)
        return size[1] / 2 + scale * seen[..., 0], size[0] / 2 - scale * seen[..., 1]

    def moved(self, by: np.ndarray) -> Self:
        """Swing it about the arms (3), slide it (2), zoom, and back off while the arms keep their size."""
        offset = self.rotation.inv().apply(self.position - _MIDDLE)
        rotation = self.rotation * Rotation.from_rotvec(by[:3])
        offset = np.append(offset[:2] + by[3:5], offset[2] * np.exp(by[6]))
        fov = np.degrees(2 * np.arctan(np.tan(np.radians(self.fov) / 2) * np.exp(-by[5] - by[6])))
        return type(self)(_MIDDLE + rotation.apply(offset), rotation, float(np.clip(fov, 5, 150)))

    def render(self, robot: AlohaRobot, qpos: np.ndarray) -> np.ndarray:
        """Make it the robot's camera `top`, and return its view of the arms at this pose."""
        camera = robot.model.camera("top")
        camera.mode, camera.pos, camera.fovy = (
            int(mujoco.mjtCamLight.mjCAMLIGHT_FIXED),
            self.position,
            self.fov,
        )
        camera.quat = self.rotation.as_quat(scalar_first=True)
        pose_arms(robot, qpos)
        return robot.observe(["top"]).images["top"]

    def table(self) -> dict[str, Any]:
        """Return it as a task file's camera, which looks at a point of the table if it can."""
        ahead = self.rotation.apply([0, 0, -1])
        distance = np.clip(self.position[2] / max(-ahead[2], 1e-6), 0.2, 2.0)
        position, look_at = self.position.round(4), (self.position + distance * ahead).round(4) + 0.0
        roll = (camera_rotation(position - look_at, 0).inv() * self.rotation).as_rotvec(degrees=True)[2]
        angles = {"roll": round(float(roll), 2), "fov": round(self.fov, 2)}
        return {"position": position.tolist(), "look_at": look_at.tolist(), **angles}


GUIDE = Pinhole(np.array([0, -0.15, 0.85]), Rotation.from_euler("x", 42, degrees=True), 55.0)
"""A view that shows every landmark."""


def landmarks(robot: AlohaRobot, poses: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each one's pose, by number, and its place: the plates' corners, and then the finger tips."""
    bases = [robot.data.body(f"vx300s_{side}") for side in ("left", "right")]
    found = [(0, base.xpos + base.xmat.reshape(3, 3) @ corner) for base in bases for corner in _PLATE]
    for index, pose in enumerate(poses):
        pose_arms(robot, pose)
        found += [(index, robot.data.site(f"cali_{side}_site1").xpos.copy()) for side in ("left", "right")]
    return found


def pose_arms(robot: AlohaRobot, qpos: np.ndarray) -> None:
    arms = qpos.reshape(2, 7)
    finger = FINGER_CLOSED + arms[:, 6:].clip(0, 1) * (FINGER_OPEN - FINGER_CLOSED)
    robot.data.qpos[:ARM_POSITIONS] = np.hstack([arms[:, :6], finger, -finger]).ravel()
    mujoco.mj_kinematics(robot.model, robot.data)


def arm_points(robot: AlohaRobot, poses: np.ndarray, count: int) -> np.ndarray:
    """Return points that are strewn evenly over the arms' meshes, in the world: poses x count x 3."""
    model, random, corners, owners = robot.model, np.random.default_rng(0), [], []
    for geom in robot.arm_geoms():
        if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_MESH:
            mesh = model.geom_dataid[geom]
            faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
            corners.append(model.mesh_vert[model.mesh_vertadr[mesh] + faces])
            owners += [geom] * len(faces)
    triangles = np.concatenate(corners).astype(float)
    areas = np.linalg.norm(np.cross(*(triangles[:, 1:] - triangles[:, :1]).swapaxes(0, 1)), axis=1)
    chosen = random.choice(len(areas), count, p=areas / areas.sum())
    local = np.einsum("nc,ncx->nx", random.dirichlet(np.ones(3), count), triangles[chosen])
    geoms, points = np.array(owners)[chosen], []
    for qpos in poses:
        pose_arms(robot, qpos)
        turns = robot.data.geom_xmat[geoms].reshape(-1, 3, 3)
        points.append(robot.data.geom_xpos[geoms] + np.einsum("nij,nj->ni", turns, local))
    return np.array(points, np.float32)


def silhouettes(camera: Pinhole, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return frames x height x width: whether any of each frame's points falls in a pixel."""
    columns, rows = camera.project(points, size)
    height, width = size[0] + 2, size[1] + 2  # a margin takes what is out of view
    cells = (rows + 1).clip(0, height - 1).astype(np.int32) * width + (columns + 1).clip(0, width - 1).astype(
        np.int32
    )
    covered = np.zeros((len(points), height * width), bool)
    covered[np.arange(len(points))[:, None], cells] = True
    return covered.reshape(-1, height, width)[:, 1:-1, 1:-1]


class Agreement:
    """This scores a camera by the share of the pixels' changes that the arms' silhouettes explain."""

    def __init__(self, frames: list[np.ndarray], points: np.ndarray, width: int) -> None:
        self.size = max(1, round(width * frames[0].shape[0] / frames[0].shape[1])), width
        small = [Image.fromarray(frame).resize(self.size[::-1], Image.Resampling.BOX) for frame in frames]
        colours = np.array(small, np.float32).reshape(len(frames), -1, 3)
        brightness = colours.mean(2) + 1
        usual = np.median(brightness, 0)
        lit = usual >= np.median(usual) / 2  # black has neither an exposure nor the sensor's whole noise
        colours /= np.median(brightness[:, lit] / usual[lit], 1)[:, None, None]  # the exposure may drift
        colours -= colours.mean(0)
        # Scaled, so that a dark arm over a dark table counts as much as a bright one.
        energy = (colours**2).sum((0, 2), keepdims=True)
        noise = np.percentile(energy[:, lit], _STEADY)
        colours /= np.sqrt(energy + max(3 * len(frames) * _NOISE**2, 15 * noise))
        self._colours, self._points = np.ascontiguousarray(colours.transpose(1, 2, 0)), points
        self.change = (colours**2).sum((0, 2)) * (1 - 1.5 * noise / (energy.ravel() + 1e-9)).clip(0)
        """For each pixel, from 0 if it is steady to 1."""

    def __call__(self, camera: Pinhole) -> float:
        count = len(self._points)
        covered = silhouettes(camera, self._points, self.size).reshape(count, -1)
        times = covered.sum(0)
        swept = np.flatnonzero((times > 0) & (times < count))
        along = np.einsum("pcf,fp->pc", self._colours[swept], covered[:, swept].astype(np.float32))
        explained = (along**2).sum(1) / (times[swept] * (1 - times[swept] / count))
        # It is an intersection over a union: an arm that sweeps over steady pixels counts against the camera.
        return float(explained.sum() / (self.change.sum() + (1 - self.change[swept]).sum() + 1e-9))


def fit_to_motion(
    frames: list[np.ndarray], points: np.ndarray, advance: Callable[[], None] = lambda: None
) -> tuple[Pinhole, float]:
    """Return the best camera and its agreement. `points` are the arms' in each frame."""
    cameras: list[Pinhole] = []
    for width, count, kept, step, generations in _ROUNDS:
        agreement = Agreement(frames, points[:, :count], width)
        chosen = sorted(cameras or _first_guesses(agreement, points[:, :count]), key=agreement)[-kept:]
        cameras = [_climb(agreement, camera, step, generations) for camera in chosen]
        advance()
    return cameras[0], agreement(cameras[0])


def fit_to_points(points: np.ndarray, pixels: np.ndarray, size: tuple[int, int]) -> tuple[Pinhole, float]:
    """Return the camera that shows these points at these columns and rows, and the RMS miss in pixels."""

    def misses(by: np.ndarray, camera: Pinhole) -> np.ndarray:
        return (np.column_stack(camera.moved(by).project(points, size)) - pixels).ravel()

    starts = _from_above((-45, 0, 45), range(0, 360, 90))
    fits = [(least_squares(misses, np.zeros(7), bounds=(-3, 3), args=(start,)), start) for start in starts]
    fit, start = min(fits, key=lambda each: each[0].cost)
    return start.moved(fit.x), float(np.sqrt(2 * fit.cost / len(points)))


def _from_above(tilts: tuple[int, ...], rolls: range) -> list[Pinhole]:
    angles = (each for each in product(tilts, tilts, rolls) if np.hypot(*each[:2]) < 80)
    turns = (Rotation.from_euler("XYZ", each, degrees=True) for each in angles)
    return [Pinhole(_MIDDLE + turn.apply([0, 0, 0.75]), turn, 60.0) for turn in turns]


def _first_guesses(agreement: Agreement, points: np.ndarray) -> list[Pinhole]:
    """Return cameras from all around, each aimed and zoomed so that the arms move where the frames change."""
    size = agreement.size
    places = np.indices(size).reshape(2, -1)[::-1].T

    def spread(weights: np.ndarray) -> tuple[np.ndarray, float]:
        middle = np.average(places, 0, weights + 1e-9)
        return middle, float(np.sqrt(np.average(((places - middle) ** 2).sum(1), weights=weights + 1e-9)))

    (middle, radius), guesses = spread(agreement.change**2), []
    for camera in _from_above(_TILTS, _ROLLS):
        for _ in range(2):
            own_middle, own_radius = spread(
                np.ptp(silhouettes(camera, points, size).view(np.uint8), 0).ravel()
            )
            metres = 2 * 0.75 * np.tan(np.radians(camera.fov) / 2) / size[0]  # that a pixel covers
            slide = (own_middle - middle) * (1, -1) * metres
            camera = camera.moved(np.array([0, 0, 0, *slide, np.log((radius + 1) / (own_radius + 1)), 0]))
        guesses.append(camera)
    return guesses


def _climb(agreement: Agreement, camera: Pinhole, step: float, generations: int) -> Pinhole:
    """Search by an evolution strategy, since whole pixels make the score too rough for a gradient."""
    random, middle, covariance = np.random.default_rng(0), np.zeros(7), np.diag((step * _STEPS) ** 2)
    path = np.zeros(7)
    for _ in range(generations):
        tried = random.multivariate_normal(np.zeros(7), covariance, _POPULATION)
        best = tried[np.argsort([agreement(camera.moved(middle + by)) for by in tried])[-_POPULATION // 4 :]]
        # The search widens along the way that it has been going, so that it follows a long valley.
        middle, path = middle + best.mean(0), 0.6 * path + 0.8 * np.sqrt(len(best)) * best.mean(0)
        covariance = 0.7 * covariance + 0.2 * best.T @ best / len(best) + 0.1 * np.outer(path, path)
    return camera.moved(middle)
