"""A robot of your own: a dot that is steered to a target. Run it with a folder to fill with episodes."""

import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

import robotstack as rs


class Dot(rs.Robot):
    spec = rs.RobotSpec(
        name="example/dot",
        rate_hz=10.0,
        joint_names=("x", "y"),
        action_names=("dx", "dy"),
        action_low=(-0.1, -0.1),
        action_high=(0.1, 0.1),
        absolute_actions=False,
        cameras={"top": (64, 64)},
        default_cameras=("top",),
        episode_steps=12,
    )

    def reset(self, seed: int | None = None) -> None:
        self.place, self.time = np.random.default_rng(seed).uniform(0, 1, 2), 0.0

    def observe(self, cameras: Collection[str] = ()) -> rs.Observation:
        self.spec.check_cameras(cameras)
        images = {camera: self._draw() for camera in cameras}  # only those that are asked for
        return rs.Observation(self.place.copy(), images, self.time, dict.fromkeys(images, self.time))

    def act(self, action: ArrayLike) -> rs.Step:
        applied = self.spec.checked_action(action).clip(self.spec.action_low, self.spec.action_high)
        self.place, self.time = (self.place + applied).clip(0, 1), self.time + 1 / self.spec.rate_hz
        return rs.Step(applied)

    def close(self) -> None:
        """A real robot would be left safe here."""

    def _draw(self) -> np.ndarray:
        image, (x, y) = np.full((64, 64, 3), 90, np.uint8), (self.place * 56).astype(int)
        image[y : y + 8, x : x + 8] = (255, 40, 40)
        return image


class ToTheMiddle(rs.Controller):
    def act(self, observation: rs.Observation, step: int) -> np.ndarray:
        return 0.3 * (0.5 - observation.qpos)


def record(folder: Path, episodes: int = 8) -> None:
    with Dot() as robot:
        for seed in range(episodes):
            with rs.EpisodeWriter(folder / f"episode_{seed}.hdf5", robot.spec) as writer:
                for transition in rs.run_episode(
                    robot, ToTheMiddle(), seed=seed, cameras=[lambda step: ["top"]]
                ):
                    writer.add(transition)
                writer.save(rs.EpisodeInfo(seed=seed))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
