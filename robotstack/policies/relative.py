"""This transform has a network predict joint targets as offsets from the measured pose."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.features import QPOS
from robotstack.data.episode import Episode
from robotstack.data.formats import units
from robotstack.policies.graphs import Batch
from robotstack.policies.info import PolicyInfo
from robotstack.policies.transform_catalogue import RELATIVE_ACTIONS
from robotstack.policies.transforms import Transform

if TYPE_CHECKING:
    from robotstack.policies.base import Policy

_LEAST_SPREAD = 0.01  # as in the policy's own scales
_ROWS_FOR_STATISTICS = 4096


def measured_joints(info: PolicyInfo) -> dict[int, int]:
    """Return the joint that each action is a target for, less grippers and hands.

    A gripper that holds something never reaches its target, so offsets from its reading would let go.
    """
    if info.signature.actions.kind != "absolute":
        return {}
    actions, joints = units.bare(info.action_names), list(units.bare(info.joint_names))
    if units.only_numbered(actions):  # any of them may be a gripper
        return {}
    arm = ~units.hands(actions)
    return {index: joints.index(name) for index, name in enumerate(actions) if arm[index] and name in joints}


def joint_of_action(info: PolicyInfo) -> Tensor:
    """Return joints x actions: 1 where `measured_joints` pairs the two."""
    pairs = torch.zeros(len(info.joint_names), len(info.action_names))
    for action, joint in measured_joints(info).items():
        pairs[joint, action] = 1
    return pairs


def why_not_relative(info: PolicyInfo) -> str | None:
    """Return what keeps this policy's actions from being offsets, and the fix, if anything does."""
    if measured_joints(info):
        return None
    if info.signature.actions.kind != "absolute":
        return "these actions are displacements or forces already. Leave it out"
    if not info.joint_names:
        return "this policy is given no joints. Leave it out, or use data and settings that give it them"
    if units.only_numbered(units.bare(info.action_names)):
        return "these actions are only numbered, so a gripper cannot be told. Name them in `data convert`"
    return "no action but a gripper's is named as one of the joints. Name them alike in `data convert`"


class RelativeActions(Transform):
    """A chunk then starts where the robot is.

    Each step ahead has its own mean and spread, so the first steps are learned as closely as the last. The
    result is put back on the actions' own scale, which keeps the policy's statistics in the robot's units.
    """

    name = RELATIVE_ACTIONS

    def __init__(self, config: Any, policy: "Policy") -> None:
        super().__init__(config, policy)
        self.joints: Tensor = nn.Buffer(joint_of_action(policy.info))
        self.gain: Tensor = nn.Buffer(torch.ones(policy.chunk, len(policy.info.action_names)))
        self.bias: Tensor = nn.Buffer(torch.zeros_like(self.gain))

    def fit(self, episodes: Sequence[Episode]) -> None:
        stride, parts = -(-sum(map(len, episodes)) // _ROWS_FOR_STATISTICS), []
        for episode in episodes:
            rows = np.arange(0, len(episode), stride)
            following = np.minimum(rows[:, None] + np.arange(len(self.gain)), len(episode) - 1)
            parts.append((episode.applied_action[following], episode.qpos[rows]))
        actions, qpos = (torch.from_numpy(np.concatenate(part)).float() for part in zip(*parts, strict=True))
        offsets, relative = actions - self._origin(qpos), self.joints.any(0)
        spread, own = (
            each.std(0, correction=0).clamp(min=_LEAST_SPREAD) for each in (actions[:, 0], offsets)
        )
        self.gain.copy_(torch.where(relative, spread / own, 1))
        self.bias.copy_(torch.where(relative, actions[:, 0].mean(0) - self.gain * offsets.mean(0), 0))

    def inputs(self, batch: Batch) -> Batch:
        if "actions" not in batch:
            return batch
        return batch | {"actions": (batch["actions"] - self._origin(batch[QPOS])) * self.gain + self.bias}

    def outputs(self, actions: Tensor, batch: Batch) -> Tensor:
        return (actions - self.bias) / self.gain + self._origin(batch[QPOS])

    def _origin(self, qpos: Tensor) -> Tensor:
        """Return batch x 1 x actions. It is no matrix product, which a GPU would round to bf16."""
        return (qpos[:, :, None] * self.joints).sum(1)[:, None]
