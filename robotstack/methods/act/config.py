"""This module holds ACT's settings and presets. It needs no torch, so that help is quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import tyro

from robotstack.core.config import Between, Bounded, NonNegative
from robotstack.core.messages import RobotstackError
from robotstack.training.config import (
    MAX_CHUNK,
    MAX_LAYERS,
    STATE,
    ChunkLength,
    ImitationConfig,
    Layers,
    Width,
)

_TRANSFORMER_SETTINGS = (
    *("heads", "feed_forward", "encoder_layers", "decoder_layers", "cvae_layers", "latent", "dropout"),
    *("kl_weight", "centre_tokens", "place_tokens"),
)


@dataclass(frozen=True)
class ActModelConfig(Bounded):
    """These settings shape ACT's network and loss."""

    chunk: ChunkLength | None = 100
    """Actions in one prediction. None is two seconds of joint targets, or five displacements."""
    width: Width = 512
    """The transformers' width: a multiple of 4, and of the number of heads."""
    heads: Width = 8
    """Attention heads."""
    feed_forward: Width = 3200
    """The width inside each layer's MLP."""
    encoder_layers: Layers = 4
    """Layers that mix the image tokens with the joints and the latent."""
    decoder_layers: Layers = 1
    """The original builds 7, but reads the first one's output, so the other six do nothing."""
    cvae_layers: Annotated[int, Between(0, MAX_LAYERS)] = 4
    """Layers that infer the latent from the demonstrated actions, in training. 0 leaves the CVAE out."""
    latent: Width = 32
    """The size of the latent."""
    dropout: Annotated[float, Between(0, 0.99)] = 0.1
    """The share of activations dropped in training."""
    kl_weight: NonNegative = 10.0
    """The weight of the latent's KL divergence beside the actions' L1 error."""
    centre_tokens: bool = False
    """Take the training frames' mean off each image token, which leaves what varies in the scene."""
    place_tokens: bool = False
    """Add its place and its camera to each image token. The original gives places to attention alone."""
    steps_per_token: Annotated[int, Between(0, MAX_CHUNK)] = 1
    """Predict only every so many steps, and join those by straight lines. 0 is a tenth of the chunk."""
    mlp: bool = False
    """Predict with an MLP of twice the width, in place of the transformer."""
    keypoints: Annotated[int, Between(0, 16)] = 0
    """Look for up to so many objects in each camera. The MLP then sees only their places in it.
    With several tasks it looks for three times as many, and the sentence chooses so many of them."""
    looks: Annotated[int, Between(0, 2), tyro.conf.Suppress] = 0
    """Training sets this: 1 if generated frames teach the keypoints, and 2 if there are real ones too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 4 or self.width % self.heads:
            raise RobotstackError(f"width is {self.width}; give a multiple of 4 and of heads ({self.heads}).")


@dataclass(frozen=True, kw_only=True)
class ActTrainConfig(ImitationConfig):
    """Train ACT on demonstrations."""

    method = "act"
    mixup: Annotated[float, Between(0, 1)] = 0.0
    """Move each sample up to this share of the way to, or from, a like moment of another episode."""
    model: ActModelConfig = field(default_factory=ActModelConfig)

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings()
        if not self.model.cvae_layers:
            unused |= dict.fromkeys(("model.latent", "model.kl_weight"), "with --model.cvae-layers")
        if self.encoder == STATE:
            unused |= dict.fromkeys(("model.centre_tokens", "model.place_tokens"), "with a vision encoder")
        if self.model.mlp:
            unused |= {f"model.{name}": "with --preset transformer" for name in _TRANSFORMER_SETTINGS}
        else:
            unused["mixup"] = "with --model.mlp"
        if self.encoder == STATE or self.finetune or not self.model.mlp:
            unused["model.keypoints"] = "with --model.mlp and a frozen vision encoder"
        return unused

    @property
    def checkpoint_bytes(self) -> float:
        model = self.model
        layers = model.encoder_layers + model.decoder_layers + model.cvae_layers
        parameters = layers * model.width * (4 * model.width + 2 * model.feed_forward)
        return max(super().checkpoint_bytes, 3 * 4 * parameters)  # float32, with Adam's two moments


_SMALL = ActTrainConfig(
    blur=2.5,
    start_share=0.1,
    schedule="cosine",
    weight_decay=1e-4,
    clip_norm=10.0,
    validation=0.04,
    model=ActModelConfig(
        width=128,
        heads=4,
        feed_forward=256,
        encoder_layers=2,
        cvae_layers=1,
        dropout=0.0,
        centre_tokens=True,
        place_tokens=True,
    ),
)
_TRANSFORMER = replace(
    _SMALL,
    max_frames=4000,
    relative_actions=None,
    horizon_share=0.5,
    shared_scale=True,
    joint_noise=0.12,
    even_pace=True,
    model=replace(_SMALL.model, chunk=None, steps_per_token=0),
)
_RECOMMENDED = replace(
    _TRANSFORMER,
    batch_size=64,
    blur=1.0,
    token_stride=8,
    max_side=320,
    mixup=0.5,
    model=replace(_TRANSFORMER.model, mlp=True, keypoints=4),
)
ACT_PRESETS = {
    "recommended": _RECOMMENDED,
    # Objects that may lie anywhere take a closer fit, and too long a way for mixup's straight lines.
    "several_tasks": replace(
        _RECOMMENDED,
        steps=12_000,
        lr=4e-3,
        mixup=0.0,
        joint_noise=0.06,
        hold_at_end=True,
        log_every=100,
        validate_every=2000,
    ),
    # Hundreds of starts repay more updates. A policy that drifts once it has finished undoes a tight fit.
    "generated": replace(_RECOMMENDED, steps=9000, hold_at_end=True, log_every=100, validate_every=1500),
    "transformer": _TRANSFORMER,
    "small": _SMALL,
    "fast": replace(
        _SMALL,
        steps=1500,
        start_share=0.2,
        model=replace(_SMALL.model, cvae_layers=0, steps_per_token=10),
    ),
    # The original's 2,000 "epochs" each take one sample from each of 40 episodes: 5 updates.
    "published": ActTrainConfig(
        finetune=True, steps=10_000, batch_size=8, lr=1e-5, weight_decay=1e-4, validation=0.2
    ),
}


def choose_preset(settings: Mapping[str, Any]) -> str:
    """Whoever fine-tunes the encoder, or shapes the transformer, gets a transformer."""
    model = settings.get("model")
    shaped = isinstance(model, Mapping) and not model.keys().isdisjoint(_TRANSFORMER_SETTINGS)
    return "transformer" if shaped or settings.get("finetune") else "recommended"
