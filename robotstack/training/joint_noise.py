"""This module disturbs a sample's joints, and bends its targets so that they lead back to the demonstration.

A policy of relative actions otherwise carries each error on, since nothing has shown it the way back.
"""

import torch

from robotstack.core.features import QPOS
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import Policy
from robotstack.policies.relative import joint_of_action

_RETURN = 0.3  # seconds in which a disturbance falls to 1/e


class JointNoise:
    def __init__(self, strength: float, policy: Policy) -> None:
        """`strength` is the noise's mean size, in standard deviations of the joints."""
        self._strength, self._policy, device = strength, policy, policy.qpos_std.device
        seconds = torch.arange(policy.chunk) / (policy.info.rate_hz or 1.0)
        self._left = (-seconds / _RETURN).exp()[:, None].to(device)
        self._joints = joint_of_action(policy.info).to(device)

    def __call__(self, batch: Batch) -> Batch:
        if not self._strength:
            return batch
        qpos = batch[QPOS]
        size = 2 * self._strength * torch.rand_like(qpos[:, :1])  # so that some samples stay nearly exact
        noise = size * self._policy.qpos_std * torch.randn_like(qpos)
        bend = (noise[:, :, None] * self._joints).sum(1)[:, None] * self._left
        return batch | {QPOS: qpos + noise, "actions": batch["actions"] + bend}
