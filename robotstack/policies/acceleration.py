"""The GPU path of every update and prediction. Off a GPU, or when eager, each piece does nothing.

These models wait on kernel launches rather than arithmetic, so a whole call becomes one CUDA graph.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.errors import RobotstackError
from robotstack.policies.errors import is_out_of_memory

Batch = dict[str, Tensor]
Function = Callable[[Batch], Batch]
Module = TypeVar("Module", bound=nn.Module)

_WARM_UP_CALLS = 3  # for cuDNN's search, compilation and the optimiser's state, which a graph cannot hold


class Accelerator:
    """`device` is auto, cpu, cuda or cuda:N. `eager` gives plain float32 PyTorch on a GPU too."""

    def __init__(self, device: str = "auto", eager: bool = False) -> None:
        self.device = _find_device(device)
        self.on_gpu = self.device.type == "cuda"
        self.fast = self.on_gpu and not eager
        has_bf16 = self.fast and torch.cuda.get_device_capability(self.device)[0] >= 8
        self.arithmetic = "bf16" if has_bf16 else f"{self.device.type}32"
        """Names the rounding that results have here."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            self._copies = torch.cuda.Stream()
            self._last_update = torch.cuda.Event()

    def __str__(self) -> str:
        if not self.on_gpu:
            return "the CPU"
        return f"{torch.cuda.get_device_name(self.device)}{'' if self.fast else ', eager'}"

    def place(self, module: Module) -> Module:
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def tune_for_training(self) -> None:
        """TF32, and cuDNN's timed choice of kernels, which may differ between runs. Both are process-wide."""
        if self.fast:
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")

    def autocast(self) -> AbstractContextManager[Any]:
        """bf16, on GPUs that have it."""
        enabled = self.arithmetic == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)

    def adam(
        self, groups: Iterable[tuple[Iterable[Tensor], float]], weight_decay: float = 0.0
    ) -> torch.optim.AdamW:
        """A fused AdamW over (parameters, rate) pairs. Rates are tensors, so a graph sees changes."""
        return torch.optim.AdamW(
            [{"params": list(group), "lr": torch.tensor(rate, device=self.device)} for group, rate in groups],
            weight_decay=weight_decay,
            fused=True,
            capturable=self.fast,
        )

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Fuses kernels further, at a cost of about a minute at the first call."""
        return torch.compile(function, dynamic=False) if self.fast else function

    def graphed(self, function: Function) -> Function:
        """The same function, which must not read a tensor's value on the host, nor branch on one.

        It runs exactly once a call. Its results are overwritten by the next call, so use them before that.
        Python's own side effects stop after the first few calls. Inputs may be on any device.
        """
        if not self.fast:
            return lambda batch: function({name: value.to(self.device) for name, value in batch.items()})
        graphs: dict[tuple[Any, ...], _Graph] = {}

        def call(batch: Batch) -> Batch:
            shapes = tuple((name, value.shape, value.dtype) for name, value in batch.items())
            if shapes not in graphs:
                graphs[shapes] = _Graph(function, batch, self.device)
            return graphs[shapes](batch)

        return call

    def upload(self, batch: Batch) -> Batch:
        """Copy a pinned batch on a stream of its own, while the last update is still running."""
        if not self.on_gpu:
            return batch
        computing = torch.cuda.current_stream()
        with torch.cuda.stream(self._copies):
            moved = {name: value.to(self.device, non_blocking=True) for name, value in batch.items()}
        computing.wait_stream(self._copies)
        for value in moved.values():
            value.record_stream(computing)
        return moved

    def keep_pace(self) -> None:
        """Call after each update: the host then runs one update ahead of the GPU, and no further."""
        if self.on_gpu:
            self._last_update.synchronize()
            self._last_update.record()

    def seed(self, seed: int) -> None:
        """As torch.manual_seed, but cheap enough for every update."""
        torch.default_generator.manual_seed(seed)
        if self.on_gpu:
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    @contextmanager
    def seeded(self, seed: int | None) -> Iterator[None]:
        """Draw torch's random numbers from this seed, if there is one, and then restore the generators."""
        with torch.random.fork_rng([self.device] if self.on_gpu else [], enabled=seed is not None):
            if seed is not None:
                # The CPU's generator reads only 32 bits, so all of the seed's are mixed into those.
                self.seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
            yield


class _Graph:
    def __init__(self, function: Function, example: Batch, device: torch.device) -> None:
        self._function = function
        self._inputs = {name: torch.empty_like(value, device=device) for name, value in example.items()}
        self._outputs: Batch = {}
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self, batch: Batch) -> Batch:
        for name, value in batch.items():
            self._inputs[name].copy_(value, non_blocking=True)
        self._calls += 1
        if self._calls <= _WARM_UP_CALLS:
            return self._warm_up()
        if self._calls == _WARM_UP_CALLS + 1:
            # Threads that load data go on pinning memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = self._function(self._inputs)
        self._graph.replay()
        return self._outputs

    def _warm_up(self) -> Batch:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            outputs = self._function(self._inputs)
        torch.cuda.synchronize()
        return outputs


class LossMeter:
    """Sums losses on their device, so that the host need not wait for an update."""

    def __init__(self) -> None:
        self._totals: Batch = {}
        self._updates = 0

    def add(self, losses: Batch) -> None:
        """Call inside the update."""
        for name, value in losses.items():
            if name not in self._totals:
                self._totals[name] = torch.zeros((), device=value.device)
            self._totals[name] += value.detach()

    def count(self) -> None:
        """Call after the update, since a graph replays no Python."""
        self._updates += 1

    def take(self, combine: Callable[[Tensor], Tensor] = lambda means: means) -> dict[str, float]:
        """The means since the last call, if there was an update."""
        if not self._updates:
            return {}
        means = combine(torch.stack(list(self._totals.values())) / self._updates)
        for total in self._totals.values():
            total.zero_()
        self._updates = 0
        return dict(zip(self._totals, means.tolist(), strict=True))


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Turn a lack of memory into a message that names the settings that lower the need."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RobotstackError(f"The GPU ran out of memory. {advice}") from error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RobotstackError(f"The machine ran out of memory. {advice}") from error


def _find_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise RobotstackError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise RobotstackError(f"There is no device {name}: PyTorch sees {count} GPUs. Try --device cpu.")
    return torch.device("cuda", index if ":" in name else torch.cuda.current_device())
