"""This script wrote the files beside it, with the release 83f4491. Start from it to store a later release.

Some files name the folder that they were written in, so use one that says nothing about your machine:

    mkdir /tmp/lab && cp lab.py write.py /tmp/lab && cd /tmp/lab && PYTHONPATH=RELEASE python write.py
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from lab import top_view, wrist_view

import robotstack as rs
from robotstack.cli.main import main

CPU = "--device cpu"
TINY = f"--encoder lab_two_layers {CPU}"
LAYERS = "--model.chunk 4 --model.width 8 --model.heads 2 --model.feed-forward 8 --model.encoder-layers 1"
ACT = f"{LAYERS} --model.latent 2 --batch-size 4"
RL = f"{TINY} --model.trunk 4 --model.hidden 8 --batch-size 4 --seed-steps 12 --workers 1"
ROLLOUTS = f"--videos 0 --workers 1 {CPU}"

# Each command writes the folder that it is listed under.
COMMANDS = {
    "data": "record --robot lab/reach --episodes 10 --cameras top wrist --workers 1",
    "act": f"train act --data data --cameras top {ACT} {TINY} --steps 20",
    "bc": f"train bc --preset recommended --data data --cameras top {TINY} "
    "--input-size 32 32 --model.hidden 8 --batch-size 4 --ema-decay 0.9 --steps 4",
    "flow": f"train flow --data data --cameras top {LAYERS} --model.decoder-layers 1 "
    f"--model.steps-per-token 2 --batch-size 4 {TINY} --steps 20",
    "finetuned": f"train act --preset fast --data data {LAYERS} --model.steps-per-token 2 --batch-size 4 "
    f"{TINY} --finetune --augment True --steps 4",
    "hardened": f"harden act --data data --steps 400 --correct-steps 40 {CPU}",
    "tuned": f"harden finetuned --data data --steps 10 --tune-steps 10 --correct-steps 0 {CPU}",
    "corrections": "deploy act --robot lab/reach --takeover --episodes 2 --seed 100",
    "drqv2": f"train drqv2 --preset recommended --robot metaworld/drawer-close --image-size 16 16 {RL} "
    "--select-episodes 0 --eval-episodes 0 --steps 126",
    "rot": f"train rot --preset recommended --data data --demos 1 --cameras top {RL} --bc-updates 10 "
    "--critic-warm-up 4 --select-episodes 1 --steps 48",
    "improved": f"improve act --data data --episodes 2 --eval-episodes 2 --steps 4 {ROLLOUTS} --rounds 1",
    "corrected": "train act --init-from hardened --data data improved/round_1/corrections --lr 0.003 "
    f"{CPU} --steps 6",
    "evaluation": f"eval hardened {ROLLOUTS} --episodes 2",
    "study": "study study.toml --workers 1",
}
COMMANDS = {out: f"{command} --out {out}" for out, command in COMMANDS.items()}

STUDY = """\
encoders = ["lab_two_layers"]
seeds = [0]

[[grid]]
data = ["data"]
cameras = ["top"]
episodes = 2
train = { steps = 4, batch_size = 4, model = { hidden = [4] } }
treatments = ["hardened"]
hardening = { steps = 10, correct_steps = 2 }
"""


def observations():
    """Return the joints and the frames that every run is asked about, by the name of the scene."""
    start, later, block = np.array([-0.9, 0.0]), np.array([-0.1, 0.3]), np.array([0.5, 0.4])
    cluttered = top_view(later, block)
    cluttered[9:15, 12:20] = (40, 200, 60)
    scenes = {
        "unchanged": (later, top_view(later, block)),
        "cluttered": (later, cluttered),
        "blue_table": (later, top_view(later, block, table=(30, 90, 190))),
        "blue_table_at_start": (start, top_view(start, block, table=(30, 90, 190))),
        "covered": (later, np.zeros((48, 64, 3), np.uint8)),
        "no_block": (start, top_view(start, start)),
    }
    return {
        name: rs.Observation(hand, {"top": top, "wrist": wrist_view(hand), "corner": top[::3, ::4]})
        for name, (hand, top) in scenes.items()
    }


def write_predictions():
    scenes, predictions = observations(), {}
    arrays = {
        f"{name}.{key}": value
        for name, seen in scenes.items()
        for key, value in {"qpos": seen.qpos, **seen.images}.items()
    }
    np.savez_compressed("observations.npz", **arrays)
    for run in sorted({checkpoints.parent for checkpoints in Path().rglob("checkpoints")}):
        policy = rs.load_policy(run, device="cpu")
        predictions[str(run)] = answers = {}
        for name, seen in scenes.items():
            answers[name] = {"actions": policy.predict(seen, seed=7).tolist()}
            if policy.scene_filter:
                doubts = policy.scene_filter.doubts
                answers[name]["doubts"] = {camera: doubt.name for camera, doubt in doubts.items()}
    Path("predictions.json").write_text(json.dumps(predictions) + "\n")


if __name__ == "__main__":
    os.environ.update(ROBOTSTACK_PLUGINS="lab.py", ROBOTSTACK_CACHE="cache")
    Path("study.toml").write_text(STUDY)
    Path("commands.json").write_text(json.dumps(COMMANDS, indent=2) + "\n")
    for command in COMMANDS.values():
        print("robotstack", command, flush=True)
        assert main(command.split()) == 0
    write_predictions()
    for folder in "cache", "study/logs":
        shutil.rmtree(folder)
    for page in Path().rglob("report.html"):  # they are large, and are drawn again from the other files
        page.unlink()
