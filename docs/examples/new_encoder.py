"""An encoder of your own. With ROBOTSTACK_PLUGINS set to this file, it is `--encoder two_layers`."""

from torch import Tensor, nn

import robotstack as rs


class TwoLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 16, 4, stride=4))

    def forward(self, pixels: Tensor) -> Tensor:
        """From normalised images, batch x 3 x height x width, to features, batch x 16 x rows x columns."""
        return self.layers(pixels)


rs.register_encoder(
    "two_layers", TwoLayers, title="Two convolutions", mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)
)
