"""Adam's state as named tensors, which safetensors can store."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from robotstack.core.errors import RobotstackError

_MOMENTS = ("exp_avg", "exp_avg_sq")


def optimiser_tensors(
    optimiser: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter]
) -> dict[str, Tensor]:
    return {
        f"{name}.{key}": value
        for name, parameter in parameters.items()
        for key, value in optimiser.state.get(parameter, {}).items()
    }


def load_optimiser(
    optimiser: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter], tensors: Mapping[str, Tensor]
) -> None:
    for name, parameter in parameters.items():
        try:
            # The fused kernel walks memory in order, so a moment needs its parameter's strides.
            state = {key: torch.empty_like(parameter).copy_(tensors[f"{name}.{key}"]) for key in _MOMENTS}
            optimiser.state[parameter] = state | {
                "step": tensors[f"{name}.step"].to(parameter.device, copy=True)
            }
        except (KeyError, RuntimeError) as error:
            raise RobotstackError(
                f"The last checkpoint lacks the optimiser's state for {name}. Restore it, or start a new run."
            ) from error
