"""Behaviour cloning with an MLP on pooled features, in Hu's recipe or Burns's."""

from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.encoders.base import Encoder
from robotstack.methods.bc.config import BcConfig
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.info import PolicyInfo

_TANH_RANGE = 0.9  # how far into tanh's range the demonstrations go, where their actions have units


class Bc(ImitationPolicy):
    method = "bc"
    config_type = BcConfig
    deterministic = True
    config: BcConfig

    def __init__(self, config: BcConfig, info: PolicyInfo, encoder: Encoder | None) -> None:
        super().__init__(config, info, encoder)
        inputs = self.vector_size + (len(info.cameras) * encoder.pooled_dim if encoder else 0)
        self.norm = nn.LayerNorm(inputs) if config.norm == "layer" else nn.BatchNorm1d(inputs)
        widths = (inputs, *config.hidden, len(info.action_names))
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self._initialise()

    def forward(self, batch: Batch) -> Tensor:
        values = torch.cat([*self.see(batch), self.vector(batch)], 1)
        with torch.autocast(values.device.type, enabled=False):  # too small a network to gain from bf16
            values = self.norm(values.float())
            for layer in self.layers[:-1]:
                values = layer(values).relu() if self.config.activation == "relu" else layer(values).tanh()
            actions = self.layers[-1](values)[:, None]
        return actions.tanh() if self.config.squash else actions

    def losses(self, batch: Batch) -> Batch:
        # Hu's Gaussian likelihood is a constant multiple of this, which Adam does not notice.
        return {"loss": (self(batch) - self.targets(batch)).square().mean()}

    def fit_scales(self, qpos: np.ndarray, state: np.ndarray, actions: np.ndarray) -> None:
        """Actions in -1..1 stay as they are, as in both papers. Others are mapped into that range."""
        super().fit_scales(qpos, state, actions)
        low, high = actions.min(0), actions.max(0)
        absolute = self.info.spec is None or self.info.spec.absolute_actions
        if absolute or np.abs(actions).max() > 1:
            self.set_scale("action", (high + low) / 2, ((high - low) / 2 / _TANH_RANGE).clip(min=0.01))
        else:
            self.set_scale("action", np.zeros_like(low), np.ones_like(low))

    def output_layer(self) -> nn.Linear | None:
        return None if self.config.squash else cast(nn.Linear, self.layers[-1])

    @torch.no_grad()
    def _initialise(self) -> None:
        if self.config.squash:
            for name, parameter in self.layers.named_parameters():
                (nn.init.orthogonal_ if name.endswith("weight") else nn.init.zeros_)(parameter)
        else:
            for parameter in self.layers[-1].parameters():
                parameter.mul_(0.01)
