"""The time and peak memory of converting a folder of ALOHA's episodes, and one with ten times as many.

python benchmarks/conversion.py
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import tyro

ROWS, SIZE = 100, (240, 320)


def write_episodes(folder, count):
    random = np.random.default_rng(0)
    view = random.integers(0, 255, (12, 16, 3), np.uint8).repeat(20, 0).repeat(20, 1)
    folder.mkdir()
    with h5py.File(folder / "episode_0.hdf5", "w") as file:
        for name in ("action", "observations/qpos", "observations/qvel"):
            file[name] = random.random((ROWS, 14), np.float32)
        frames = file.create_dataset("observations/images/top", (ROWS, *SIZE, 3), np.uint8)
        for row in range(ROWS):
            frames[row] = np.roll(view, row, 1)
    for number in range(1, count):
        (folder / f"episode_{number}.hdf5").hardlink_to(folder / "episode_0.hdf5")


def measured(*arguments):
    started, command = (
        time.perf_counter(),
        [sys.executable, "-m", "robotstack", "data", "convert", *arguments],
    )
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1e3:.0f} MB |"


def main(episodes: int = 3):
    print("| Episodes | ALOHA to LeRobot | LeRobot to ours | Ours to ALOHA |\n|---|---|---|---|")
    for count in (episodes, 10 * episodes):
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch) / name for name in ("first", "lerobot", "robotstack", "aloha")]
            write_episodes(folders[0], count)
            steps = pairwise(folders)
            print(
                f"| {count} |",
                *(measured(source, out, "--to", out.name) for source, out in steps),
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
