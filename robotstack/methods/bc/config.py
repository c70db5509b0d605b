"""This module holds behaviour cloning's settings and presets. It needs no torch, so that help is quick."""

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from robotstack.core.config import Bounded
from robotstack.core.messages import RobotstackError, require_between
from robotstack.training.config import MAX_LAYERS, STATE, ChunkLength, ImitationConfig, Switch, Width


@dataclass(frozen=True)
class BcModelConfig(Bounded):
    """These settings shape the MLP of behaviour cloning."""

    hidden: tuple[Width, ...] = (512, 256, 128)
    """The widths of the hidden layers."""
    norm: Literal["layer", "batch"] = "layer"
    """How the input is normalised."""
    activation: Literal["relu", "tanh"] = "relu"
    """What follows each hidden layer."""
    proprioception: bool = False
    """Whether the joint state is an input beside the image features."""
    squash: bool = True
    """End in tanh, and start orthogonal, as Hu does. Otherwise end linear and start small, as Burns does."""
    token_width: Width | None = None
    """Take the encoder's grid of tokens, each projected to this width. None takes its pooled vector."""
    chunk: ChunkLength = 1
    """Actions in one prediction."""
    absolute_error: Switch = False
    """True minimises the absolute error, in place of the squared."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(0, MAX_LAYERS, **{"the number of hidden layers": len(self.hidden)})


@dataclass(frozen=True, kw_only=True)
class BcTrainConfig(ImitationConfig):
    """Train an MLP on demonstrations, by behaviour cloning."""

    method = "bc"
    model: BcModelConfig = field(default_factory=BcModelConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model.norm == "batch" and self.batch_size < 2:
            raise RobotstackError("batch_size is 1, and batch normalisation needs at least 2.")

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings()
        if self.encoder == STATE:
            unused |= dict.fromkeys(("model.proprioception", "model.token_width"), "with a vision encoder")
        elif not self.model.token_width:
            unused["token_stride"] = "with --model.token-width"
        return unused


# Hu counts simulator steps even here, so the paper's 110,000 are half as many updates under action repeat.
_HU = BcTrainConfig(steps=55_000, batch_size=128, lr=1e-4, log_every=100)
_RECOMMENDED = BcTrainConfig(
    steps=1500,
    blur=2.5,
    token_stride=16,
    start_share=0.1,
    batch_size=64,
    schedule="cosine",
    weight_decay=0.01,
    log_every=100,
    model=BcModelConfig(
        (256, 256), norm="batch", proprioception=True, token_width=16, chunk=2, absolute_error=True
    ),
)
BC_PRESETS = {
    "recommended": _RECOMMENDED,
    "several_tasks": dataclasses.replace(_RECOMMENDED, steps=10_000),
    "hu": _HU,
    "hu_kitchen": dataclasses.replace(_HU, steps=110_000),
    "burns": BcTrainConfig(
        steps=20_000,
        batch_size=32,
        lr=1e-3,
        select_episodes=50,
        log_every=100,
        model=BcModelConfig((256, 256), norm="batch", activation="tanh", proprioception=True, squash=False),
    ),
    # Its policies see no joints, and have to place a grasp from the hand's camera alone.
    "recommended_robosuite": dataclasses.replace(
        _RECOMMENDED, steps=3000, input_size=(112, 112), shift_pixels=8, cached_views=6
    ),
}
