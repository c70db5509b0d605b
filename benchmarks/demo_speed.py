"""The demos of several installations one after another, each with no cached features, timed by stage.

git worktree add /tmp/before e36f6d5 && make -C /tmp/before install
python benchmarks/demo_speed.py /tmp/before/.venv/bin/robotstack .venv/bin/robotstack
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import tyro


def time_demo(program, flags, folder):
    """Seconds for each stage that the demo announces. Its results go to standard output."""
    starts = {"Starting": time.perf_counter()}
    command = [program, "demo", "--out", folder / "demo", *flags]
    environment = os.environ | {"ROBOTSTACK_CACHE_FEATURES": str(folder / "features")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as demo:
        for line in demo.stderr:
            print(line, end="", file=sys.stderr)
            if re.match(r"\d/\d ", line):
                starts[line.strip()] = time.perf_counter()
    if demo.returncode:
        raise subprocess.CalledProcessError(demo.returncode, command)
    ends = pairwise([*starts.values(), time.perf_counter()])
    return {stage: end - start for stage, (start, end) in zip(starts, ends, strict=True)}


def main(programs: tyro.conf.Positional[tuple[str, ...]], flags: str = "", keep: Path | None = None):
    """Print each stage's time, and the total up to its end.

    Args:
        programs: The `robotstack` command of each installation.
        flags: For each demo, as in --flags="--task aloha/insertion".
        keep: A new folder in which to keep what the demos write.
    """
    for number, program in enumerate(programs):
        with tempfile.TemporaryDirectory() as scratch:
            stages = time_demo(program, shlex.split(flags), (keep or Path(scratch)) / str(number))
        print(program)
        total = 0.0
        for stage, seconds in stages.items():
            total += seconds
            print(f"{seconds:6.0f} s {total:6.0f} s  {stage}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
