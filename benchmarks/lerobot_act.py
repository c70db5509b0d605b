"""Times LeRobot's ACT, in a process of its own, for gpu.py. It prints one line of JSON."""

import json
import sys
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec

import torch
from workload import CHUNK, CLIP_NORM, JOINTS, Workload, milliseconds


def make_policy(work):
    # That package's __init__ imports every policy, some of which need other versions of our libraries.
    sys.modules["lerobot.policies"] = module_from_spec(find_spec("lerobot.policies"))
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy

    images = {
        f"observation.images.{index}": PolicyFeature(FeatureType.VISUAL, (3, *work.size))
        for index in range(work.cameras)
    }
    config = ACTConfig(
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (JOINTS,)), **images},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))},
        pretrained_backbone_weights=None,
        device=work.device,
    )
    return ACTPolicy(config).to(work.device)


def inputs(work, frames):
    images = {
        f"observation.images.{index}": camera.to(work.device).permute(0, 3, 1, 2).contiguous() / 255
        for index, camera in enumerate(frames)
    }
    return {"observation.state": torch.zeros(len(frames[0]), JOINTS).to(work.device), **images}


def time_update(work, policy, bf16, fused):
    """The batch is on the device and normalised already, which favours LeRobot."""
    optimiser = torch.optim.AdamW(policy.get_optim_params(), lr=1e-5, weight_decay=1e-4, fused=fused or None)
    batch = inputs(work, work.frames(work.batch)) | {
        "action": torch.randn(work.batch, CHUNK, JOINTS, device=work.device),
        "action_is_pad": torch.zeros(work.batch, CHUNK, dtype=torch.bool, device=work.device),
    }

    def update():
        with torch.autocast(work.device, torch.bfloat16, enabled=bf16):
            loss, _ = policy(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), CLIP_NORM)
        optimiser.step()
        optimiser.zero_grad()

    policy.train()
    return milliseconds(update, work)


def time_prediction(work, policy, bf16):
    frames = work.frames(1)

    def predict():
        with torch.autocast(work.device, torch.bfloat16, enabled=bf16):
            return policy.predict_action_chunk(inputs(work, frames)).float().cpu()

    return milliseconds(predict, work)


if __name__ == "__main__":
    work = Workload(**json.loads(input()))
    # As LeRobot's trainer sets them.
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    policy = make_policy(work)
    precisions = {"TF32": False, "bf16": True} if work.device == "cuda" else {"float32": False}
    result = {
        "version": version("lerobot"),
        "parameters": sum(parameter.numel() for parameter in policy.parameters()),
        "update": {
            name + ", fused AdamW" * fused: time_update(work, policy, bf16, fused)
            for name, bf16 in precisions.items()
            for fused in (False, True)
        },
        "prediction": {name: time_prediction(work, policy, bf16) for name, bf16 in precisions.items()},
    }
    print(json.dumps(result))
