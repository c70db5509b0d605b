"""A separate backbone for each camera, as ACT++ and Mobile ALOHA train them."""

from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from robotstack.core.errors import RobotstackError
from robotstack.encoders.base import Encoder
from robotstack.encoders.config import EncoderConfig
from robotstack.encoders.timm_models import TimmEncoder

SEPARATOR = ","
"""Between the backbones' architectures, in the config's `architecture`."""
MAX_BACKBONES = 16


class PerCameraEncoder(Encoder):
    """A batch holds all of the first camera's frames, then the second's, and so on, as in `Policy.see`."""

    backbone: Any

    def __init__(self, config: EncoderConfig) -> None:
        architectures = config.architecture.split(SEPARATOR)
        if len(architectures) > MAX_BACKBONES:
            raise RobotstackError(f"{config.name} has over {MAX_BACKBONES} backbones, which is the limit.")
        members = [TimmEncoder(replace(config, architecture=name)) for name in architectures]
        super().__init__(config, nn.ModuleList(members), patch=None, class_token=False)
        self.token_dim = self.pooled_dim = members[0].token_dim

    def grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        return self.backbone[0].grid(image_size)

    def set_trainable(self, trainable: bool, feature: Literal["tokens", "pooled"] = "tokens") -> Self:
        for member in self.backbone:
            member.set_trainable(trainable, feature)
        return self

    def _tokens(self, pixels: Tensor) -> Tensor:
        cameras = len(self.backbone)
        if len(pixels) % cameras:
            raise RobotstackError(
                f"This encoder has a backbone for each of {cameras} cameras, and got {len(pixels)} frames. "
                "Give as many frames of each camera, one camera after another."
            )
        parts = zip(self.backbone, pixels.chunk(cameras), strict=True)
        return torch.cat([member._tokens(frames) for member, frames in parts])
