import torch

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
