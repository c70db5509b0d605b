"""Hu's linear probe (appendix D.2) measures how much of the simulator's state the features hold."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from robotstack.data.episode import Episode
from robotstack.probes.config import NotApplicable, ProbeResult, StateProbe
from robotstack.probes.features import EpisodeFeatures, FeatureExtractor, sample_timesteps, values_at

_KITCHEN_GOAL = slice(24, 39)  # constant; without it the state has Hu's 57 numbers
_RATE, _BATCH, _WARM_UP = 0.02, 16, 0.1


def state(config: StateProbe, extractor: FeatureExtractor) -> ProbeResult:
    data = EpisodeFeatures(config, extractor)
    split = len(data.episodes) * 4 // 5
    parts = sample_timesteps(data.episodes[:split]), sample_timesteps(data.episodes[split:])
    targets, held_out = (torch.tensor(values_at(part, _target), dtype=torch.float32) for part in parts)
    features, queries = (torch.from_numpy(data.features(part)) for part in parts)
    loss = functional.mse_loss(regress(features, targets, config.epochs)(queries), held_out)
    baseline = (held_out - targets.mean(0)).square().mean()
    return ProbeResult({"loss": loss.item(), "loss_of_the_mean": baseline.item()})


def regress(features: Tensor, targets: Tensor, epochs: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(features.shape[1]), nn.Linear(features.shape[1], targets.shape[1]))
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(targets)).split(_BATCH)]
    optimiser, rising = torch.optim.Adam(model.parameters(), fused=True), _WARM_UP * len(batches)
    for step, rows in enumerate(batches):
        falling = (1 + math.cos(math.pi * (step - rising) / (len(batches) - rising))) / 2
        optimiser.param_groups[0]["lr"] = _RATE * (step / rising if step < rising else falling)
        optimiser.zero_grad()
        functional.mse_loss(model(features[rows]), targets[rows]).backward()
        optimiser.step()
    return model


def _target(episode: Episode) -> np.ndarray:
    if (values := episode.state) is None:
        raise NotApplicable("Only a simulator's episodes hold the state.")
    kitchen = episode.info.spec and episode.info.spec.name.startswith("kitchen/")
    return np.delete(values, _KITCHEN_GOAL, 1) if kitchen else values
