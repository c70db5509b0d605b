"""CUDA graphs, played on the CPU by CUDA's rules.

A capture records kernels and runs none, reading a tensor's value ruins it, and a replay runs no Python.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from robotstack.policies import acceleration


class PlayedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.written, self.replays = [], [], 0

    def __torch_dispatch__(self, kernel, types, arguments=(), named=None):
        if kernel is torch.ops.aten._local_scalar_dense.default:
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
        for value, declared in zip(arguments, kernel._schema.arguments, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                self.written += [(tensor.detach(), tensor.detach().clone()) for tensor in tree_leaves(value)]
        result = kernel(*arguments, **named or {})
        if kernel.namespace == "aten":
            # Aliases, since autograd copies a gradient to which there is another reference.
            parts = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, named or {}, result))
            self.kernels.append((kernel, *parts))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        with torch.autocast("cpu", enabled=False):
            for kernel, arguments, named, recorded in self.kernels:
                result = kernel(*arguments, **named)
                if not any(returned.alias_info for returned in kernel._schema.returns):
                    for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
                            old.copy_(new)


class PlayedGpu:
    """Every accelerator that is not eager becomes `fast`, with this `precision`."""

    def __init__(self, monkeypatch, precision="float32"):
        self.graphs, self.stream, self.precision = [], None, precision
        self.failure = None
        """An error with which the next capture ends."""
        build = acceleration.Accelerator.__init__

        def build_fast(accelerator, device="auto", eager=False):
            build(accelerator, "cpu", eager)
            accelerator.fast, accelerator.precision = not eager, "float32" if eager else self.precision

        monkeypatch.setattr(acceleration.Accelerator, "__init__", build_fast)
        monkeypatch.setattr(acceleration, "_said", set())
        played = {"Stream": object, "synchronize": nullcontext, "CUDAGraph": PlayedGraph}
        for name, value in (played | {"stream": self._on_stream, "graph": self._capture}).items():
            monkeypatch.setattr(torch.cuda, name, value)

    @property
    def replays(self):
        return sum(graph.replays for graph in self.graphs)

    @contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    @contextmanager
    def _capture(self, graph, stream, capture_error_mode):
        self.graphs.append(graph)
        before, self.stream = self.stream, stream
        failure, self.failure = self.failure, None
        try:
            with torch.random.fork_rng(devices=[]), graph:
                yield
                if failure:
                    raise failure
        except Exception:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error")  # noqa: B904
        finally:
            for tensor, content in reversed(graph.written):
                tensor.data.copy_(content)
        self.stream = before  # as in torch, not after a failure
