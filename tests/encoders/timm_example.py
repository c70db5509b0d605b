"""An encoder of your own, registered with timm. Run this file in place of `robotstack`.

It is then `--encoder scratch:two_layers`, or with trained weights `--encoder timm:two_layers --weights FILE`.
"""

import sys
from typing import Any

from timm.models import register_model
from torch import Tensor, nn

from robotstack.cli.main import main


class TwoLayers(nn.Module):
    num_features = head_hidden_size = 16  # the length of a token, and of the pooled vector

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 16, 4, stride=4))

    def forward_features(self, pixels: Tensor) -> Tensor:
        """From normalised frames to a grid, batch x 16 x rows x columns."""
        return self.layers(pixels)

    def forward_head(self, grid: Tensor) -> Tensor:
        return grid.mean((2, 3))


@register_model
def two_layers(**options: Any) -> TwoLayers:
    return TwoLayers()


if __name__ == "__main__":
    sys.exit(main())
