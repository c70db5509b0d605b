"""A GPU's figures, in under ten minutes: the check against eager float32, the published ACT's update and
prediction beside LeRobot's, and a decision of DrQ-v2. Without a GPU, give --rehearse.

pip install --no-deps --target /tmp/lerobot lerobot draccus mergedeep toml termcolor typing-inspect \\
    datasets pandas python-dateutil pytz dill multiprocess xxhash jsonlines deepdiff orderly-set \\
    accelerate diffusers pyserial
python benchmarks/gpu.py --lerobot /tmp/lerobot
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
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
# In seconds, and together under ten minutes. The first and the third compile a model.
LIMITS = {"Against eager float32": 150, "LeRobot's ACT": 90, "Our ACT": 190, "A decision of DrQ-v2": 150}
_ACT = "--time-act"  # for the process of that part


def make_policy(work, accelerator):
    cameras = {str(index): work.size for index in range(work.cameras)}
    encoder = make_encoder(SETTINGS["encoder"]).set_trainable(True)
    info = PolicyInfo(cameras, joint_names(), joint_names())
    return Act(make_config("act", **SETTINGS).model, info, encoder).run_on(accelerator)


def time_without_fallback(call, work, accelerator):
    """A failed capture or compile would otherwise be timed under the fast path's name."""
    taken = milliseconds(call, work)
    if accelerator.failures:
        raise SystemExit(f"error: The fast path failed: {accelerator.failures}")
    return taken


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
    taken = time_without_fallback(lambda: learner.update([batch], 0), work, accelerator)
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
    return time_without_fallback(lambda: policy.predict(seen), work, policy.accelerator)


def time_training(work, data, steps):
    """Milliseconds an update, and of those the wait for data, in the second half of a real run."""
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": steps, "checkpoint_every": steps, "batch_size": work.batch, "validation": 0}
        train(make_config("act", data=data, out=out, compile="always", **SETTINGS | settings))
        rows = [row for row in read_jsonl(Path(out) / "metrics.jsonl") if row["step"] > steps / 2]
    return [
        statistics.mean(row[name] for row in rows) * 1e3 for name in ("update_seconds", "data_wait_seconds")
    ]


def time_act(work, theirs, profile):
    """`theirs` has LeRobot's milliseconds for each kind of call, by setting."""
    parameters = sum(value.numel() for value in make_policy(work, Accelerator("cpu")).parameters())
    print(f"robotstack: {parameters / 1e6:.1f} M parameters")
    modes = list(MODES) if work.device == "cuda" else ["eager"]
    for mode in modes:
        eager, compiled = MODES[mode]
        taken = {} if compiled else {"prediction": time_prediction(work, eager)}
        taken["update"] = time_update(work, eager, compiled, profile and mode == modes[-1])
        for kind, own in taken.items():
            ratio = (
                f", {min(theirs[kind].values()) / own:.2f} times as fast as LeRobot's best" if theirs else ""
            )
            print(f"robotstack {kind}, {mode}: {own:.2f} ms{ratio}", flush=True)


def run_part(name, *arguments, text="", **options):
    """Run Python, so that a crash or a hang costs only this part. Return the process, or else None."""
    print(f"\n## {name}", flush=True)
    command, started = [sys.executable, *map(str, arguments)], time.monotonic()
    try:
        return subprocess.run(command, input=text, text=True, timeout=LIMITS[name], check=True, **options)
    except subprocess.SubprocessError as error:
        print(f"FAILED: {error}")
        return None
    finally:
        print(f"({time.monotonic() - started:.0f} s)", flush=True)


def main(
    work: Workload,
    lerobot: Path | None = None,
    rehearse: bool = False,
    data: Path | None = None,
    steps: int = 600,
    profile: bool = False,
):
    """Print a line for each measurement, and fail at the end if any part did.

    Args:
        work: The size of ACT's problem.
        lerobot: A folder that holds LeRobot, which then runs on this same torch.
        rehearse: Run every part at a tiny size, as a CPU can. The times then mean nothing.
        data: Episodes with as many cameras, too many for the GPU to hold, to train on from the disk. That
            comes after the ten minutes.
        steps: Updates of that training.
        profile: List the kernels of our fastest update, on standard error.
    """
    if rehearse:
        work = dataclasses.replace(work, cameras=1, size=(32, 32), batch=1, warm_up=1, calls=1)
    elif work.device != "cuda":
        raise SystemExit("error: PyTorch sees no GPU. To try the benchmark itself, give --rehearse.")
    if not (lerobot and (lerobot / "lerobot").is_dir()):
        raise SystemExit(f"error: --lerobot must name a folder that holds LeRobot.\n\n{__doc__}")
    card = torch.cuda.get_device_name() if work.device == "cuda" else "The CPU"
    print(f"{card}, torch {torch.__version__}, {work}")
    here, sizes = Path(__file__).parent, dataclasses.asdict(work)
    done = [run_part("Against eager float32", "-m", "robotstack", "doctor")]
    path = os.pathsep.join(filter(None, [str(lerobot), os.environ.get("PYTHONPATH")]))
    options = {"text": json.dumps(sizes), "env": os.environ | {"PYTHONPATH": path}, "stdout": subprocess.PIPE}
    done.append(peer := run_part("LeRobot's ACT", here / "lerobot_act.py", **options))
    theirs = json.loads(peer.stdout.splitlines()[-1]) if peer else {}
    if theirs:
        print(f"LeRobot {theirs['version']}: {theirs['parameters'] / 1e6:.1f} M parameters")
        for kind in "prediction", "update":
            print(*(f"LeRobot {kind}, {name}: {own:.2f} ms" for name, own in theirs[kind].items()), sep="\n")
    done.append(run_part("Our ACT", __file__, _ACT, text=json.dumps([sizes, theirs, profile])))
    tiny = [
        "--preset",
        "recommended",
        "--encoder",
        "scratch:resnet10t",
        "--side",
        32,
        "--calls",
        1,
        "--rounds",
        1,
    ]
    flags = tiny if rehearse else ["--encoder", "scratch", "--calls", 10, "--rounds", 5]
    done.append(run_part("A decision of DrQ-v2", here / "rl_speed.py", *flags))
    if data:
        real, waiting = time_training(work, data, steps)
        print(f"robotstack training from {data}: {real:.1f} ms, {waiting:.1f} of them waiting for data")
    if not all(done):
        raise SystemExit("error: A part failed. The others' figures stand.")


if __name__ == "__main__":
    if sys.argv[1:] == [_ACT]:
        sizes, theirs, profile = json.loads(input())
        time_act(Workload(**sizes | {"size": tuple(sizes["size"])}), theirs, profile)
    else:
        tyro.cli(main)
