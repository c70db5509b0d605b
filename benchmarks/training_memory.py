"""The peak memory of training on some episodes, and on ten times as many.

python benchmarks/training_memory.py runs/demo/data
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import tyro
from measure import measure

from robotstack.data.dataset import episode_files, episode_path


def main(data: Path, /, steps: int = 30):
    episodes = list(episode_files(data).values())
    for flags in ([], ["--finetune"]):
        costs = []
        for copies in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                for number, episode in enumerate(episodes * copies):
                    episode_path(folder, number).symlink_to(episode.resolve())
                command = ["train", "act", "--data", folder, "--out", f"{folder}/run", "--steps", steps]
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                costs.append(
                    measure([sys.executable, "-m", "robotstack", *command, *flags], **quiet).private_gb
                )
        print(
            f"{'fine-tuned' if flags else 'frozen'}: {costs[0]:.2f} GB on {len(episodes)} episodes and "
            f"{costs[1]:.2f} GB on {len(episodes) * 10}, {costs[1] / costs[0]:.2f} times as much"
        )


if __name__ == "__main__":
    tyro.cli(main)
