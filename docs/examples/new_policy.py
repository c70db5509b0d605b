"""A policy of your own: one linear layer that predicts a chunk. Run it with a dataset and a run's folder."""

import sys
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import robotstack as rs
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import ImitationConfig
from robotstack.training.recipes import make_config, register_method, train


@dataclass(frozen=True)
class LinearConfig:
    chunk: int = 4


@dataclass(frozen=True, kw_only=True)
class LinearTraining(ImitationConfig):
    method = "linear"
    model: LinearConfig = field(default_factory=LinearConfig)


class Linear(ImitationPolicy):
    method = "linear"
    config_type = LinearConfig

    def __init__(self, config: LinearConfig, info: PolicyInfo, encoder: rs.Encoder | None) -> None:
        super().__init__(config, info, encoder)
        self.chunk = config.chunk
        inputs = self.vector_size + (len(info.cameras) * encoder.pooled_dim if encoder else 0)
        self.layer = nn.Linear(inputs, self.chunk * len(info.action_names))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Normalised actions, batch x chunk x actions."""
        return self.layer(torch.cat([*self.see(batch), self.vector(batch)], 1)).unflatten(1, (self.chunk, -1))

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        errors = (self(batch) - self.targets(batch)).square().mean(2)
        return {"loss": (errors * ~batch["padded"]).mean()}


register_method(Linear, LinearTraining(encoder="scratch:test_resnet", steps=200, lr=0.01))

if __name__ == "__main__":
    run = train(make_config("linear", data=sys.argv[1], out=sys.argv[2]))
    episode = rs.open_dataset(sys.argv[1])[0]
    seen = rs.Observation(episode.qpos[0], {camera: episode.image(camera, 0) for camera in episode.cameras})
    print(rs.load_policy(run).predict(seen).tolist())
