"""Runs a command, and reports its wall time and the peak memory of all its processes together.

python benchmarks/measure.py robotstack demo --out /tmp/demo
"""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass
class Cost:
    seconds: float
    resident_gb: float
    """The sum over the processes, which counts a shared library once for each."""
    private_gb: float
    """The same without mapped files."""


def memory(process):
    """Bytes now, of a process and its children: resident, and the same without mapped files."""
    sizes = [member.memory_info() for member in [process, *process.children(recursive=True)]]
    return sum(size.rss for size in sizes), sum(size.rss - size.shared for size in sizes)


def measure(command, **options):
    started, resident, private = time.perf_counter(), 0, 0
    process = psutil.Popen(list(map(str, command)), **options)
    while process.poll() is None:
        with suppress(psutil.Error):
            resident, private = map(max, (resident, private), memory(process))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - started, resident / 1e9, private / 1e9)


if __name__ == "__main__":
    cost = measure(sys.argv[1:])
    print(
        f"{cost.seconds:.0f} s, {cost.resident_gb:.2f} GB at most, {cost.private_gb:.2f} without mapped files"
    )
