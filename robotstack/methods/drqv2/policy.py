"""These are DrQ-v2's networks. The actor alone is the policy; the critic belongs to the training."""

import torch
from torch import Tensor, nn

from robotstack.encoders.base import Encoder
from robotstack.methods.drqv2.config import AgentConfig
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import Policy
from robotstack.policies.info import PolicyInfo

_LEAST_SPREAD = 0.01  # keeps an input that has hardly varied from turning a small change into a leap


class Standardiser(nn.Module):
    """Without it, two moments of a task differ by a small change on a large constant."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.zeros(()))
        self.mean: Tensor = nn.Buffer(torch.zeros(size))
        self.variance: Tensor = nn.Buffer(torch.ones(size))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * (self.variance + _LEAST_SPREAD**2).rsqrt()

    @torch.no_grad()
    def include(self, rows: Tensor) -> None:
        """Apply Chan's update in place, so that a CUDA graph sees it. `rows` is count x size."""
        variance, mean = torch.var_mean(rows.float(), 0, correction=0)
        self.count += len(rows)
        share = len(rows) / self.count
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)


class Agent(Policy):
    """It acts with the mean action. Noise is the training's."""

    method = "drqv2"
    config_type = AgentConfig
    deterministic = True
    config: AgentConfig

    def __init__(self, config: AgentConfig, info: PolicyInfo, encoder: Encoder | None) -> None:
        super().__init__(config, info, encoder)
        self.inputs = self.vector_size + (len(info.cameras) * encoder.pooled_dim if encoder else 0)
        self.standardiser = Standardiser(self.inputs) if config.standardise else None
        self.actor = nn.Sequential(
            _trunk(self.inputs, config), _head(config.trunk, config, len(info.action_names)), nn.Tanh()
        )

    def embed(self, batch: Batch) -> Tensor:
        """Return what actor and critic take: float32, batch x inputs."""
        values = self.joined(batch)
        return self.standardiser(values) if self.standardiser else values

    def joined(self, batch: Batch) -> Tensor:
        """Return the cameras' features, the joints and the state, before any standardising."""
        with self.accelerator.autocast():
            return torch.cat([*self.see(batch), self.vector(batch)], 1).float()

    def forward(self, batch: Batch) -> Tensor:
        features = self.embed(batch)
        with torch.autocast(features.device.type, enabled=False):  # as it is trained
            return self.actor(features)[:, None]


class Critic(nn.Module):
    """The critic gives two estimates of Q on one trunk."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        config = agent.config
        self.trunk = _trunk(agent.inputs, config)
        inputs = config.trunk + len(agent.info.action_names)
        self.heads = nn.ModuleList(_head(inputs, config, 1, config.critic_norm) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return batch x 2."""
        joined = torch.cat([self.trunk(features), actions], 1)
        return torch.cat([head(joined) for head in self.heads], 1)


def _trunk(inputs: int, config: AgentConfig) -> nn.Module:
    return nn.Sequential(_linear(inputs, config.trunk), nn.LayerNorm(config.trunk), nn.Tanh())


def _head(inputs: int, config: AgentConfig, outputs: int, norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (inputs, config.hidden):
        layers.append(_linear(width, config.hidden))
        if norm:
            layers.append(nn.LayerNorm(config.hidden))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers, _linear(config.hidden, outputs))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
