"""Does a one-step policy, MLP-BC, follow its demonstrations on the virtual rig, and how often is it held?

python benchmarks/rig_cloning.py runs/cloning

The demonstrations reach for the screwdriver. They and the run are kept, so a second call only deploys.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tyro
from scipy.spatial.distance import cdist

import robotstack as rs
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions

ARM_JOINTS = [*range(6), *range(7, 13)]
REACH_STEPS = 100


def robotstack(*arguments):
    command = [sys.executable, "-m", "robotstack", *map(str, arguments)]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def rig(folder, lockstep):
    options = VirtualOptions(("top",), (112, 112), fps=10, speed=1.0, lockstep=lockstep)
    return virtual_rig(folder / "rig.toml", options)


def main(out: Path, /, demos: int = 10, rollouts: int = 3, steps: int = 250):
    """With --rollouts 0 it stops after training, which needs no quiet machine."""
    if not (out / "run").exists():
        with rig(out, lockstep=True) as virtual:
            recording = ["--episodes", demos, "--steps", REACH_STEPS, "--out", out / "data", "--yes"]
            robotstack("record", "--robot", virtual.path, *recording)
    training = ["--preset", "hu", "--encoder", "resnet18", "--steps", 3000, "--model.proprioception"]
    robotstack("train", "bc", "--data", out / "data", "--out", out / "run", *training)
    if not rollouts:
        return
    shown = np.stack([episode.qpos[:, ARM_JOINTS] for episode in rs.open_dataset(out / "data")])
    poses = shown.reshape(-1, len(ARM_JOINTS))
    print(f"The demonstrations turn a joint by up to {np.ptp(shown, axis=1).max():.2f} rad.")
    with TemporaryDirectory() as played, rig(out, lockstep=False) as virtual:
        deployment = ["--episodes", rollouts, "--steps", steps, "--out", played, "--yes"]
        robotstack("deploy", out / "run", "--robot", virtual.path, *deployment)
        for episode in rs.open_dataset(played):
            apart = cdist(episode.qpos[:, ARM_JOINTS], poses, "chebyshev")  # rollout's rows x shown rows, rad
            from_the_end = apart[:, REACH_STEPS - 1 :: REACH_STEPS].min(1)
            print(
                f"No joint was over {apart.min(1).max():.3f} rad from a demonstrated pose. The distance to "
                f"the nearest last pose went from {from_the_end[0]:.3f} to {from_the_end[-1]:.3f} rad."
            )


if __name__ == "__main__":
    tyro.cli(main)
