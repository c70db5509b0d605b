"""Frozen convolutions on a CPU, for one observation at a time.

oneDNN copies a convolution's weights into its own layout in every call. For a single frame that takes about
as long as the arithmetic, so a frozen convolution keeps the copy.
"""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_MAX_BATCH = 4  # past this, the copy is a small share of the call

# By weight: its address and version, and its copy. A module that held the copy could not itself be copied.
_packed = WeakIdKeyDictionary()


class PackedConv2d(nn.Conv2d):
    """Gives what nn.Conv2d does, up to the order of its sums."""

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
    """Have the network's plain convolutions keep their packed weights. Its tensors and names stay the same."""
    if torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2"):
        for module in network.modules():
            if (
                type(module) is nn.Conv2d
                and module.padding_mode == "zeros"
                and not isinstance(module.padding, str)
            ):
                module.__class__ = PackedConv2d
