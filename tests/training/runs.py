"""Trains tiny runs, and reads them without the product's readers."""

import json

import safetensors.torch

from robotstack.training.recipes import make_config, train
from tests.policies.tiny import ACT_SETTINGS


def train_act(data, out, **settings):
    return train(make_config("act", data=data, out=out, **ACT_SETTINGS | {"steps": 4} | settings))


def checkpoint_steps(run):
    return sorted(int(path.name.removeprefix("step_")) for path in run.glob("checkpoints/step_*"))


def weights(run):
    folder = run / f"checkpoints/step_{checkpoint_steps(run)[-1]}"
    files = [path for name in ("policy", "encoder") if (path := folder / f"{name}.safetensors").exists()]
    return {name: tensor for path in files for name, tensor in safetensors.torch.load_file(path).items()}


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def without_optimiser(tensors, network):
    state = ("step", "exp_avg", "exp_avg_sq")
    return {
        name: own for name, own in tensors.items() if not (name.startswith(network) and name.endswith(state))
    }
