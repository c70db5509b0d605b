"""The policies' names and shapes. This module needs no torch, so that help is quick."""

from dataclasses import dataclass
from typing import Literal

from robotstack.core.errors import RobotstackError, require_at_least, require_between

MAX_WIDTH, MAX_LAYERS, MAX_CHUNK = 16_384, 64, 10_000
METHOD_TITLES = {"bc": "BC", "act": "ACT", "drqv2": "DrQ-v2", "rot": "ROT"}


@dataclass(frozen=True)
class ActConfig:
    """ACT's network and loss."""

    chunk: int = 100
    """Actions in one prediction."""
    width: int = 512
    """The transformers' width: a multiple of 4, and of the number of heads."""
    heads: int = 8
    """Attention heads."""
    feed_forward: int = 3200
    """The width inside each layer's MLP."""
    encoder_layers: int = 4
    """Layers that mix the image tokens with the joints and the latent."""
    decoder_layers: int = 1
    """The original builds 7, but reads the first one's output, so the other six do nothing."""
    cvae_layers: int = 4
    """Layers that infer the latent from the demonstrated actions, in training. 0 leaves the CVAE out."""
    latent: int = 32
    """The size of the latent."""
    dropout: float = 0.1
    """The share of activations dropped in training."""
    kl_weight: float = 10.0
    """The weight of the latent's KL divergence beside the actions' L1 error."""
    centre_tokens: bool = False
    """Take the training frames' mean off each image token, which leaves what varies in the scene."""
    place_tokens: bool = False
    """Add its place and its camera to each image token. The original gives places to attention alone."""

    def __post_init__(self) -> None:
        require_between(1, MAX_CHUNK, chunk=self.chunk)
        require_between(
            1,
            MAX_WIDTH,
            width=self.width,
            heads=self.heads,
            feed_forward=self.feed_forward,
            latent=self.latent,
        )
        require_between(1, MAX_LAYERS, encoder_layers=self.encoder_layers, decoder_layers=self.decoder_layers)
        require_between(0, MAX_LAYERS, cvae_layers=self.cvae_layers)
        require_between(0, 0.99, dropout=self.dropout)
        require_at_least(0, kl_weight=self.kl_weight)
        if self.width % 4 or self.width % self.heads:
            raise RobotstackError(f"width is {self.width}; give a multiple of 4 and of heads ({self.heads}).")


@dataclass(frozen=True)
class BcConfig:
    """The MLP of behaviour cloning."""

    hidden: tuple[int, ...] = (512, 256, 128)
    """The widths of the hidden layers."""
    norm: Literal["layer", "batch"] = "layer"
    """How the input is normalised."""
    activation: Literal["relu", "tanh"] = "relu"
    """What follows each hidden layer."""
    proprioception: bool = False
    """Whether the joint state is an input beside the image features."""
    squash: bool = True
    """End in tanh, and start orthogonal, as Hu does. Otherwise end linear and start small, as Burns does."""

    def __post_init__(self) -> None:
        require_between(0, MAX_LAYERS, **{"the number of hidden layers": len(self.hidden)})
        for width in self.hidden:
            require_between(1, MAX_WIDTH, hidden=width)


@dataclass(frozen=True)
class AgentConfig:
    """The actor of DrQ-v2 and ROT, and their critic."""

    trunk: int = 50
    """The width to which each network first projects the features."""
    hidden: int = 1024
    """The width of the two hidden layers that follow."""

    def __post_init__(self) -> None:
        require_between(1, MAX_WIDTH, trunk=self.trunk, hidden=self.hidden)
