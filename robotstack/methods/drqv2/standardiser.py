"""This module standardises each input of a network, over all the rows that it has been shown."""

import torch
from torch import Tensor, nn

_LEAST_SPREAD = 0.01  # keeps an input that has hardly varied from turning a small change into a leap


class Standardiser(nn.Module):
    """Without it, two moments of a task differ by a small change on a large constant."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * (self.variance + _LEAST_SPREAD**2).rsqrt()

    @torch.no_grad()
    def include(self, rows: Tensor) -> None:
        """Apply Chan's update in place, so that a CUDA graph sees it. `rows` is count x size."""
        variance, mean = torch.var_mean(rows.float(), 0, correction=0)
        self.count += len(rows)
        share = len(rows) / self.count
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)
