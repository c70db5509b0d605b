"""The processor time and peak memory of `data check`, as a folder grows to 1,000 episodes.

python benchmarks/data_check.py

An episode has 14 joints and 200 rows, as 4 s of an ALOHA's, and one camera of 48 x 64 pixels.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import tyro
from measure import measure
from scipy.interpolate import CubicSpline

from robotstack.datatools.conversion import convert


def write_episodes(folder, count, rows):
    random = np.random.default_rng(0)
    view = random.integers(0, 255, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    poses = random.uniform(-1, 1, (6, 14))
    folder.mkdir()
    for number in range(count):
        motion = CubicSpline(range(6), poses + random.normal(0, 0.1, poses.shape))(
            np.linspace(0, 5, rows + 3)
        )
        frames = np.repeat(view[None], rows, 0)
        frames[:, :4, :4] = np.arange(rows)[:, None, None, None] % 200
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = motion[3:], motion[:-3]
            file.create_dataset("observations/images/top", data=frames, compression="lzf")


def main(episodes: tuple[int, ...] = (100, 1000), rows: int = 200, lerobot: bool = False):
    """With `lerobot`, the episodes are first exported to that format."""
    for count in episodes:
        with tempfile.TemporaryDirectory() as scratch:
            write_episodes(folder := Path(scratch, "aloha"), count, rows)
            if lerobot:
                convert(folder, folder := Path(scratch, "lerobot"), to="lerobot", task="Reach")
            command = [sys.executable, "-m", "robotstack", "data", "check", folder]
            for flags in [], ["--no-frames"]:
                before = sum(os.times()[2:4])  # of the child processes, whatever else the machine does
                cost = measure(command + flags, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                seconds = sum(os.times()[2:4]) - before
                print(count, *flags, f"{seconds:.1f} s, {cost.resident_gb * 1e3:.0f} MB", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
