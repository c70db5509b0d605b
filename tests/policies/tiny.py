"""Policies small enough to build and train in a moment."""

import dataclasses

import torch

from robotstack.encoders.factory import make_encoder
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.bc.config import BcModelConfig
from robotstack.methods.drqv2.config import AgentConfig
from robotstack.testing.policy import INFO, untrained_policy

RESNET, VIT = "scratch:test_resnet", "scratch:test_vit"
ACT = ActModelConfig(
    chunk=5, width=32, heads=2, feed_forward=32, encoder_layers=1, cvae_layers=1, latent=4, dropout=0
)
AGENT = AgentConfig(trunk=8, hidden=16)
CONFIGS = {"act": ACT, "bc": BcModelConfig((16,), proprioception=True), "drqv2": AGENT, "rot": AGENT}
ACT_SETTINGS = {"encoder": RESNET, "batch_size": 4, "model": dataclasses.asdict(ACT), "device": "cpu"}
ACT_FLAGS = (
    *("--encoder", RESNET, "--batch-size", 4, "--device", "cpu", "--model.width", 32),
    *("--model.feed-forward", 32, "--model.encoder-layers", 1),
)


def make_policy(method, encoder=RESNET, info=INFO, **changes):
    return untrained_policy(method, encoder, info, **dataclasses.asdict(CONFIGS[method]) | changes)


def saved_resnet(folder, seed=0):
    """The settings that name a tiny encoder whose weights come from a file, as a pretrained one's do."""
    torch.manual_seed(seed)
    torch.save(make_encoder(RESNET).backbone.state_dict(), path := folder / f"resnet_{seed}.pt")
    return {"encoder": "timm:test_resnet", "weights": str(path)}
