import json

import pytest
from torch import nn

import robotstack as rs
from robotstack.core.seeds import EVALUATION_SEED, SELECTION_SEED
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.statistics import Score
from robotstack.runtime.record import record
from robotstack.training.recipes import make_config, train
from robotstack.training.rollouts import Selection
from tests.commands import call
from tests.policies.tiny import ACT_FLAGS, RESNET
from tests.training.runs import checkpoint_steps, metrics


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kitchen")
    record("kitchen/sdoor_open", folder, 2, protocol="burns", frame_every=25, workers=1)
    return folder


@pytest.fixture(scope="module")
def drawer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawer")
    record("metaworld/drawer-close", folder, 8, cameras=[], workers=1)
    return folder


def test_hu_learns_a_task_from_state(drawer, tmp_path):
    flags = ["--preset", "hu", "--encoder", "state", "--steps", 300]
    assert call("train", "bc", "--data", drawer, *flags, "--out", tmp_path / "run") == 0
    policy = rs.load_policy(tmp_path / "run")
    assert isinstance(policy.norm, nn.LayerNorm)
    assert [layer.out_features for layer in policy.layers] == [512, 256, 128, 4]
    summary = evaluate(tmp_path / "run", tmp_path / "eval", episodes=5, videos=0, workers=1)
    assert summary.conditions["none"].successes >= 4 and summary.policy.checkpoint == "final"


@pytest.mark.slow
def test_burns_keeps_the_best_checkpoint_and_labels_it_apart(kitchen, tmp_path, monkeypatch):
    rates, seeds = iter([0.2, 0.6, 0.6, 0.4]), []

    def scripted(self):
        seeds.extend(rollout.seed for rollout in self._rollouts)
        return Score(5, 0, next(rates), None, None, None, 0.0, None)

    monkeypatch.setattr(Selection, "score", scripted)
    settings = {"preset": "burns", "encoder": RESNET, "steps": 8, "select_every": 2, "workers": 1}
    run = train(make_config("bc", data=kitchen, out=tmp_path / "run", **settings))
    policy = rs.load_policy(run)
    assert (
        isinstance(policy.norm, nn.BatchNorm1d) and policy.norm.num_features == policy.encoder.pooled_dim + 9
    )
    assert policy.encoder.config.preprocessing.crop_from == 256
    assert checkpoint_steps(run) == [6, 8]  # the later of the two best, and the last
    assert set(seeds) == set(range(SELECTION_SEED, SELECTION_SEED + 50))
    for which, label, step in ("auto", "best", 6), ("final", "final", 8):
        evaluate(run, tmp_path / which, episodes=1, checkpoint=which, videos=0, workers=1)
        summary = json.loads((tmp_path / which / "summary.json").read_text())
        assert (summary["policy"]["checkpoint"], summary["policy"]["step"]) == (label, step)
        assert summary["first_seed"] == EVALUATION_SEED


def test_act_trains_and_is_selected_on_another_robot(kitchen, tmp_path):
    flags = ["--steps", 2, "--select-episodes", 1, "--model.chunk", 25, *ACT_FLAGS]
    assert call("train", "act", "--data", kitchen, "--out", tmp_path, *flags) == 0
    assert metrics(tmp_path)[-1]["selection_return"] != 0
    assert rs.load_policy(tmp_path, checkpoint="best").chunk == 25


def test_bc_fine_tunes_on_aloha_data_within_the_demonstrated_range(data, tmp_path):
    run = train(
        make_config(
            "bc", preset="hu", data=data, out=tmp_path, encoder=RESNET, finetune=True, steps=3, batch_size=4
        )
    )
    episode = rs.open_dataset(data)[0]
    action = rs.load_policy(run).predict(rs.Observation(episode.qpos[0], {"top": episode.image("top", 0)}))
    assert action.shape == (1, 14) and action.min() > -0.6 and action.max() < 0.3
