"""This module draws an arm that a person reaches in with, and tells when the robot touches it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from robotstack.sim.distractors import DRAWN_GROUP, OUT_OF_SIGHT
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import FrameEffect, Shift

if TYPE_CHECKING:
    from mujoco import MjData, MjSpec

    from robotstack.sim.robot import SimRobot

_BODY = "forearm"
# An adult's right arm, palm down, as capsules: both ends and the radius, in metres. The origin is at the
# finger tips, x runs back towards the elbow, and z is up. The hand is 19 cm long, and the forearm 26 cm.
_SKIN = [
    *(((x, y * 1.25, 0.0), (0.095, y, 0.02), 0.009) for x, y in ((0.02, -0.03), (0.009, -0.01))),
    *(((x, y * 1.25, 0.0), (0.095, y, 0.02), 0.0085) for x, y in ((0.016, 0.01), (0.036, 0.03))),
    ((0.075, -0.075, 0.0), (0.16, -0.025, 0.012), 0.011),  # the thumb
    *(((0.1, y, 0.018), (0.18, y * 0.55, 0.018), 0.016) for y in (-0.026, 0.0, 0.026)),  # the palm
    ((0.2, 0.0, 0.02), (0.3, 0.0, 0.025), 0.028),
    ((0.28, 0.0, 0.025), (0.36, 0.0, 0.03), 0.035),
    ((0.35, 0.0, 0.03), (0.45, 0.0, 0.035), 0.041),
    ((0.45, 0.0, 0.035), (0.72, 0.0, 0.2), 0.046),  # the upper arm
]
_SLEEVE = [((0.25, 0.0, 0.023), (0.45, 0.0, 0.035), 0.047), ((0.45, 0.0, 0.035), (0.72, 0.0, 0.2), 0.055)]
_SKIN_TONES = np.array([(245, 210, 185), (215, 165, 125), (150, 100, 65), (65, 42, 32)]) / 255
_SLEEVED = 0.5  # the share of episodes
_REACH = 0.75  # metres that the hand travels
_DURATION = 0.7, 1.8  # seconds that it takes
_SLOPE = 4.0, 18.0  # degrees by which the arm comes from above
_SHORT_BY = -0.02, 0.02  # metres from the object's middle at which the finger tips stop
_EARLIEST_ARRIVAL = -0.5  # seconds into the episode


@dataclass(frozen=True)
class Forearm(Shift):
    """A person reaches in for the task's object, and stays there. The robot passes through the arm."""

    kind = "forearm"
    moves = True
    sides: tuple[float, ...]
    """Where a person can stand, in degrees about the vertical from the world's x, as seen from the object."""
    spread: float
    """Degrees to either side of those."""
    grasp_at: float
    """Seconds into an episode at which a demonstration has grasped. The hand has arrived by then."""

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        import mujoco

        body = scene.worldbody.add_body(name=_BODY, pos=OUT_OF_SIGHT)
        for one_end, other_end, radius in (*_SKIN, *_SLEEVE):
            body.add_geom(
                type=mujoco.mjtGeom.mjGEOM_CAPSULE,
                fromto=(*one_end, *other_end),
                size=(radius, 0, 0),
                group=DRAWN_GROUP,
                contype=0,
                conaffinity=0,
            )

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        import mujoco
        from scipy.spatial.transform import Rotation

        from robotstack.sim.renderer import copy_pose

        model, start, began = robot.model, robot.start_pose, robot.data.time
        geoms = np.flatnonzero(model.geom_bodyid == model.body(_BODY).id)
        skin, sleeve = np.split(geoms, [len(_SKIN)])
        tone, sleeved = random.uniform(0, len(_SKIN_TONES) - 1), random.random() < _SLEEVED
        model.geom_rgba[skin] = *(np.interp(tone, range(len(shades)), shades) for shades in _SKIN_TONES.T), 1
        model.geom_rgba[sleeve] = *random.uniform(0.03, 0.95, 3), sleeved

        heading = random.choice(self.sides) + random.uniform(-self.spread, self.spread)
        turn = Rotation.from_euler("ZY", (heading, -random.uniform(*_SLOPE)), degrees=True).as_matrix()
        places = (start.geom_xpos[geoms] - OUT_OF_SIGHT) @ turn.T
        frames = (turn @ start.geom_xmat[geoms].reshape(-1, 3, 3)).reshape(-1, 9)
        target = robot.object_start()
        assert target is not None
        target, backwards = target + turn[:, 0] * random.uniform(*_SHORT_BY), turn[:, 0]
        arrival, duration = random.uniform(_EARLIEST_ARRIVAL, self.grasp_at), random.uniform(*_DURATION)

        def pose(posed: "MjData") -> None:
            left = np.clip((arrival - (robot.data.time - began)) / duration, 0, 1)
            left = 10 * left**3 - 15 * left**4 + 6 * left**5  # minimum jerk, as people reach
            posed.geom_xpos[geoms] = places + target + backwards * _REACH * left
            posed.geom_xmat[geoms] = frames

        worn, arms, now = geoms if sleeved else skin, robot.arm_geoms(), mujoco.MjData(model)
        radii = model.geom_rbound[worn, None] + model.geom_rbound[arms]

        def touched() -> bool:
            copy_pose(model, robot.data, now)
            pose(now)
            apart = np.linalg.norm(now.geom_xpos[worn, None] - now.geom_xpos[arms], axis=-1)
            near = np.argwhere(apart < radii)  # only where their bounding spheres meet
            return any(mujoco.mj_geomDistance(model, now, worn[i], arms[j], 0.01, None) <= 0 for i, j in near)

        return FrameEffect(pose=pose, touched=touched)
