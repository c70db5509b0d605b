"""A policy of your own, as a plug-in: an MLP that samples one action from a Gaussian.

export ROBOTSTACK_PLUGINS=docs/examples/new_policy.py
robotstack train gaussian --data data/drawer --out runs/gaussian
robotstack eval runs/gaussian --episodes 20 --out evals/gaussian
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import robotstack as rs
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import ImitationConfig


@dataclass(frozen=True)
class GaussianConfig:
    """The network. Each field becomes a flag, such as --model.hidden, and is stored in checkpoints."""

    hidden: int = 64
    """The width of the hidden layer."""
    min_std: float = 0.02
    """The least spread of an action, as a share of that of the demonstrations."""


@dataclass(frozen=True, kw_only=True)
class GaussianTraining(ImitationConfig):
    method = "gaussian"
    model: GaussianConfig = field(default_factory=GaussianConfig)


class Gaussian(ImitationPolicy):
    method = "gaussian"
    config_type = GaussianConfig

    def __init__(self, config: GaussianConfig, info: PolicyInfo, encoder: rs.Encoder | None) -> None:
        super().__init__(config, info, encoder)  # `encoder` is None under --encoder state
        inputs = self.vector_size + (len(info.cameras) * encoder.pooled_dim if encoder else 0)
        self.mlp = nn.Sequential(
            nn.Linear(inputs, config.hidden), nn.ReLU(), nn.Linear(config.hidden, 2 * len(info.action_names))
        )

    def mean_and_std(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Of the normalised action. Each is batch x 1 x actions, since a chunk has one step."""
        inputs = torch.cat([*self.see(batch), self.vector(batch)], 1)  # image features, then joints
        mean, spread = self.mlp(inputs).float()[:, None].chunk(2, dim=2)
        return mean, nn.functional.softplus(spread) + self.config.min_std

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """What `predict` calls. Sample with torch, which an evaluation seeds for each prediction."""
        mean, std = self.mean_and_std(batch)
        return mean + std * torch.randn_like(mean)

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Training minimises `loss`, here the negative log-likelihood, and logs every entry."""
        mean, std = self.mean_and_std(batch)
        errors = (self.targets(batch) - mean) / std
        return {"loss": (errors.square() / 2 + std.log()).mean(), "std": std.mean()}


rs.register_method(
    Gaussian,
    GaussianTraining(steps=2000, batch_size=64, schedule="cosine"),
    title="Gaussian BC",
    summary="Train a Gaussian MLP on demonstrations",
)
