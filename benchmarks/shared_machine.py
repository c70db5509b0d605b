"""How much longer an update takes beside one busy process than alone, in a real `robotstack train`.

taskset -c 0,1 python benchmarks/shared_machine.py runs/demo/data --presets fast small
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import tyro

from robotstack.core.files import read_jsonl

_ROUNDS = 2


@contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def logged_updates(log, training):
    if training.poll() is not None:
        sys.exit(f"The training stopped. Run this to see why: {' '.join(training.args)}")
    return [row["update_seconds"] for row in read_jsonl(log)]


def updates_during(seconds, log, training):
    """The times of the updates that fall wholly in the next so many seconds."""
    earlier = len(logged_updates(log, training)) + 1
    time.sleep(seconds)
    return logged_updates(log, training)[earlier:]


def main(data: tyro.conf.Positional[Path], presets: tuple[str, ...] = ("fast", "small"), seconds: float = 3):
    """Print the mean time of an update of ACT, alone and beside a process that only spins.

    Args:
        data: Episodes to train on. Two of them are used.
        presets: ACT's presets.
        seconds: The length of each turn. The busy process comes and goes twice.
    """
    for preset in presets:
        with tempfile.TemporaryDirectory() as out:
            flags = ["--preset", preset, "--data", data, "--demos", 2, "--out", out, "--device", "cpu"]
            log, alone, beside = Path(out) / "metrics.jsonl", [], []
            with running(
                "-m", "robotstack", "train", "act", *flags, "--steps", 10**6, "--log-every", 4
            ) as training:
                while len(logged_updates(log, training)) < 3:
                    time.sleep(0.2)
                for _ in range(_ROUNDS):
                    alone += updates_during(seconds, log, training)
                    with running("-c", "while True: pass"):
                        beside += updates_during(seconds, log, training)
        alone, beside = statistics.mean(alone) * 1e3, statistics.mean(beside) * 1e3
        print(
            f"{preset}: {alone:.1f} ms alone, {beside:.1f} ms beside it, {beside / alone:.2f} times as long"
        )


if __name__ == "__main__":
    tyro.cli(main)
