"""This module keeps a moving average of a policy's weights, which is what gets validated and saved."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robotstack.core.errors import RobotstackError

_PREFIX = "unaveraged."


class WeightAverage:
    """With no `decay` it holds nothing, and leaves the policy alone."""

    def __init__(self, policy: nn.Module, decay: float | None) -> None:
        self._decay = decay or 0.0
        self._weights = {
            name: each for name, each in policy.named_parameters() if decay and each.requires_grad
        }
        self._averages = [weight.detach().clone() for weight in self._weights.values()]

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Call after the update `step`, from 1. Diffusion Policy's warm-up forgets the initial weights."""
        if self._weights:
            torch._foreach_lerp_(
                self._averages, list(self._weights.values()), max(1 - self._decay, step**-0.75)
            )

    @contextmanager
    def applied(self) -> Iterator[dict[str, Tensor]]:
        """Meanwhile the policy has the averages. Yields its own weights, which `resume` takes back."""
        own = {_PREFIX + name: weight.detach().clone() for name, weight in self._weights.items()}
        for weight, average in zip(self._weights.values(), self._averages, strict=True):
            weight.detach().copy_(average)
        try:
            yield own
        finally:
            self.resume(own)

    def resume(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            if _PREFIX + name not in tensors:
                raise RobotstackError(
                    f"The last checkpoint lacks the unaveraged {name}. Restore it, or start a new run."
                )
            weight.detach().copy_(tensors[_PREFIX + name])
