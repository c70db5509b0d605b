"""This module joins the processes of one training: those that torchrun started, or just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from robotstack.policies.acceleration import Accelerator

# The others wait while the first process runs rollouts or fills the cache, and NCCL would give up after ten
# minutes. A process that dies is not waited for, since torchrun then stops them all.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    accelerator: Accelerator
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Tell whether this is the one process that writes the run."""
        return self.rank == 0

    def mean(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values / self.size

    def barrier(self) -> None:
        """Return once every process has come this far."""
        self.mean(torch.zeros(1, device=self.accelerator.device)).item()


@contextmanager
def init_process_group(device: str, eager: bool) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(Accelerator(device, eager))
        return
    if device == "cuda" or (device == "auto" and torch.cuda.is_available()):
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    accelerator = Accelerator(device, eager)
    distributed.init_process_group("nccl" if accelerator.on_gpu else "gloo", timeout=_PATIENCE)
    try:
        yield ProcessGroup(accelerator, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
