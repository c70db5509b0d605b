"""This module holds the shifts that labs meet: a nudged camera, sensor noise, a new colour, and clutter.

Each is drawn anew for every episode, and changes only what the cameras see.
"""

import colorsys
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from robotstack.sim.distractors import OBJECTS, OUT_OF_SIGHT, add_distractor
from robotstack.sim.disturbances import DISTURBANCES
from robotstack.sim.forearm import Forearm
from robotstack.sim.options import SimOptions
from robotstack.sim.placements import PLACEMENTS
from robotstack.sim.shifts import FrameEffect, Lighting, Retexture, Shift

if TYPE_CHECKING:
    from mujoco import MjData, MjSpec

    from robotstack.sim.robot import SimRobot

_CAMERA_TURN = 3.0  # degrees
_NOISE = 6.0  # the standard deviation, in grey levels of 255
_EXPOSURE = 0.2  # the gain of an episode lies this far from 1, at most
_DRIFT = 0.1  # the gain swings by this share to either side, once in 4 to 8 seconds
_CLUTTER_GAP = 0.02, 0.05  # the least and the most metres from a bounding circle to that of the task's object


class _OnlyInFrames(Shift):
    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        """The scene stays as it is."""


class CameraMove(_OnlyInFrames):
    """This shift moves every camera in a random direction, and turns it about a random axis."""

    kind = "camera"
    distance = 0.02  # metres

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        from scipy.spatial.transform import Rotation

        directions = random.standard_normal((2, robot.model.ncam, 3))
        moves, axes = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
        turns = Rotation.from_rotvec(axes * _CAMERA_TURN, degrees=True).as_matrix()

        def pose(posed: "MjData") -> None:
            # In each camera's own frame, so that one on a wrist stays fixed to it.
            frames = posed.cam_xmat.reshape(-1, 3, 3)
            posed.cam_xpos += np.einsum("cij,cj->ci", frames, moves * self.distance)
            posed.cam_xmat = (frames @ turns).reshape(-1, 9)

        return FrameEffect(pose=pose)


class FarCameraMove(CameraMove):
    """This shift moves every camera as far as a knock does, or mounting it again from memory."""

    kind = "far camera"
    distance = 0.1


class CameraCover(_OnlyInFrames):
    """This shift puts something over every lens, so that it sees a blur of one colour, dark or pale."""

    kind = "covered camera"

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        colour = random.uniform(0.5, 1, 3) * 230 * random.uniform(0.15, 1) ** 2
        down, across = random.uniform(-0.25, 0.25, 2)  # light leaks in from one side

        def develop(image: np.ndarray, camera: str, seconds: float) -> np.ndarray:
            rows, columns = (np.linspace(-1, 1, side) for side in image.shape[:2])
            light = 1 + down * rows[:, None] + across * columns
            return np.clip(light[..., None] * colour, 0, 255).astype(np.uint8)

        return FrameEffect(develop=develop)


class SensorNoise(_OnlyInFrames):
    """This shift adds Gaussian noise, and gives each camera an exposure that is off, and drifts."""

    kind = "sensor"

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        low, high = (1 - _EXPOSURE, 4, 0), (1 + _EXPOSURE, 8, 1)
        settings = {camera: random.uniform(low, high) for camera in robot.spec.cameras}
        episode = int(random.integers(2**32))

        def develop(image: np.ndarray, camera: str, seconds: float) -> np.ndarray:
            gain, period, phase = settings[camera]
            gain *= 1 + _DRIFT * np.sin(2 * np.pi * (seconds / period + phase))
            # Seeded by the moment, so that a frame does not depend on which others were rendered before it.
            moment = zlib.crc32(f"{camera} {seconds}".encode() + robot.data.qpos.tobytes())
            noise = np.random.default_rng([episode, moment]).standard_normal(image.shape, np.float32)
            return np.clip(image * np.float32(gain) + _NOISE * noise, 0, 255).round().astype(np.uint8)

        return FrameEffect(develop=develop)


