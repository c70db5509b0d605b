"""Encoders as labs write them, and some that break the interface."""

import timm
import torch
from torch import nn

from robotstack import Encoder
from robotstack.encoders.catalogue import register_encoder


class Flattening(nn.Module):
    """Takes one size, flattens with `view`, and uses one layer under two names."""

    def __init__(self, pretrained=True):
        super().__init__()
        self.was_pretrained = pretrained
        self.conv, self.linear = nn.Conv2d(3, 4, 8, stride=8), nn.Linear(4 * 4 * 4, 6)
        self.same = self.linear

    def forward(self, pixels):
        return self.linear(self.conv(pixels).view(len(pixels), -1))


class Subclass(Encoder):
    def __init__(self):
        super().__init__(None, nn.Identity(), patch=None, class_token=False)
        self.conv = nn.Conv2d(3, 5, 8, stride=8)

    def _tokens(self, pixels):
        return self.conv(pixels).permute(0, 2, 3, 1)


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.vit = timm.create_model("test_vit", num_classes=0, dynamic_img_size=True)

    def forward(self, pixels):
        return self.vit.forward_features(pixels)


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


register_encoder("lab_vector", Flattening, input_size=32)
register_encoder("lab_subclass", Subclass, mean=(0, 0, 0), std=(1, 1, 1))
register_encoder("lab_vit", Vit, patch=16)
register_encoder("lab_pixels", lambda: nn.AvgPool2d(8), mean=(0.5, 0, 0), std=(0.5, 1, 2))

register_encoder("bad_argument", lambda width: nn.Identity())
register_encoder("bad_kind", lambda: "resnet")
register_encoder("bad_size", Flattening)
register_encoder("bad_tokens", Vit)
register_encoder("bad_output", lambda: Returns(lambda pixels: {"features": pixels}))
register_encoder("bad_width", nn.Flatten)
register_encoder("bad_values", lambda: Returns(lambda pixels: pixels * torch.nan))
register_encoder("bad_subclass", lambda: Encoder(None, nn.Identity(), patch=None, class_token=False))
