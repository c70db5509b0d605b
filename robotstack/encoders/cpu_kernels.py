"""This module picks a CPU's float32 kernels and threads, which changes only the order of a result's sums."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_MAX_BATCH = 8  # past this, the copy is a small share of the call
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
    """Keep a small update to one thread: its operations end in about the time that waking another takes.

    Sizes decide, and not a timing, since rounding depends on the threads and a resumed run must agree.
    """
    sizes = (sum(tensor.numel() for tensor in tensors) for tensors in (parameters, batch))
    return cpu_threads(1) if max(sizes) < _SMALL_UPDATE else nullcontext()


@contextmanager
def large_products() -> Iterator[None]:
    """Hand large matrix products to oneDNN, which does them twice as fast on AMD's AVX-512 CPUs.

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


class _Packed(nn.Module):
    """oneDNN copies weights into its own layout in every call, which for one frame takes about as long as
    the arithmetic. Such a layer keeps the copy while it is frozen.
    """

    weight: Tensor

    def packs(self, input: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False  # an exported graph needs the plain operator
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

    def _packed_weight(self, pack: Callable[..., Tensor], *arguments: Any) -> Tensor:
        weight = self.weight
        state = weight.data_ptr(), weight._version
        if weight not in _packed or _packed[weight][0] != state:
            _packed[weight] = state, pack(weight, *arguments)
        return _packed[weight][1]


class PackedConv2d(_Packed, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not self.packs(input):
            return super().forward(input)
        geometry = self.padding, self.stride, self.dilation, self.groups
        weight = self._packed_weight(torch.ops.mkldnn._reorder_convolution_weight, *geometry, input.shape)
        return torch.ops.mkldnn._convolution_pointwise(input, weight, self.bias, *geometry, "none", [], "")


class PackedLinear(_Packed, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not self.packs(input):
            return super().forward(input)
        weight = self._packed_weight(torch.ops.mkldnn._reorder_linear_weight, input[..., 0].numel())
        return torch.ops.mkldnn._linear_pointwise(input, weight, self.bias, "none", [], "")


def pack_layers(network: nn.Module) -> None:
    """Have plain convolutions and linear layers keep their packed weights. The state_dict stays the same."""
    if torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2"):
        for layer in network.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = PackedLinear
            elif type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and type(layer.padding) is tuple:
                layer.__class__ = PackedConv2d


def transformer_kernels(network: nn.Module, pixels: Tensor) -> AbstractContextManager[None]:
    """Packed layers reach oneDNN by themselves, and so leave attention to MKL, where it is faster."""
    packed = any(isinstance(module, PackedLinear) and module.packs(pixels) for module in network.modules())
    return large_products() if pixels.is_cpu and not packed else nullcontext()
