"""A filtered frame is never quite a recorded one. This takes the difference out of its features."""

from torch import Tensor, nn, ones, zeros

_HIDDEN = 128


class Corrector(nn.Module):
    """For one camera. It treats each token alone, and at first changes nothing."""

    mean: Tensor
    spread: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of one frame's features."""
        super().__init__()
        self.register_buffer("mean", zeros(shape))
        self.register_buffer("spread", ones(shape[-1]))
        self.hidden = nn.Sequential(nn.Linear(shape[-1], _HIDDEN), nn.GELU())
        self.change = nn.Linear(_HIDDEN, shape[-1])
        for parameter in self.change.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, changed: Tensor) -> Tensor:
        """`changed` is 1 for each frame that the filter changed, and 0 for one that is to stay as it is."""
        change = self.spread * self.change(self.hidden((features - self.mean) / self.spread))
        return features + changed.reshape(-1, *[1] * self.mean.ndim) * change
