"""This module captures CUDA graphs and compiles. If either fails, the same work goes on without it."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor

Batch = dict[str, Tensor]
Function = Callable[[Batch], Batch]
Stage = Literal["capture", "compile"]
OnFailure = Callable[[Stage, Exception], None]

WARM_UP_CALLS = 3
"""For cuDNN's search, compilation and the optimiser's state, which a graph cannot hold."""


class Graph:
    """A graph replays the calls of one function with inputs of one shape."""

    def __init__(self, function: Function, example: Batch, device: torch.device, failed: OnFailure) -> None:
        self._function, self._device, self._failed = function, device, failed
        self._inputs = {name: torch.empty_like(value, device=device) for name, value in example.items()}
        self._outputs: Batch = {}
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 0

    def __call__(self, batch: Batch) -> Batch:
        for name, value in batch.items():
            self._inputs[name].copy_(value, non_blocking=True)
        self._calls += 1
        if self._calls <= WARM_UP_CALLS:
            return self._warm_up()
        if self._calls == WARM_UP_CALLS + 1:
            try:
                self._capture()
            except Exception as error:
                self._failed("capture", error)
            if self._graph is None:
                self._recover()
        if self._graph is None:  # a capture runs no kernel, so a failed one has left no half of an update
            return self._function(self._inputs)
        self._graph.replay()
        return self._outputs

    def _warm_up(self) -> Batch:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            outputs = self._function(self._inputs)
        torch.cuda.synchronize()
        return outputs

    def _capture(self) -> None:
        gc.collect()  # an earlier graph that was destroyed during this capture would ruin it
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(self._stream),  # torch's own context stays on this stream if it fails
            # Threads that load data go on pinning memory meanwhile, which the default mode forbids.
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            outputs = self._function(self._inputs)
        self._graph, self._outputs = graph, outputs

    def _recover(self) -> None:
        """In some versions of torch, random numbers stay refused until a capture has ended well."""
        stream = torch.cuda.Stream()
        with (
            suppress(RuntimeError),
            torch.cuda.stream(stream),
            torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"),
        ):
            torch.zeros(1, device=self._device)


def compiled_or_plain(function: Callable[..., Any], failed: OnFailure) -> Callable[..., Any]:
    """The function must change nothing, since the call in which compiling fails is made again."""
    from torch._functorch import config

    compiled, usable = None, True

    def call(*arguments: Any) -> Any:
        nonlocal compiled, usable
        if not usable:
            return function(*arguments)
        try:
            if compiled is None:  # a compiled module has no truth value
                compiled = torch.compile(function, dynamic=False)
            # The gradients would otherwise be compiled in `backward`, where it is too late to turn back.
            # They would also be traced under the caller's autocast, which our `backward` runs outside.
            with config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast="off"):
                return compiled(*arguments)
        except Exception as error:
            result = function(*arguments)  # a fault of the function's own is raised here
            usable = False
            failed("compile", error)
            return result

    return call
