"""This is behaviour cloning with an MLP on pooled features, in Hu's recipe or Burns's."""

import math
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.encoders.base import Encoder
from robotstack.encoders.cpu_kernels import large_products
from robotstack.methods.bc.config import BcModelConfig
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo

_TANH_RANGE = 0.9  # how far into tanh's range the demonstrations go, where their actions have units


class Bc(ImitationPolicy):
    method = "bc"
    config_type = BcModelConfig
    deterministic = True
    config: BcModelConfig

    def __init__(self, config: BcModelConfig, info: PolicyInfo, encoder: Encoder | None) -> None:
        super().__init__(config, info, encoder)
        self.chunk = config.chunk
        self.projection: nn.Linear | None = None
        inputs = self.vector_size
        if encoder and config.token_width:
            self.feature = "tokens"  # type: ignore[misc]
            self.projection = nn.Linear(encoder.token_dim, config.token_width, bias=False)
            tokens = sum(math.prod(encoder.grid(size)) for size in info.cameras.values())
            inputs += config.token_width * tokens
        elif encoder:
            inputs += len(info.cameras) * encoder.pooled_dim
        self.norm = nn.LayerNorm(inputs) if config.norm == "layer" else nn.BatchNorm1d(inputs)
        widths = (inputs, *config.hidden, self.chunk * len(info.action_names))
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        if config.squash:
            for name, parameter in self.layers.named_parameters():
                (nn.init.orthogonal_ if name.endswith("weight") else nn.init.zeros_)(parameter)
        else:
            for parameter in self.layers[-1].parameters():
                parameter.detach().mul_(0.01)

    def forward(self, batch: Batch) -> Tensor:
        features, vector = self.see(batch), self.vector(batch)
        with torch.autocast(vector.device.type, enabled=False):  # too small a network to gain from bf16
            if self.projection:
                features = [self.projection(grid.float()).flatten(1) for grid in features]
            values = self.norm(torch.cat([*features, vector], 1).float())
            for layer in self.layers[:-1]:
                values = layer(values).relu() if self.config.activation == "relu" else layer(values).tanh()
            actions = self.layers[-1](values).unflatten(1, (self.chunk, -1))
        return actions.tanh() if self.config.squash else actions

    def losses(self, batch: Batch) -> Batch:
        """Past an episode's end, a chunk's target is the last action."""
        errors = self(batch) - self.targets(batch)
        # Hu's Gaussian likelihood is a constant multiple of the squared error, which Adam does not notice.
        return {"loss": (errors.abs() if self.config.absolute_error else errors.square()).mean()}

    def fit_scales(self, qpos: np.ndarray, state: np.ndarray, actions: np.ndarray) -> None:
        """Actions in -1..1 stay as they are, as in both papers. Others are mapped into that range."""
        super().fit_scales(qpos, state, actions)
        low, high = actions.min(0), actions.max(0)
        absolute = self.info.signature.actions.kind == "absolute"
        if absolute or np.abs(actions).max() > 1:
            self.set_scale("action", (high + low) / 2, ((high - low) / 2 / _TANH_RANGE).clip(min=0.01))
        else:
            self.set_scale("action", np.zeros_like(low), np.ones_like(low))

    def training_kernels(self) -> AbstractContextManager[None]:
        return large_products()

    def output_layer(self) -> nn.Linear | None:
        return None if self.config.squash or self.chunk > 1 else cast(nn.Linear, self.layers[-1])
