"""This module holds the flow policy's settings and presets. It needs no torch, so that help is quick."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from robotstack.core.config import Between, Bounded
from robotstack.methods.act.config import ActModelConfig
from robotstack.training.config import MAX_CHUNK, ChunkLength, Decay, ImitationConfig, Layers


@dataclass(frozen=True)
class FlowModelConfig(Bounded):
    """These settings shape the flow policy's network, loss and sampler."""

    chunk: ChunkLength | None = 100
    """Actions in one prediction. None is two seconds of joint targets, or five displacements."""
    steps_per_token: Annotated[int, Between(0, MAX_CHUNK)] = 1
    """Predict only every so many steps, and join those by lines. 0 is a twentieth of the chunk."""
    width: int = 512
    """The transformer's width: a multiple of 4, and of the number of heads."""
    heads: int = 8
    """Attention heads."""
    feed_forward: int = 2048
    """The width inside each layer's MLP."""
    encoder_layers: int = 4
    """Layers that mix the image tokens with the joints, once for each chunk."""
    decoder_layers: Layers = 6
    """Layers that denoise the chunk, once for each Euler step."""
    dropout: float = 0.1
    """The share of activations dropped in training."""
    noise_draws: Annotated[int, Between(1, 100)] = 4
    """Noisy copies of each training sample. They share the work on the observation."""
    euler_steps: Annotated[int, Between(1, 100)] = 10
    """Steps from noise to a chunk."""
    max_committed: Annotated[int, Between(0, MAX_CHUNK)] = 25
    """The most committed actions that it learns to continue, up to half a chunk. 0 learns none."""
    ema_decay: Decay = 0.999
    """The most that the moving average of the weights keeps of itself in an update. 0 averages nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.layers  # checks their sizes

    @property
    def layers(self) -> ActModelConfig:
        """The network is built of ACT's layers, so the two methods differ only in how they model actions."""
        return ActModelConfig(
            width=self.width,
            heads=self.heads,
            feed_forward=self.feed_forward,
            encoder_layers=self.encoder_layers,
            dropout=self.dropout,
            centre_tokens=True,
            place_tokens=True,
        )


@dataclass(frozen=True, kw_only=True)
class FlowTrainConfig(ImitationConfig):
    """Train a flow-matching transformer on demonstrations."""

    method = "flow"
    model: FlowModelConfig = field(default_factory=FlowModelConfig)

    def unused_settings(self) -> dict[str, str]:
        own = "for other methods, since this one has --model.ema-decay"
        return super().unused_settings() | {"ema_decay": own}

    @property
    def checkpoint_bytes(self) -> float:
        model = self.model
        attentions = model.encoder_layers + 2 * model.decoder_layers
        mlps = model.encoder_layers + model.decoder_layers
        parameters = model.width * (4 * attentions * model.width + 2 * mlps * model.feed_forward)
        return max(super().checkpoint_bytes, 4 * 4 * parameters)  # float32, its average and Adam's moments


_SMALL = FlowTrainConfig(
    steps=2600,
    blur=2.5,
    start_share=0.1,
    schedule="cosine",
    weight_decay=1e-4,
    clip_norm=1.0,
    validation=0.04,
    model=FlowModelConfig(
        steps_per_token=5,
        width=128,
        heads=4,
        feed_forward=256,
        encoder_layers=2,
        decoder_layers=2,
        dropout=0.0,
        ema_decay=0.99,
    ),
)
FLOW_PRESETS = {
    "recommended": replace(
        _SMALL,
        max_frames=4000,
        relative_actions=None,
        joint_noise=0.12,
        shared_scale=True,
        even_pace=True,
        model=replace(_SMALL.model, chunk=None, steps_per_token=0),
    ),
    "small": _SMALL,
    "full": FlowTrainConfig(
        finetune=True,
        steps=50_000,
        batch_size=32,
        lr=1e-4,
        start_share=0.05,
        schedule="cosine",
        weight_decay=1e-4,
        clip_norm=1.0,
        validation=0.04,
        validate_every=2500,
    ),
}
