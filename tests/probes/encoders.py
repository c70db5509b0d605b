"""Encoders whose answers are known, since they only read pixels."""

import torch
from torch import nn
from torch.nn import functional

from robotstack.encoders.base import Encoder
from robotstack.encoders.config import EncoderConfig, Preprocessing
from robotstack.probes.features import FeatureExtractor


class Pixels(Encoder):
    """Its features are a function of the frame, as floats from 0 to 1, batch x 3 x height x width."""

    def __init__(self, function, width=3, patch=None):
        config = EncoderConfig("pixels", "pixels", Preprocessing((0, 0, 0), (1, 1, 1)))
        super().__init__(config, nn.Identity(), patch, class_token=True)
        self._pooled, self.pooled_dim = function, width

    def attention(self, images):
        """One head looks at what is red, and one at what is blue."""
        maps = functional.avg_pool2d(self.preprocess(images), self.patch)[:, [0, 2]].round() + 1e-9
        return maps / maps.sum((2, 3), keepdim=True)


def extractor(function=lambda pixels: pixels.mean((2, 3)), **options):
    return FeatureExtractor(Pixels(function, **options), "cpu")


def blind(pixels):
    return torch.ones(len(pixels), 3)
