"""DrQ-v2's memory as its replay buffer fills, and is then overwritten several times.

The encoder is trained, so the buffer holds frames and is large enough to show. Updates are rare, for speed.

python benchmarks/rl_memory.py
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tyro
from measure import memory

from robotstack.core.files import read_jsonl

TASK, ACTION_REPEAT = "dmc/cartpole_swingup", 2


def main(buffer: int = 2000, fills: int = 5):
    """`buffer` is in decisions."""
    period, peaks = buffer * ACTION_REPEAT // 2, {}
    with tempfile.TemporaryDirectory() as out:
        flags = f"--robot {TASK} --encoder convnet --buffer {buffer} --steps {2 * fills * period} --workers 1"
        flags += " --seed-steps 0 --update-every 50 --batch-size 16 --eval-episodes 0 --log-every 1"
        command = [sys.executable, "-m", "robotstack", "train", "drqv2", *flags.split(), "--out", out]
        process, log = psutil.Popen(command, stdout=subprocess.DEVNULL), Path(out, "metrics.jsonl")
        while process.poll() is None:
            with suppress(psutil.Error):
                rows = read_jsonl(log) if log.exists() else []
                halves = min(rows[-1]["step"] // period + 1 if rows else 1, 2 * fills)
                peaks[halves] = max(peaks.get(halves, 0), memory(process)[1])
            time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    for halves, peak in peaks.items():
        print(f"Up to {halves / 2:.1f} times the buffer: at most {peak / 1e6:.0f} MB, without mapped files")


if __name__ == "__main__":
    tyro.cli(main)
