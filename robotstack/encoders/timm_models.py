"""This module builds encoders on timm's architectures: the catalogue's rows, `timm:NAME` and `scratch`."""

import difflib
import sys
from dataclasses import replace
from typing import Any, Literal, Self

import timm
import torch
from einops import rearrange
from timm.models import PretrainedCfg, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from robotstack.core.messages import RobotstackError
from robotstack.encoders.base import Encoder
from robotstack.encoders.config import EncoderConfig
from robotstack.encoders.cpu_kernels import pack_layers

SEPARATOR = ","
"""The text between a PerCameraEncoder's architectures, in the config's `architecture`."""
MAX_BACKBONES = 16


def timm_record(name: str) -> PretrainedCfg:
    """Return timm's record of `architecture` or `architecture.tag`: its weights, size and normalisation."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        nearest = difflib.get_close_matches(architecture, timm.list_models(), n=3)
        hint = f" The nearest are {', '.join(nearest)}." if nearest else ""
        raise RobotstackError(
            f"timm {timm.__version__} has no architecture {architecture!r}.{hint} "
            "Choose one of timm.list_models(), or upgrade timm."
        )
    try:
        return timm.models.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        tagged = ", ".join(timm.list_pretrained(f"{architecture}.*")) or architecture
        raise RobotstackError(
            f"timm has no weights {tag!r} for {architecture}. Choose from: {tagged}."
        ) from error


def is_vit(name: str) -> bool:
    """Return whether this is a plain ViT, which takes any whole number of patches."""
    module = timm.models.model_entrypoint(name.partition(".")[0]).__module__
    return module.removeprefix("timm.models.") in ("vision_transformer", "deit", "eva")


class TimmEncoder(Encoder):
    backbone: Any

    def __init__(self, config: EncoderConfig) -> None:
        timm_record(config.architecture)  # also keeps out timm's `hf-hub:` names, which would download
        vit = is_vit(config.architecture)
        arguments = {"num_heads": config.heads, "global_pool": config.pool, "dynamic_img_size": vit or None}
        model = timm.create_model(config.architecture, num_classes=config.projection, **arguments)
        patch = tuple(model.patch_embed.patch_size) if vit else None
        if patch and config.position_grid:
            model.set_input_size(img_size=tuple(config.position_grid * side for side in patch))
        pack_layers(model)
        super().__init__(config, model, patch, class_token=getattr(model, "cls_token", None) is not None)
        self.pooled_dim = config.projection or model.head_hidden_size

    def configure(self, config: EncoderConfig) -> None:
        super().configure(config)
        model, stride = self.backbone, config.token_stride
        stages = model.feature_info if stride and hasattr(model, "forward_intermediates") else []
        coarse = sum(stage["reduction"] > stride for stage in stages)
        self._skipped_stages = coarse if coarse < len(stages) else 0
        self.token_dim = stages[-1 - coarse]["num_chs"] if self._skipped_stages else model.num_features

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return tensors in the authors' layout as timm converts them, if it has a converter."""
        entrypoint = timm.models.model_entrypoint(self.config.architecture.partition(".")[0])
        convert = getattr(sys.modules[entrypoint.__module__], "checkpoint_filter_fn", None)
        return convert(tensors, self.backbone) if convert else tensors

    def _pooled(self, pixels: Tensor) -> Tensor:
        return self.backbone.forward_head(self._features(pixels))

    def _tokens(self, pixels: Tensor) -> Tensor:
        if self._skipped_stages:
            [features] = self.backbone.forward_intermediates(
                pixels, indices=[-1 - self._skipped_stages], stop_early=True, intermediates_only=True
            )
            return self._as_grid(features, pixels)
        features = self._features(pixels)
        channels_last = features.ndim == 4 and getattr(self.backbone, "output_fmt", None) == "NHWC"
        return features if channels_last else self._as_grid(features, pixels)

    def _features(self, pixels: Tensor) -> Tensor:
        model = self.backbone
        if type(model) is not VisionTransformer or model.pos_embed is None:
            return model.forward_features(pixels)
        # timm's own forward always antialiases the positions, which changes DINOv2's features.
        patches = model.patch_embed(pixels)  # batch x rows x columns x width
        first_patch = 0 if model.no_embed_class else model.num_prefix_tokens
        positions = self._resampled(model.pos_embed[:, first_patch:], patches.shape[1:3])
        sequence = patches.flatten(1, 2) + positions
        if model.num_prefix_tokens:
            tokens = [token for token in (model.cls_token, model.reg_token) if token is not None]
            leading = torch.cat(tokens, 1)
            if first_patch:
                leading = leading + model.pos_embed[:, :first_patch]
            sequence = torch.cat([leading.expand(len(sequence), -1, -1), sequence], 1)
        return model.norm(model.blocks(model.norm_pre(sequence)))

    def _resampled(self, positions: Tensor, new: tuple[int, ...]) -> Tensor:
        """Resample the positions, 1 x (rows * columns) x width, bicubically to a new grid.

        It is done as two small matrix products, since torch's bicubic kernel is slow over hundreds of
        channels, and its gradient on a GPU is not deterministic.
        """
        old, antialias = self.backbone.patch_embed.grid_size, self.config.antialias_positions
        if old == tuple(new):
            return positions

        def matrix(before: int, after: int) -> Tensor:
            eye = torch.eye(before, device=positions.device)[None, None]
            return functional.interpolate(eye, (after, before), mode="bicubic", antialias=antialias)[0, 0]

        with torch.autocast(positions.device.type, enabled=False):
            grid = matrix(old[0], new[0]) @ rearrange(positions.float(), "1 (h w) c -> h (w c)", h=old[0])
            grid = matrix(old[1], new[1]) @ rearrange(grid, "h (w c) -> h w c", w=old[1])
            return rearrange(grid, "h w c -> 1 (h w) c").to(positions.dtype)


class PerCameraEncoder(Encoder):
    """This encoder has a backbone for each camera, as ACT++ and Mobile ALOHA train them.

    A batch holds all of the first camera's frames, then the second's, and so on.
    """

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
