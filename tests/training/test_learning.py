import dataclasses

import h5py
import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.encoders.base import Encoder
from robotstack.encoders.factory import make_encoder
from robotstack.methods.act.config import ActTrainConfig
from robotstack.policies.acceleration import Accelerator
from robotstack.training.demonstrations import describe_policy, open_demonstrations
from robotstack.training.samples import Samples
from tests.data import aloha_files, recordings
from tests.policies.tiny import ACT, RESNET, VIT
from tests.training.runs import metrics, train_act, weights


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("encoder", [RESNET, VIT])
def test_act_overfits_episodes_that_only_the_image_tells_apart(tmp_path, encoder, finetune):
    targets = np.random.default_rng(0).uniform(-1, 0.2, (3, 14))
    for number, target in enumerate(targets):
        steps = recordings.transitions(
            6, draw=lambda row, size, n=number: np.roll(aloha_files.picture(7 * n, size), n, 2)
        )
        steps = [
            dataclasses.replace(t, action=target, step=dataclasses.replace(t.step, action=target))
            for t in steps
        ]
        recordings.save(tmp_path / f"data/episode_{number}.hdf5", steps)
    settings = {"steps": 150, "lr": 5e-3, "encoder_lr": 1e-4, "validation": 0, "batch_size": 8}
    model = dataclasses.asdict(ACT) | {"kl_weight": 0.1}
    run = train_act(
        tmp_path / "data", tmp_path / "run", encoder=encoder, finetune=finetune, model=model, **settings
    )

    policy = rs.load_policy(run, device="cpu")
    for episode, target in zip(rs.open_dataset(tmp_path / "data"), targets, strict=True):
        chunk = policy.predict(rs.Observation(episode.qpos[0], {"top": episode.image("top", 0)}))
        assert np.abs(chunk - target).mean() < 0.2 * np.abs(targets - targets.mean(0)).mean()
    torch.manual_seed(0)
    start, end = make_encoder(encoder).state_dict(), policy.encoder.state_dict()
    changed = [name for name in start if not torch.equal(start[name], end[name])]
    assert bool(changed) == finetune and not any("running_" in name for name in changed)


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("variant", aloha_files.VARIANTS)
def test_red_stays_red_from_each_aloha_to_the_encoder(tmp_path, monkeypatch, variant, finetune):
    monkeypatch.setenv("ROBOTSTACK_CACHE", str(tmp_path / "cache"))
    inputs, preprocess = [], Encoder.preprocess

    def watched(self, images):
        pixels = preprocess(self, images)
        if images.shape[1:3] == aloha_files.SIZE and not images.is_meta:
            inputs.extend(((pixels - self.shift) / self.scale).permute(0, 2, 3, 1).numpy())
        return pixels

    monkeypatch.setattr(Encoder, "preprocess", watched)
    data = aloha_files.write_folder(tmp_path / "data", variant, 2)
    train_act(data, tmp_path / "run", steps=1, finetune=finetune, drop_base=True)
    assert inputs
    for image in inputs:
        np.testing.assert_allclose(aloha_files.red_patch(image), aloha_files.RED, atol=12)


def test_a_joint_that_never_moves_stays_bounded(tmp_path):
    folder = aloha_files.write_folder(tmp_path / "data", "act_sim", arms=1)
    for path in folder.iterdir():
        with h5py.File(path, "r+") as file:
            file["action"][:, 2] = file["observations/qpos"][:, 2] = 0.5
    policy = rs.load_policy(train_act(folder, tmp_path / "run"), device="cpu")
    episode = rs.open_dataset(folder)[0]
    images, tick = {"top": episode.image("top", 0)}, np.eye(7)[2] * 2 * np.pi / 4096
    still, nudged = (
        policy.predict(rs.Observation(qpos, images)) for qpos in (episode.qpos[0], episode.qpos[0] + tick)
    )
    assert np.abs(nudged - still).max() < 0.05 and np.abs(nudged[:, 2] - 0.5).max() < 0.05


@pytest.mark.parametrize("resident", [False, True])
def test_a_sample_is_a_framed_row_and_the_applied_actions_from_there(tmp_path, resident):
    for number, rows in enumerate([7, 11]):
        recordings.save(
            tmp_path / f"episode_{number}.hdf5", recordings.transitions(rows, seed=number, every=3)
        )
    dataset = open_demonstrations([tmp_path], None)
    samples = Samples(dataset, describe_policy(dataset, ActTrainConfig(), True), 4, None, Accelerator("cpu"))
    if resident:
        samples.hold_if_small(2)
    expected = [(episode, row) for episode in dataset for row in range(0, len(episode), 3)]
    (batch,) = samples.batches([np.arange(len(samples))], 2)
    assert len(samples) == len(expected)
    for index, (episode, row) in enumerate(expected):
        actions = episode.applied_action[row : row + 4]
        np.testing.assert_allclose(batch["actions"][index][~batch["padded"][index]], actions, atol=1e-6)
        np.testing.assert_allclose(batch["qpos"][index], episode.qpos[row], atol=1e-6)
        np.testing.assert_array_equal(batch["images.top"][index], episode.image("top", row))


def test_the_log_has_the_held_out_error_and_the_timing(data, tmp_path):
    run = train_act(data, tmp_path / "held", validation=0.25, validate_every=2)
    assert [row["step"] for row in metrics(run) if row["validation_l1"] > 0] == [2, 4]
    assert all(0 <= row["data_wait_seconds"] < row["update_seconds"] for row in metrics(run))


def test_several_folders_train_as_one(data, tmp_path):
    for number in range(4):
        (tmp_path / f"part{number // 2}").mkdir(exist_ok=True)
        (tmp_path / f"part{number // 2}/episode_{number % 2}.hdf5").symlink_to(
            data / f"episode_{number}.hdf5"
        )
    parts = train_act([tmp_path / "part0", tmp_path / "part1"], tmp_path / "parts", validation=0)
    whole = train_act(data, tmp_path / "whole", validation=0)
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)
