"""DrQ-v2's own encoder: four small convolutions, whose whole output is the feature."""

from einops import rearrange
from torch import Tensor, nn

from robotstack.encoders.base import Encoder
from robotstack.encoders.config import EncoderConfig

SIDE = 84  # pixels
_CHANNELS, _GRID = 32, 35


class ConvNet(Encoder):
    def __init__(self, config: EncoderConfig) -> None:
        layers = nn.Sequential()
        for inputs, stride in ((3, 2), (_CHANNELS, 1), (_CHANNELS, 1), (_CHANNELS, 1)):
            convolution = nn.Conv2d(inputs, _CHANNELS, 3, stride)
            nn.init.orthogonal_(convolution.weight, nn.init.calculate_gain("relu"))
            nn.init.zeros_(convolution.get_parameter("bias"))
            layers.extend([convolution, nn.ReLU()])
        super().__init__(config, layers, patch=None, class_token=False)
        self.token_dim, self.pooled_dim = _CHANNELS, _CHANNELS * _GRID**2

    def _pooled(self, pixels: Tensor) -> Tensor:
        return self._tokens(pixels).flatten(1)

    def _tokens(self, pixels: Tensor) -> Tensor:
        return rearrange(self.backbone(pixels), "b c h w -> b h w c")
