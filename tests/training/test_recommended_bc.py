"""The recommended preset, and what it adds to BC: a grid of tokens, chunks and the absolute error."""

import pytest
import torch

import robotstack as rs
from robotstack.training.recipes import find_method, make_config, train
from tests.policies.tiny import RESNET
from tests.training.runs import metrics


def test_it_learns_chunks_from_cached_tokens(data, tmp_path):
    run = train(
        make_config(
            "bc",
            preset="recommended",
            data=data,
            out=tmp_path,
            encoder=RESNET,
            steps=100,
            log_every=10,
            batch_size=16,
        )
    )
    episode, policy = rs.open_dataset(data)[0], rs.load_policy(run)
    assert policy.predict(rs.Observation(episode.qpos[0], {"top": episode.image("top", 0)})).shape == (2, 14)
    assert metrics(run)[-1]["loss"] < metrics(run)[0]["loss"] / 2
    batch = policy.collate([rs.Observation(episode.qpos[0], {"top": episode.image("top", 0)})])
    with torch.no_grad():
        batch["actions"] = (policy(batch) + 0.5) * policy.action_std + policy.action_mean
        assert policy.losses(batch)["loss"].item() == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("method", ["act", "bc", "flow", "drqv2", "rot"])
def test_the_recommended_preset_is_the_default(method):
    assert make_config(method) == find_method(method).presets["recommended"]
