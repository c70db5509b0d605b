"""A moving camera has no empty scene, so the policy is fine-tuned on its augmented frames instead."""

import shutil
from pathlib import Path

from robotstack.policies import runs
from robotstack.policies.base import Policy
from robotstack.policies.checkpoint import load_policy, save_checkpoint
from robotstack.training.config import ImitationConfig
from robotstack.training.demonstrations import Demonstrations
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.recipes import make_config, train


def tune(policy: Policy, dataset: Demonstrations, settings: HardenConfig, scratch: Path) -> ImitationConfig:
    """Train the policy in place, with its run's settings, on the cameras that its `derivation` names.

    The encoder stays frozen. `scratch` is a folder that is deleted afterwards.
    """
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        save_checkpoint(scratch / "start", policy, runs.Progress())
        config = make_config(
            policy.method,
            init_from=scratch / "start",
            data=list(dict.fromkeys(dataset.folders)),
            out=scratch / "run",
            steps=settings.tune_steps,
            schedule="cosine",
            finetune=False,
            select_episodes=0,
            replay_demos=0,
            **{name: getattr(settings, name) for name in ("demos", "backgrounds", "seed", "device")},
        )
        policy.load_state_dict(load_policy(train(config), device="cpu").state_dict())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    assert isinstance(config, ImitationConfig)
    return config
