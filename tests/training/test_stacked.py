"""Heads that train as one batched model learn what each would alone."""

from unittest import mock

import pytest
import torch

from robotstack.training.imitation import imitate
from robotstack.training.recipes import make_config, train
from tests.policies.tiny import saved_resnet
from tests.training.runs import metrics, weights

HEADS = [(0, 2), (1, 2), (1, 4)]  # seed and demonstrations


@pytest.fixture(scope="module", params=[True, False], ids=["as on a GPU", "in turn"])
def stacking(request):
    with mock.patch("robotstack.training.imitation._stacking_pays", return_value=request.param):
        yield


@pytest.fixture(scope="module", params=["hu", "burns"])
def configs(request, stacking, data, tmp_path_factory):
    settings = {"preset": request.param, "data": data, "select_episodes": 0, "batch_size": 8, "log_every": 3}
    settings |= saved_resnet(tmp_path_factory.mktemp("weights"))
    return lambda folder, steps=6: [
        make_config("bc", **settings, seed=seed, demos=demos, steps=steps, out=folder / f"{seed}_{demos}")
        for seed, demos in HEADS
    ]


@pytest.fixture(scope="module")
def together(configs, tmp_path_factory):
    chosen = configs(tmp_path_factory.mktemp("together"))
    imitate(*chosen)
    return [config.out for config in chosen]


def test_each_head_ends_as_it_would_alone(configs, together, tmp_path):
    for config, run in zip(configs(tmp_path), together, strict=True):
        alone = train(config)
        torch.testing.assert_close(weights(run), weights(alone), atol=2e-4, rtol=1e-3)
        assert [row["loss"] for row in metrics(run)] == pytest.approx(
            [row["loss"] for row in metrics(alone)], 1e-3
        )
    assert not torch.equal(*(weights(run)["layers.0.weight"] for run in together[1:]))


def test_heads_continue_exactly_from_their_own_checkpoints(configs, together, tmp_path):
    imitate(*configs(tmp_path, steps=2))
    imitate(*configs(tmp_path, steps=4)[1:])
    imitate(*configs(tmp_path))
    for config, run in zip(configs(tmp_path), together, strict=True):
        torch.testing.assert_close(weights(config.out), weights(run), atol=0, rtol=0)
