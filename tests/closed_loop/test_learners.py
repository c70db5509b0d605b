"""Each learner has to succeed at a task from images, in rollouts, where its baseline fails.

Training is seeded, but another processor rounds differently and so ends with other weights. The bars
therefore lie far from what any seed was seen to score.
"""

import json
from pathlib import Path

import pytest

from tests.commands import call

EPISODES, MOST_BY_LUCK, LEAST_BY_SKILL = 20, 7, 13
ACT = (
    "act --preset fast --encoder toy_patches --blur 4 --batch-size 32 --lr 0.01 --start-share 0.3 "
    "--model.chunk 2 --model.steps-per-token 1 --model.width 32 --model.heads 2 --model.feed-forward 64 "
    "--model.encoder-layers 1 --device cpu"
)
# No rollout chooses a checkpoint, so it is the last policy that has to succeed.
RL = (
    "--preset recommended --encoder toy_keypoints --model.hidden 64 --model.trunk 16 --batch-size 64 "
    "--lr 0.003 --tau 0.05 --seed-steps 200 --noise-decisions 1000 --select-episodes 0 --eval-episodes 0 "
    "--workers 1 --device cpu"
)


@pytest.fixture(autouse=True)
def toy_tasks(use_plugins, tmp_path, monkeypatch):
    use_plugins(Path(__file__).with_name("toy.py"))
    monkeypatch.chdir(tmp_path)


def robotstack(command):
    assert call(*command.split()) == 0


def successes(run, robot):
    out = f"evals/{robot}/{Path(run).name}"
    robotstack(f"eval {run} --robot {robot} --episodes {EPISODES} --videos 0 --workers 1 --out {out}")
    return json.loads(Path(out, "summary.json").read_text())["conditions"]["none"]["successes"]


def test_act_finds_the_block_and_once_hardened_finds_it_on_another_table():
    robotstack("record --robot toy/reach --episodes 60 --workers 1 --out data")
    robotstack(f"train {ACT} --data data --steps 1 --out untrained")
    robotstack(f"train {ACT} --data data --steps 600 --out plain")
    assert successes("untrained", "toy/reach") <= MOST_BY_LUCK
    assert successes("plain", "toy/reach") >= LEAST_BY_SKILL

    robotstack(
        "harden plain --demos 40 --steps 350 --correct-steps 60 --tune-steps 0 --device cpu --out hardened"
    )
    assert successes("plain", "toy/reach_on_another_table") <= MOST_BY_LUCK
    assert successes("hardened", "toy/reach_on_another_table") >= LEAST_BY_SKILL


def test_drqv2_finds_the_block_from_rewards():
    train = f"train drqv2 {RL} --robot toy/reach --update-every 1 --n-step 1 --discount 0.5"
    robotstack(f"{train} --steps 10 --out untrained")
    robotstack(f"{train} --steps 1200 --out trained")
    assert successes("untrained", "toy/reach") <= MOST_BY_LUCK
    assert successes("trained", "toy/reach") >= LEAST_BY_SKILL


def test_rot_docks_from_every_side_after_one_demonstration():
    robotstack("record --robot toy/dock --episodes 1 --workers 1 --out data")
    robotstack(
        f"train rot {RL} --data data --close-up False --bc-updates 100 --critic-warm-up 100 --noise 0.5 0.2 "
        "--discount 0.8 --steps 1000 --out rot"
    )
    assert successes("rot/bc_start", "toy/dock") <= MOST_BY_LUCK
    assert successes("rot", "toy/dock") >= LEAST_BY_SKILL


@pytest.mark.slow
def test_act_opens_a_door_in_mujoco():
    task = "metaworld/door-open"
    robotstack(
        f"record --robot {task} --episodes 10 --image-size 64 64 --quality draft --frame-every 2 --out data"
    )
    train = (
        "train act --preset fast --data data --encoder scratch:test_resnet --token-stride 16 --blur 1.5 "
        "--model.chunk 5 --model.steps-per-token 1 --model.width 64 --start-share 0 --replay-demos 0"
    )
    robotstack(f"{train} --steps 1 --out untrained")
    robotstack(f"{train} --steps 1000 --out trained")
    assert successes("untrained", task) <= MOST_BY_LUCK
    assert successes("trained", task) >= LEAST_BY_SKILL
