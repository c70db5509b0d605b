import os
import subprocess
import sys

import pytest
import torch

import robotstack as rs
from robotstack.methods.act.policy import Act
from robotstack.policies.acceleration import Accelerator
from robotstack.testing.policy import random_batch
from robotstack.training import imitation
from robotstack.training.distributed import ProcessGroup
from robotstack.training.learner import Learner
from robotstack.training.recipes import make_config, train
from tests.commands import call, contents, kill_when
from tests.policies.tiny import ACT_FLAGS, RESNET, make_policy
from tests.training.runs import checkpoint_steps, metrics, train_act, weights


def test_kill_9_at_any_point_ends_with_the_weights_of_an_unbroken_run(data, tmp_path, capsys):
    def arguments(out):
        noisy = ("--finetune", "--model.dropout", 0.1, "--shift-pixels", 2, "--model.chunk", 5)
        return [
            "train",
            "act",
            "--data",
            data,
            "--out",
            out,
            "--steps",
            60,
            "--checkpoint-every",
            7,
            *ACT_FLAGS,
            *noisy,
        ]

    broken = tmp_path / "broken"
    kill_when(lambda: (broken / "run.json").exists(), *arguments(broken))
    kill_when(lambda: checkpoint_steps(broken) and any(broken.glob("checkpoints/.*")), *arguments(broken))
    assert not rs.load_policy(broken, device="cpu").training and checkpoint_steps(broken)[-1] < 60
    assert call(*arguments(broken)) == 0 and "Continuing" in capsys.readouterr().err
    assert call(*arguments(tmp_path / "whole")) == 0
    torch.testing.assert_close(weights(broken), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert [row["loss"] for row in metrics(broken)] == [row["loss"] for row in metrics(tmp_path / "whole")]
    assert os.listdir(broken / "checkpoints") == ["step_60"]  # noqa: PTH208


def test_a_finished_run_is_left_alone_and_can_be_extended(data, tmp_path):
    extended = train_act(data, tmp_path / "extended", schedule="constant")
    before = contents(extended)
    assert contents(train_act(data, extended, schedule="constant")) == before
    train_act(data, extended, schedule="constant", steps=8)
    whole = train_act(data, tmp_path / "whole", schedule="constant", steps=8)
    torch.testing.assert_close(weights(extended), weights(whole), rtol=0, atol=0)


def test_a_run_continues_with_a_flag_that_a_new_one_would_refuse(data, tmp_path):
    train(make_config("bc", preset="hu", data=data, out=tmp_path, encoder=RESNET, encoder_lr=0.5, steps=1))
    flags = ["--data", data, "--encoder", RESNET, "--encoder-lr", 0.5, "--steps", 2]
    assert call("train", "bc", "--preset", "hu", *flags, "--out", tmp_path) == 0 and checkpoint_steps(
        tmp_path
    ) == [2]


def test_the_folder_is_locked_before_frames_are_encoded(data, tmp_path, monkeypatch):
    feature_views = imitation.feature_views

    def start_another(*arguments):
        monkeypatch.undo()
        with pytest.raises(rs.RobotstackError, match="Another robotstack process"):
            train_act(data, tmp_path, seed=2, steps=6)
        return feature_views(*arguments)

    monkeypatch.setattr(imitation, "feature_views", start_another)
    assert checkpoint_steps(train_act(data, tmp_path)) == [4]
    assert imitation.feature_views is feature_views


def test_each_rank_draws_its_own_noise():
    def loss(rank):
        policy, group = make_policy("act"), ProcessGroup(Accelerator("cpu"), rank)
        learner = Learner(policy, make_config("act"), group)
        learner.update([random_batch(policy)], 0)
        return learner.take_losses()[0]["l1"]

    assert loss(0) == loss(0) != loss(1)


def test_a_non_finite_loss_stops_training_and_keeps_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    losses, factors = Act.losses, iter([1, 1, 1, 1, 1, torch.nan, 1, 1])
    monkeypatch.setattr(
        Act, "losses", lambda self, batch: {"loss": losses(self, batch)["loss"] * next(factors)}
    )
    with pytest.raises(rs.RobotstackError, match=r"NaN.*step 4, is kept.*--lr"):
        train_act(data, tmp_path, steps=8, checkpoint_every=2)
    assert checkpoint_steps(tmp_path) == [4]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_gpu_out_of_memory_names_the_settings_that_help(data, tmp_path, monkeypatch):
    def exhausted(self, batch):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Act, "losses", exhausted)
    with pytest.raises(rs.RobotstackError, match=r"out of memory.*--batch-size"):
        train_act(data, tmp_path)


@pytest.mark.slow
def test_two_torchrun_processes_match_one_at_twice_the_batch(data, tmp_path):
    arguments = ["train", "act", "--data", data, "--steps", 6, "--log-every", 1, "--finetune", *ACT_FLAGS]
    arguments += ["--model.cvae-layers", 0]  # each process draws its own noise for the latent
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [*launcher, "-m", "robotstack", *map(str, arguments), "--out", tmp_path / "two"], check=True
    )
    assert call(*arguments, "--batch-size", 8, "--out", tmp_path / "one") == 0
    losses = [[row["loss"] for row in metrics(tmp_path / name)] for name in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and len(losses[0]) == 6
    one, two = (
        torch.cat([t.flatten() for t in weights(tmp_path / name).values()]) for name in ("one", "two")
    )
    assert (one - two).abs().mean() < 1e-6  # an update moves a weight by up to 1e-3


BUSY_FIRST_PROCESS = """
import time
from datetime import timedelta
from torch.distributed import distributed_c10d
from robotstack.training.distributed import init_process_group

distributed_c10d._get_default_timeout = lambda backend: timedelta(seconds=1)
with init_process_group("cpu", eager=False) as group:
    time.sleep(4 if group.is_main else 0)
    group.barrier()
"""


@pytest.mark.slow
def test_processes_wait_for_one_that_is_busy_for_longer_than_torch_would(tmp_path):
    """torch's own patience is cut to a second here, and the first process stays away for four."""
    (tmp_path / "busy.py").write_text(BUSY_FIRST_PROCESS)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launcher, tmp_path / "busy.py"], check=True)
