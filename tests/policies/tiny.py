"""Policies small enough to build and train in a moment."""

import dataclasses

import numpy as np
import torch

from robotstack.core.aloha import joint_names
from robotstack.core.robot import Observation
from robotstack.encoders.factory import make_encoder
from robotstack.methods.act.config import ActConfig
from robotstack.methods.bc.config import BcConfig
from robotstack.methods.drqv2.config import AgentConfig
from robotstack.policies.checkpoint import policy_class
from robotstack.policies.info import PolicyInfo

RESNET, VIT = "scratch:test_resnet", "scratch:test_vit"
ACT = ActConfig(
    chunk=5, width=32, heads=2, feed_forward=32, encoder_layers=1, cvae_layers=1, latent=4, dropout=0
)
AGENT = AgentConfig(trunk=8, hidden=16)
CONFIGS = {"act": ACT, "bc": BcConfig((16,), proprioception=True), "drqv2": AGENT, "rot": AGENT}
INFO = PolicyInfo({"top": (48, 64), "wrist": (32, 32)}, joint_names(), joint_names(), 50.0)
ACT_SETTINGS = {"encoder": RESNET, "batch_size": 4, "model": dataclasses.asdict(ACT), "device": "cpu"}
ACT_FLAGS = (
    *("--encoder", RESNET, "--batch-size", 4, "--device", "cpu", "--model.width", 32),
    *("--model.feed-forward", 32, "--model.encoder-layers", 1),
)


def make_policy(method, encoder=RESNET, info=INFO, **changes):
    torch.manual_seed(0)
    kind = policy_class(method)
    config = dataclasses.replace(CONFIGS[method], **changes)
    policy = kind(config, info, make_encoder(encoder) if info.cameras else None)
    random = np.random.default_rng(0)
    for name, names in ("qpos", info.joint_names), ("action", info.action_names):
        policy.set_scale(name, random.normal(size=len(names)), random.uniform(0.1, 1, len(names)))
    return policy


def observation(seed=0, info=INFO):
    random = np.random.default_rng(seed)
    images = {name: random.integers(0, 256, (*size, 3), np.uint8) for name, size in info.cameras.items()}
    return Observation(qpos=random.normal(size=len(info.joint_names)), images=images)


def batch(policy, size=4, seed=0):
    seen = [observation(seed + index, policy.info) for index in range(size)]
    random = np.random.default_rng(seed)
    return {
        "qpos": torch.tensor(np.stack([one.qpos for one in seen])).float(),
        "state": torch.empty(size, 0),
        "actions": torch.tensor(
            random.normal(size=(size, policy.chunk, len(policy.info.action_names)))
        ).float(),
        "padded": torch.zeros(size, policy.chunk, dtype=torch.bool),
        **{
            f"frames.{index}": torch.from_numpy(np.stack([one.images[name] for one in seen]))
            for index, name in enumerate(policy.info.cameras)
        },
    }


def saved_resnet(folder, seed=0):
    """The settings that name a tiny encoder whose weights come from a file, as a pretrained one's do."""
    torch.manual_seed(seed)
    torch.save(make_encoder(RESNET).backbone.state_dict(), path := folder / f"resnet_{seed}.pt")
    return {"encoder": "timm:test_resnet", "weights": str(path)}
