"""A real-time arm of your own, as a plug-in. Put your vendor's SDK in the place of `Motors`.

export ROBOTSTACK_PLUGINS=docs/examples/new_robot.py
robotstack record --robot example/arm --episodes 8 --out data/arm
"""

import time
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

import robotstack as rs

TARGET = np.array([0.8, -0.5])  # radians


class Motors:
    """A stand-in for two motors and a camera. The motors cover half the way to their goal at each command."""

    def __init__(self) -> None:
        self.angles = np.zeros(2)

    def command(self, goal: np.ndarray) -> None:
        self.angles = (self.angles + goal) / 2

    def picture(self) -> np.ndarray:
        image, (x, y) = np.full((64, 64, 3), 90, np.uint8), (28 + 18 * self.angles).astype(int)
        image[y : y + 8, x : x + 8] = (255, 40, 40)
        return image


class Arm(rs.Robot):
    # robotstack keeps the rate, the joint limits and the speed limits from this spec alone.
    spec = rs.RobotSpec(
        name="example/arm",
        rate_hz=20.0,
        joint_names=("shoulder", "elbow"),
        action_names=("shoulder", "elbow"),
        action_low=(-1.5, -1.5),
        action_high=(1.5, 1.5),
        absolute_actions=True,
        cameras={"top": (64, 64)},
        default_cameras=("top",),
        episode_steps=30,
        max_speed=(2.0, 2.0),
    )
    start_action = (0.0, 0.0)  # each reset moves the arm here, slowly

    def __init__(self) -> None:
        self.motors = Motors()  # connect, and move nothing

    def reset(self, seed: int | None = None) -> None:
        """A person sets the scene, so there is nothing to do."""

    def observe(self, cameras: Collection[str] = ()) -> rs.Observation:
        images = {camera: self.motors.picture() for camera in cameras}  # only those that are asked for
        now = time.monotonic()
        return rs.Observation(self.motors.angles.copy(), images, now, dict.fromkeys(images, now))

    def act(self, action: ArrayLike) -> rs.Step:
        goal = self.spec.checked_action(action)
        self.motors.command(goal)
        return rs.Step(goal)

    def close(self) -> None:
        """Disconnect, and leave the arm holding its pose."""

    def expert(self) -> rs.Controller:
        """Optional. With `teleoperator()` in its place, a person would give the demonstrations."""
        return Reach()


class Reach(rs.Controller):
    def act(self, observation: rs.Observation, step: int) -> np.ndarray:
        return observation.qpos + 0.2 * (TARGET - observation.qpos)


rs.register_robot("example/arm", Arm)
