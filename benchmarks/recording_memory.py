"""The memory that one episode of an hour takes, with an ALOHA's rows and four cameras, faster than real time.

python benchmarks/recording_memory.py
"""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import tyro

import robotstack as rs
from robotstack.core.aloha import joint_names
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.session import Session

CAMERAS = ("top", "front", "left_wrist", "right_wrist")
RATE_HZ, FPS = 50, 30


class Still(rs.Robot):
    """Its frames are tiny, since they go to the disk at once. What could grow is their index."""

    spec = rs.RobotSpec(
        name="still",
        rate_hz=RATE_HZ,
        joint_names=joint_names(),
        action_names=joint_names(),
        action_low=(-1.0,) * 14,
        action_high=(1.0,) * 14,
        absolute_actions=True,
        cameras=dict.fromkeys(CAMERAS, (8, 8)),
        default_cameras=CAMERAS,
        episode_steps=1,
        simulated=True,  # so that it waits for the writer, and for no clock
    )

    def reset(self, seed=None):
        self.steps = 0

    def observe(self, cameras=()):
        now, zeros = self.steps / RATE_HZ, np.zeros(14)
        images = dict.fromkeys(cameras, np.zeros((8, 8, 3), np.uint8))
        return rs.Observation(zeros, images, now, dict.fromkeys(cameras, now * FPS // 1 / FPS), zeros, zeros)

    def act(self, action):
        self.steps += 1
        return rs.Step(np.array(action))

    def close(self):
        pass


class Measuring(rs.Controller):
    def reset(self):
        self.megabytes = {}

    def act(self, observation, step):
        if step % (60 * RATE_HZ) == 0:
            self.megabytes[step // (60 * RATE_HZ)] = psutil.Process().memory_info().rss / 1e6
        return np.zeros(14)


def main(minutes: int = 60):
    rs.register_robot("still", Still)
    with tempfile.TemporaryDirectory() as folder, Session("still", yes=True) as session:
        recording = LiveRecording(session, Path(folder), FrameOptions())
        controller = Measuring()
        recording.keep(recording.play(controller, 0, minutes * 60 * RATE_HZ + 1), 0, "still")
        (episode,) = rs.open_dataset(folder)
        print(f"{len(episode)} rows, with {episode.frame_index('top').max() + 1} frames of each camera")
    for minute in sorted({1, max(minutes // 6, 1), max(minutes // 2, 1), minutes}):
        print(f"After {minute} min: {controller.megabytes[minute]:.1f} MB")


if __name__ == "__main__":
    tyro.cli(main)
