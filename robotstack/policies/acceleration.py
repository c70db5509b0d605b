"""This is the GPU path of every update and prediction. Off a GPU, or when eager, it does nothing.

These models wait on kernel launches rather than arithmetic, so a whole call becomes one CUDA graph.
"""

import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.messages import RobotstackError, warn
from robotstack.policies.errors import first_line, is_gpu_out_of_memory, is_out_of_memory
from robotstack.policies.graphs import Batch, Function, Graph, Stage, compiled_or_plain

Module = TypeVar("Module", bound=nn.Module)
Precision = Literal["bf16", "float32"]

_CONSEQUENCES: dict[Stage, str] = {
    "capture": "A CUDA graph could not be captured ({}), so this work goes on eagerly, which is slower.",
    "compile": "torch.compile failed ({}), so training goes on without it, which is slower.",
}
_said: set[str] = set()


class Accelerator:
    """`device` is auto, cpu, cuda or cuda:N. `eager` gives plain float32 PyTorch on a GPU too."""

    def __init__(self, device: str = "auto", eager: bool = False) -> None:
        self.device = _find_device(device)
        self.on_gpu = self.device.type == "cuda"
        self.fast = self.on_gpu and not eager
        self.precision = _training_precision(self.device, eager)
        """Of an update. Predictions and cached features are always in float32."""
        self.arithmetic = f"{self.device.type}32"
        """Names the rounding that predictions and cached features have here."""
        self.failures: dict[Stage, str] = {}
        """Why the work went on without graphs, or without compilation."""
        self._tuned = self._in_float32 = False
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
        """Give `graphed` functions TF32, and cuDNN's timed choice of kernels, which differs between runs."""
        self._tuned = self.fast

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context for an update's `precision`. Within `float32`, it does nothing."""
        enabled = self.precision == "bf16" and not self._in_float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)

    @contextmanager
    def float32(self) -> Iterator[None]:
        """Neither bf16 nor TF32, whatever the process has set. Their rounding moves a predicted joint."""
        before, self._in_float32 = self._in_float32, True
        try:
            with _kernels(tuned=False), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            self._in_float32 = before

    def adam(
        self, groups: Iterable[tuple[Iterable[Tensor], float]], weight_decay: float = 0.0
    ) -> torch.optim.AdamW:
        """Make a fused AdamW over (parameters, rate) pairs. Rates are tensors, so a graph sees changes."""
        return torch.optim.AdamW(
            [
                {"params": list(group), "lr": torch.tensor(float(rate), device=self.device)}
                for group, rate in groups
            ],
            weight_decay=weight_decay,
            fused=True,
            capturable=self.fast,
        )

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Fuse the function's kernels further, at a cost of about a minute at the first call."""
        return compiled_or_plain(function, self._fall_back) if self.fast else function

    def graphed(self, function: Function, capture: bool = True) -> Function:
        """Make a CUDA graph of a function, which should not read or branch on a tensor's value.

        Its kernels run exactly once a call. Its results are overwritten by the next call, so use them before
        that. Python's own side effects stop after the first few calls. Inputs may be on any device.
        A function that cannot be captured runs eagerly, as does any without `capture`.
        """
        function = _without_owner(function)
        graphs: dict[tuple[Any, ...], Graph] = {}

        def call(batch: Batch) -> Batch:
            with _kernels(self._tuned):
                if not (self.fast and capture):
                    return function({name: value.to(self.device) for name, value in batch.items()})
                shapes = tuple((name, value.shape, value.dtype) for name, value in batch.items())
                if shapes not in graphs:
                    graphs[shapes] = Graph(function, batch, self.device, self._fall_back)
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
        """Seed as torch.manual_seed does, but cheaply enough for every update."""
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

    def _fall_back(self, stage: Stage, error: Exception) -> None:
        self.failures[stage] = first_line(error)
        _warn_once(stage, _CONSEQUENCES[stage].format(self.failures[stage]))


class LossMeter:
    """A meter sums losses on their device, so that the host need not wait for an update."""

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
        """Return the means since the last call, if there was an update."""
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
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        what = "GPU" if is_gpu_out_of_memory(error) else "machine"
        raise RobotstackError(f"The {what} ran out of memory. {advice}") from error


def _training_precision(device: torch.device, eager: bool) -> Precision:
    """Cards before Ampere have neither bf16 nor TF32."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return "bf16" if has_bf16 and not eager else "float32"


@contextmanager
def _kernels(tuned: bool) -> Iterator[None]:
    """Turn TF32 and cuDNN's search on or off, and then give the process its own settings back.

    torch has older and newer switches for TF32. Its compiler reads the older, which also set the newer, and
    which cannot be read in a process that has set only the newer.
    """
    cudnn: Any = torch.backends.cudnn
    newer: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    precisions, benchmark = [switch.fp32_precision for switch in newer], cudnn.benchmark
    products, convolutions = "highest", True
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if tuned else "highest")
    cudnn.allow_tf32 = cudnn.benchmark = tuned
    if not tuned:  # or convolutions would follow torch.backends.fp32_precision
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        cudnn.allow_tf32, cudnn.benchmark = convolutions, benchmark
        for switch, precision in zip(newer, precisions, strict=True):
            switch.fp32_precision = precision


def _without_owner(function: Function) -> Function:
    """An object that keeps its own graphed method would otherwise be a cycle, and keep its device memory."""
    if not inspect.ismethod(function):
        return function
    unbound, owner = function.__func__, weakref.ref(function.__self__)
    return lambda batch: unbound(owner(), batch)


def _warn_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        warn(f"{message} `robotstack doctor` says more.")


def _find_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise RobotstackError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if name == "auto" and not count:
        return torch.device("cpu")
    if index >= count:
        raise RobotstackError(f"There is no device {name}: PyTorch sees {count} GPUs. Try --device cpu.")
    try:
        with memory_advice("Free it of other work, or choose another --device."):
            device = torch.device("cuda", index if ":" in name else torch.cuda.current_device())
            # A card is counted even if its driver is too old, or this build has no kernels for it.
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        problem = f"PyTorch {torch.__version__} cannot run on the GPU ({first_line(error)})."
        if name != "auto":
            raise RobotstackError(f"{problem} {_driver_advice()} Until then, use --device cpu.") from error
        _warn_once("device", f"{problem} The CPU is used instead. {_driver_advice()}")
        return torch.device("cpu")
    return device


def _driver_advice() -> str:
    """The versions are from NVIDIA's table of minor version compatibility."""
    if (torch.version.cuda or "").startswith("13."):
        return (
            "Update NVIDIA's driver to 580 or later. For a driver from 525 on, or a card from before 2018, "
            "install the build for CUDA 12 instead: uv pip install --torch-backend cu126 "
            "--reinstall-package torch --reinstall-package torchvision -c constraints.txt torch torchvision."
        )
    return "Update NVIDIA's driver, or install a PyTorch that is built for this card and driver."
