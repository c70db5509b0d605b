"""A CPU's float32 kernels and threads. Their choice changes only the order of a result's sums."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_MAX_BATCH = 4  # past this, the copy is a small share of the call
_SMALL_UPDATE = 2_000_000  # numbers in the parameters, and in the batch

# By weight: its address and version, and its copy. A module that held the copy could not itself be copied.
_packed = WeakIdKeyDictionary()


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Let each of torch's operations use so many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def update_threads(parameters: Iterable[Tensor], batch: Iterable[Tensor]) -> AbstractContextManager[None]:
    """One thread for a small update, whose operations end in about the time that waking a second one takes.

    Sizes decide, and not a timing, since rounding depends on the threads and a resumed run must agree.
    """
    sizes = (sum(tensor.numel() for tensor in tensors) for tensors in (parameters, batch))
    return cpu_threads(1) if max(sizes) < _SMALL_UPDATE else nullcontext()


@contextmanager
def large_products() -> Iterator[None]:
    """For work that is mostly large matrix products, which on AMD's AVX-512 CPUs oneDNN does twice as fast.

    Small products, and attention over few tokens, are several times slower there than in torch's usual MKL.
    torch hands oneDNN float32 products only if it may use bf16. It takes that up only with AMX, so
    CPUs with AMX keep MKL, and the arithmetic is float32 everywhere.
    """
    capabilities = torch.cpu.get_capabilities()
    products: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    if capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"):
        products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


class PackedConv2d(nn.Conv2d):
    """oneDNN copies weights into its own layout in every call, which for one frame takes about as long as
    the arithmetic. This convolution keeps the copy while it is frozen.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self._packs(input):
            return super().forward(input)
        weight, geometry = self.weight, (self.padding, self.stride, self.dilation, self.groups)
        state = weight.data_ptr(), weight._version
        if weight not in _packed or _packed[weight][0] != state:
            _packed[weight] = (
                state,
                torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input.shape),
            )
        return torch.ops.mkldnn._convolution_pointwise(
            input, _packed[weight][1], self.bias, *geometry, "none", [], ""
        )

    def _packs(self, input: Tensor) -> bool:
        if (
            torch.compiler.is_compiling() or torch.jit.is_tracing()
        ):  # an exported graph needs the plain operator
            return False
        if self.weight.requires_grad:
            _packed.pop(self.weight, None)  # a fused optimiser's changes need not show in the version
            return False
        return (
            not torch.is_grad_enabled()
            and input.is_cpu
            and input.dtype == torch.float32
            and len(input) <= _MAX_BATCH
            and not torch.is_autocast_enabled("cpu")
            and not self.weight.is_inference()  # such a tensor has no version
        )


def pack_convolutions(network: nn.Module) -> None:
    """Have the network's plain convolutions keep their packed weights. Its state_dict stays the same."""
    if torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2"):
        for module in network.modules():
            if (
                type(module) is nn.Conv2d
                and module.padding_mode == "zeros"
                and not isinstance(module.padding, str)
            ):
                module.__class__ = PackedConv2d
