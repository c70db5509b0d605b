import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from robotstack.encoders.packed_convolution import pack_convolutions
from robotstack.policies.acceleration import Accelerator


def test_an_update_on_the_cpu_multiplies_in_float32_and_leaves_the_process_as_it_was():
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(2, 256, 256, generator=generator)
    accelerator = Accelerator("cpu")
    accelerator.tune_for_training()
    multiply = accelerator.graphed(lambda batch: {"product": batch["left"] @ right})
    error = multiply({"left": left})["product"] - left.double() @ right.double()
    assert error.abs().max() < 1e-3  # bf16 would be off by 0.1
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("groups", [1, 8])
def test_a_packed_convolution_follows_its_weights_however_they_change(groups):
    torch.manual_seed(0)
    layer = nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=groups).requires_grad_(False)
    pack_convolutions(layer)

    @torch.no_grad()
    def check(layer, side=9):
        frames = torch.randn(1, 8, side, 12)
        expected = functional.conv2d(frames, layer.weight, layer.bias, 2, 1, groups=groups)
        torch.testing.assert_close(layer(frames), expected)

    check(layer)
    check(layer, side=40)
    layer.load_state_dict({name: 2 * value for name, value in layer.state_dict().items()})
    check(layer)
    check(copy.deepcopy(layer))
    optimiser = torch.optim.AdamW(layer.requires_grad_().parameters(), lr=0.1, fused=True)
    layer(torch.randn(1, 8, 9, 12)).sum().backward()
    optimiser.step()
    check(layer.requires_grad_(False))