class Recolour(_OnlyInFrames):
    """This shift paints the task's objects in one plain colour, from green through blue to purple."""

    kind = "colour"

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        colour = colorsys.hsv_to_rgb(*random.uniform((0.25, 0.6, 0.6), (0.8, 1.0, 1.0)))
        for geoms in robot.object_geoms():
            robot.model.geom_rgba[geoms, :3] = colour
            robot.model.geom_matid[geoms] = -1
        return FrameEffect()


class Clutter(Shift):
    """This shift stands YCB objects around the task's object. An arm passes through them."""

    kind = "clutter"

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        for name in ("gelatin_box", "tuna_fish_can", "tomato_soup_can"):
            body = add_distractor(scene, name, OUT_OF_SIGHT, options.distractors, collides=False)
            body.name = f"clutter_{len(scene.bodies)}_{name}"

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        import mujoco

        model, start = robot.model, robot.start_pose
        if (centre := robot.object_start()) is None:
            centre = model.stat.center
        geoms = [geom for part in robot.object_geoms() for geom in part]
        circles = [(start.geom_xpos[geom, :2], model.geom_rbound[geom]) for geom in geoms]
        bodies = [body for body in map(model.body, range(model.nbody)) if body.name.startswith("clutter_")]
        moves = np.zeros((model.ngeom, 3))
        angles = random.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, len(bodies), endpoint=False)
        for body, angle in zip(bodies, angles, strict=True):
            radius = float(np.hypot(*OBJECTS[body.name.split("_", 2)[2]].half_size[:2]))
            clearance, place = radius + random.uniform(*_CLUTTER_GAP), centre.copy()
            while any(np.linalg.norm(place[:2] - at) < size + clearance for at, size in circles):
                place[:2] += 0.005 * np.cos(angle), 0.005 * np.sin(angle)
            circles.append((place[:2], radius))
            # It stands on the surface below, if there is one within half a metre.
            above, down = place + (0, 0, 0.03), np.array([0.0, 0.0, -1.0])
            distance = mujoco.mj_ray(model, start, above, down, None, 1, -1, np.zeros(1, np.int32))
            if 0 <= distance < 0.5:
                place[2] = above[2] - distance
            moves[model.geom_bodyid == body.id] = place - OUT_OF_SIGHT

        def pose(posed: "MjData") -> None:
            posed.geom_xpos += moves

        return FrameEffect(pose=pose)


class Everything(_OnlyInFrames):
    """This shift joins another table, other light, clutter, a moved camera and noise, if a task has them."""

    kind = "combined"

    def parts(self, available: Mapping[str, Shift]) -> list[Shift]:
        table = [shift for shift in available.values() if isinstance(shift, Retexture)][:1]
        light = [shift for shift in available.values() if isinstance(shift, Lighting)][:1]
        names = ("near_clutter", "camera_moved", "sensor_noise")
        return [*table, *light, *(available[name] for name in names if name in available)]


FIELD: dict[str, Shift] = {
    "camera_moved": CameraMove(),
    "sensor_noise": SensorNoise(),
    "object_colour": Recolour(),
    "near_clutter": Clutter(),
    "everything": Everything(),
}
"""What `--shifts field` adds to `all`."""

MISHAPS: dict[str, dict[str, Shift]] = {
    "camera_far": dict.fromkeys(("*", "dmc"), FarCameraMove()),
    "camera_covered": dict.fromkeys(("*", "dmc"), CameraCover()),
    # A person stands at one of the table's long edges, since the arms are mounted at the short ones.
    "forearm": {"aloha": Forearm(sides=(-90, 90), spread=40, grasp_at=3.0)},
    **{name: {"aloha": shift} for name, shift in (DISTURBANCES | PLACEMENTS).items()},
}
"""Shifts that test a policy's alarms or its reach, each by the suites that have it. Holding can be the right
answer to them, so their success would distort the mean of `field`, and they are played only when named."""
