import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from robotstack.encoders.cpu_kernels import cpu_threads, large_products, pack_layers, update_threads


def test_large_products_stay_in_float32_and_leave_the_process_as_it_was():
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with large_products():
        error = left @ right - left.double() @ right.double()
    assert error.abs().max() < 1e-3  # bf16 would be off by 0.1
    assert torch.backends.mkldnn.matmul.fp32_precision == before


@pytest.mark.parametrize("groups", [1, 8])
def test_a_packed_convolution_follows_its_weights_however_they_change(groups):
    torch.manual_seed(0)
    layer = nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=groups).requires_grad_(False)
    pack_layers(layer)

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


@torch.no_grad()
def test_a_packed_linear_layer_follows_its_weights_and_takes_any_shape():
    torch.manual_seed(0)
    layer = nn.Linear(32, 48).requires_grad_(False)
    pack_layers(layer)
    for shape in [(1, 50, 32), (3, 7, 32), (1, 32)]:
        tokens = torch.randn(shape)
        torch.testing.assert_close(layer(tokens), functional.linear(tokens, layer.weight, layer.bias))
        layer.weight.mul_(2)


@pytest.mark.parametrize(("parameters", "batch", "threads"), [(10, 10, 1), (10**7, 10, 3), (10, 10**7, 3)])
def test_only_a_small_update_is_kept_to_one_thread(parameters, batch, threads):
    with cpu_threads(3):
        with update_threads([torch.empty(parameters)], [torch.empty(batch)]):
            assert torch.get_num_threads() == threads
        assert torch.get_num_threads() == 3
