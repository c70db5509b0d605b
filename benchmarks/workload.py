"""What both sides of gpu.py work on, and the one way in which both are timed."""

import statistics
import time
from dataclasses import dataclass, field

import torch

JOINTS, CHUNK, CLIP_NORM = 14, 100, 10.0
_ROUNDS = 5


@dataclass(frozen=True)
class Workload:
    cameras: int = 4
    size: tuple[int, int] = (480, 640)
    batch: int = 8
    warm_up: int = 10
    calls: int = 10
    """In each of five rounds, of which the median counts."""
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")

    def frames(self, count):
        """For each camera, uint8 count x height x width x 3, on the host."""
        generator = torch.Generator().manual_seed(0)
        shape = (self.cameras, count, *self.size, 3)
        return list(torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator))


def milliseconds(call, work, clock=time.perf_counter):
    def mean_of(count):
        started = clock()
        for _ in range(count):
            call()
        if work.device == "cuda":
            torch.cuda.synchronize()
        return (clock() - started) / count * 1e3

    mean_of(work.warm_up)
    return statistics.median(mean_of(work.calls) for _ in range(_ROUNDS))
