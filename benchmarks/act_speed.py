"""ACT's update and prediction beside LeRobot's: the published model, with its ResNet-18 fine-tuned.

pip install --no-deps --target /tmp/lerobot lerobot draccus mergedeep toml termcolor typing-inspect
python benchmarks/act_speed.py --lerobot /tmp/lerobot --data data/screwdriver
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import tyro
from workload import CHUNK, CLIP_NORM, JOINTS, Workload, milliseconds

from robotstack.core.aloha import joint_names
from robotstack.core.files import read_jsonl
from robotstack.core.robot import Observation
from robotstack.encoders.factory import make_encoder
from robotstack.methods.act.policy import Act
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.info import PolicyInfo
from robotstack.training.distributed import ProcessGroup
from robotstack.training.learner import Learner
from robotstack.training.recipes import make_config, train

SETTINGS = {"preset": "published", "encoder": "scratch", "clip_norm": CLIP_NORM}
MODES = {"eager": (True, False), "CUDA graph": (False, False), "CUDA graph, compiled": (False, True)}


def make_policy(work, accelerator):
    cameras = {str(index): work.size for index in range(work.cameras)}
    encoder = make_encoder(SETTINGS["encoder"]).set_trainable(True)
    info = PolicyInfo(cameras, joint_names(), joint_names())
    return Act(make_config("act", **SETTINGS).model, info, encoder).run_on(accelerator)


def time_update(work, eager, compiled, profile):
    accelerator = Accelerator(work.device, eager)
    learner = Learner(
        make_policy(work, accelerator), make_config("act", **SETTINGS), ProcessGroup(accelerator), compiled
    )
    batch = {
        "qpos": torch.zeros(work.batch, JOINTS),
        "state": torch.zeros(work.batch, 0),
        "actions": torch.randn(work.batch, CHUNK, JOINTS),
        "padded": torch.zeros(work.batch, CHUNK, dtype=torch.bool),
        **{f"images.{index}": frames for index, frames in enumerate(work.frames(work.batch))},
    }
    batch = {name: value.to(accelerator.device) for name, value in batch.items()}
    taken = milliseconds(lambda: learner.update([batch], 0), work)
    if profile:
        with torch.profiler.profile() as profiler:
            learner.update([batch], 0)
            learner.take_losses()
        order = "self_device_time_total" if accelerator.on_gpu else "self_cpu_time_total"
        print(profiler.key_averages().table(order, row_limit=60, max_name_column_width=110), file=sys.stderr)
    return taken


def time_prediction(work, eager):
    policy = make_policy(work, Accelerator(work.device, eager))
    images = {str(index): frames[0].numpy() for index, frames in enumerate(work.frames(1))}
    seen = Observation(qpos=np.zeros(JOINTS), images=images)
    return milliseconds(lambda: policy.predict(seen), work)


def time_training(work, data, steps):
    """Milliseconds an update, and of those the wait for data, in the second half of a real run."""
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": steps, "checkpoint_every": steps, "batch_size": work.batch, "validation": 0}
        train(make_config("act", data=data, out=out, compile="always", **SETTINGS | settings))
        rows = [row for row in read_jsonl(Path(out) / "metrics.jsonl") if row["step"] > steps / 2]
    return [
        statistics.mean(row[name] for row in rows) * 1e3 for name in ("update_seconds", "data_wait_seconds")
    ]


def time_lerobot(work, folder):
    script = Path(__file__).with_name("lerobot_act.py")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(
        [sys.executable, script],
        input=json.dumps(dataclasses.asdict(work)),
        text=True,
        env=os.environ | {"PYTHONPATH": path},
    )
    return json.loads(output.splitlines()[-1])


def main(
    work: Workload,
    lerobot: tuple[Path, ...] = (),
    data: Path | None = None,
    steps: int = 600,
    profile: bool = False,
):
    """Print a line for each measurement.

    Args:
        work: The size of the problem.
        lerobot: Folders that each hold a version of LeRobot, which then runs on this same torch.
        data: Episodes with as many cameras, too many for the GPU to hold, to train on from the disk.
        steps: Updates of that training.
        profile: List the kernels of our fastest update, on standard error.
    """
    parameters = sum(value.numel() for value in make_policy(work, Accelerator("cpu")).parameters())
    print(
        f"{Accelerator(work.device)}, torch {torch.__version__}, {work}, {parameters / 1e6:.1f} M parameters"
    )
    theirs = []
    for peer in (time_lerobot(work, folder) for folder in lerobot):
        print(f"LeRobot {peer['version']}: {peer['parameters'] / 1e6:.1f} M parameters")
        for kind in ("update", "prediction"):
            for setting, taken in peer[kind].items():
                print(f"LeRobot {peer['version']} {kind}, {setting}: {taken:.1f} ms", flush=True)
        theirs += peer["update"].values()
    modes = list(MODES) if work.device == "cuda" else ["eager"]
    for mode in modes:
        eager, compiled = MODES[mode]
        if not compiled:
            print(f"robotstack prediction, {mode}: {time_prediction(work, eager):.2f} ms")
        taken = time_update(work, eager, compiled, profile and mode == modes[-1])
        ratio = f", {min(theirs) / taken:.2f} times as fast as LeRobot's fastest" if theirs else ""
        print(f"robotstack update, {mode}: {taken:.1f} ms{ratio}", flush=True)
    if data:
        real, waiting = time_training(work, data, steps)
        print(f"robotstack training from {data}: {real:.1f} ms, {waiting:.1f} of them waiting for data")


if __name__ == "__main__":
    tyro.cli(main)
