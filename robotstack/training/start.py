"""The policy from which a training starts: its last checkpoint's, or a new one."""

from dataclasses import replace
from pathlib import Path

from robotstack.encoders.base import Encoder
from robotstack.encoders.factory import make_encoder
from robotstack.encoders.protocols import SEEN_SIDE
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.base import Policy
from robotstack.policies.checkpoint import load_policy, policy_class
from robotstack.policies.info import PolicyInfo
from robotstack.training.config import RunConfig


def starting_policy(
    config: RunConfig, info: PolicyInfo, last: Path | None, accelerator: Accelerator
) -> Policy:
    if last:
        policy = load_policy(last, device="cpu")
    else:
        accelerator.seed(config.seed)
        encoder = _encoder(config, info) if info.cameras else None
        policy = policy_class(config.method)(config.model, info, encoder)  # type: ignore[attr-defined]
    if policy.encoder:
        policy.encoder.set_trainable(config.finetune, policy.feature)
    policy.info = replace(policy.info, precision={"updates": accelerator.precision, "predictions": "float32"})
    return policy.run_on(accelerator)


def _encoder(config: RunConfig, info: PolicyInfo) -> Encoder:
    """Frames that are smaller than the papers' were made so to save time, and are not enlarged again."""
    small = max(max(size) for size in info.cameras.values()) < SEEN_SIDE
    protocol = None if small else config.protocol or (info.spec.protocol if info.spec else None)
    encoder = make_encoder(config.encoder, weights=config.weights, protocol=protocol)
    preprocessing = replace(encoder.config.preprocessing, blur=config.blur)
    encoder.config = replace(encoder.config, preprocessing=preprocessing)
    return encoder
