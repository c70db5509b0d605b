"""A policy's error on held-out episodes, beside the same measure on those that it learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from robotstack.policies.base import ImitationPolicy
from robotstack.training.samples import Samples

_PATIENCE = 3  # validations without a new lowest error, before a run can be said to overfit
_WIDER_GAP = 1.25  # by which the held-out error must have grown since then, relative to the training error


@dataclass(frozen=True)
class Predictions:
    """For evenly spaced samples. Actions are samples x chunk x actions, in robot units."""

    predicted: np.ndarray
    demonstrated: np.ndarray
    valid: np.ndarray
    """Samples x chunk: false past the end of a target."""
    episodes: np.ndarray
    """Each sample's episode, among those of its side of the split."""
    rows: np.ndarray
    l1: float
    """The mean absolute error, in units of the actions' spread."""
    by_joint: dict[str, float]
    """The mean absolute error of each action, in robot units."""


@dataclass(frozen=True)
class Validation:
    held_out: Predictions
    training: Predictions

    def metrics(self) -> dict[str, Any]:
        return {
            "validation_l1": self.held_out.l1,
            "training_l1": self.training.l1,
            "validation_by_joint": self.held_out.by_joint,
            "training_by_joint": self.training.by_joint,
        }


@torch.no_grad()
def predict_samples(
    policy: ImitationPolicy, samples: Samples, count: int, batch_size: int, threads: int
) -> Predictions:
    """Predictions never see the actions. A policy that samples gets the same noise each time."""
    groups, parts = samples.spread(count, batch_size, recorded=True), []
    with policy.accelerator.seeded(0):
        for batch in samples.batches(groups, threads):
            with policy.accelerator.float32():
                actions = policy.eval()(batch).float() * policy.action_std + policy.action_mean
            parts.append([each.cpu().numpy() for each in (actions, batch["actions"], ~batch["padded"])])
    predicted, demonstrated, valid = map(np.concatenate, zip(*parts, strict=True))
    errors = np.abs(predicted - demonstrated)[valid].mean(0, dtype=np.float64)
    return Predictions(
        predicted,
        demonstrated,
        valid,
        *samples.locate(np.concatenate(groups)),
        l1=float((errors / policy.action_std.cpu().numpy()).mean()),
        by_joint=dict(zip(policy.info.action_names, errors.tolist(), strict=True)),
    )


def overfits_since(log: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """The row with the lowest held-out error, if the run has since improved only on its training episodes."""
    rows = [row for row in log if "training_l1" in row]
    if not rows:
        return None
    lowest, last = min(rows, key=lambda row: row["validation_l1"]), rows[-1]
    stalled = len(rows) - 1 - rows.index(lowest) >= _PATIENCE
    learned = last["training_l1"] < lowest["training_l1"]
    gap_grew = (
        last["validation_l1"] * lowest["training_l1"]
        > _WIDER_GAP * lowest["validation_l1"] * last["training_l1"]
    )
    return lowest if stalled and learned and gap_grew else None
