"""Training, prediction, serving and export run the checkpoint's one list of transforms."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import robotstack as rs
from robotstack.data.dataset import episode_path
from robotstack.data.images import as_stored
from robotstack.policies.runs import find_checkpoint
from robotstack.serving.client import RemotePolicy, find_server
from robotstack.serving.export import onnx_inputs
from robotstack.serving.server import serving
from robotstack.training.recipes import make_config, train
from tests.commands import call, refusal
from tests.data.recordings import save, transitions, write_dataset
from tests.policies.tiny import ACT_FLAGS
from tests.training.runs import metrics, train_act, weights

EXAMPLE = Path("docs/examples/new_transform.py")


class Negative(rs.Transform):
    name = "negative"

    def frame(self, camera, frame, qpos):
        return 255 - frame


class Relative(rs.Transform):
    name = "relative"

    def inputs(self, batch):
        return batch | ({"actions": batch["actions"] - batch["qpos"][:, None]} if "actions" in batch else {})

    def outputs(self, actions, batch):
        return actions + batch["qpos"][:, None]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 3)


@pytest.fixture(autouse=True)
def registered(use_plugins):
    use_plugins(EXAMPLE)
    rs.register_transform(Negative)
    rs.register_transform(Relative)


def observation(data, row=3):
    episode = rs.open_dataset(data)[0]
    return rs.Observation(episode.qpos[row], {"top": episode.image("top", row)})


def test_a_plain_policy_is_shown_its_frames_as_a_recording_would_hold_them(data, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    seen = replace(observation(data), images={"top": noise})
    for name, settings, expected in [("a", {}, as_stored(noise)), ("b", {"match_jpeg": False}, noise)]:
        policy = rs.load_policy(train_act(data, tmp_path / name, **settings))
        np.testing.assert_array_equal(policy.preprocess(seen).images["top"], expected)


@pytest.mark.parametrize("settings", [{}, {"cache_gb": 0}], ids=["cached", "on the fly"])
def test_learning_through_a_transform_is_learning_from_transformed_frames(data, tmp_path, settings):
    for number, episode in enumerate(rs.open_dataset(data)):
        steps = transitions(
            seed=number, draw=lambda row, size, own=episode: 255 - own.image("top", min(row, 11))
        )
        save(episode_path(tmp_path / "negatives", number), steps, lossless=True)
    settings = settings | {"match_jpeg": False}
    through = train_act(data, tmp_path / "a", transforms=["negative"], **settings)
    direct = train_act(tmp_path / "negatives", tmp_path / "b", **settings)
    torch.testing.assert_close(weights(through), weights(direct), rtol=0, atol=0)
    np.testing.assert_array_equal(
        rs.load_policy(through).predict(observation(data)),
        rs.load_policy(direct).predict(observation(tmp_path / "negatives")),
    )


def test_a_transform_of_the_actions_is_undone_in_predictions(tmp_path):
    """The joints are random, and each action is a fixed step from them, so only that step is learned."""
    step, random = np.linspace(0.1, 0.2, 14), np.random.default_rng(0)
    for number in range(3):
        rows = [
            replace(
                each,
                observation=replace(each.observation, qpos=qpos),
                step=replace(each.step, action=qpos + step),
            )
            for each, qpos in zip(transitions(seed=number), random.normal(size=(12, 14)), strict=True)
        ]
        save(episode_path(tmp_path / "data", number), rows)
    settings = {
        "encoder": "scratch:test_resnet",
        "model": {"hidden": [4], "proprioception": True},
        "steps": 1,
        "batch_size": 2,
    }
    settings |= {"transforms": ["relative"], "validation": 0.3}
    run = train(make_config("bc", preset="hu", data=tmp_path / "data", out=tmp_path / "run", **settings))
    seen = replace(observation(tmp_path / "data"), qpos=np.full(14, 5.0))
    np.testing.assert_allclose(rs.load_policy(run).predict(seen)[0], 5 + step, atol=0.0101)
    assert max(metrics(run)[-1]["validation_by_joint"].values()) < 0.0101


def test_the_example_works_in_train_serve_and_export(data, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    run, flags = tmp_path / "run", ["--transforms", "white_balance", "--steps", 2, *ACT_FLAGS]
    assert call("train", "act", "--data", data, "--out", run, *flags) == 0
    stored = json.loads((find_checkpoint(run).folder / "policy.json").read_text())["transforms"]
    assert [(each["name"], each["plugin"]) for each in stored] == [
        ("jpeg_matching", None),
        ("white_balance", EXAMPLE.name),
        ("relative_actions", None),
    ]
    policy, usual = rs.load_policy(run), observation(data, 0)
    dim = replace(usual, images={"top": (usual.images["top"] * [0.5, 0.7, 0.6]).astype(np.uint8)})
    colour = np.mean([episode.image("top", 0).mean((0, 1)) for episode in rs.open_dataset(data)], 0)
    np.testing.assert_allclose(policy.preprocess(dim).images["top"].mean((0, 1)), colour, atol=1.5)
    with serving(run, port=0) as address, closing(RemotePolicy(find_server(address))) as remote:
        np.testing.assert_array_equal(remote.predict(dim), policy.predict(dim))
    assert call("export", run, "--out", tmp_path / "policy.onnx") == 0
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, onnx_inputs(policy, [dim]))
    np.testing.assert_allclose(actions[0], policy.predict(dim), atol=1e-4)


def test_mistakes_name_the_transform(data, tmp_path, capsys, monkeypatch):
    def refused(*flags):
        return refusal(capsys, "train", "act", "--data", data, "--out", tmp_path / "new", *flags)

    assert "Did you mean 'negative'" in refused("--transforms", "negativ")
    rs.register_transform(Negative, name="other")
    assert 'needs `name = "other"`' in refused("--transforms", "other", *ACT_FLAGS)
    plain, run = (
        train_act(data, tmp_path / "plain"),
        train_act(data, tmp_path / "run", transforms=["white_balance"]),
    )
    assert "learned without the transform negative" in refused(
        "--init-from", plain, "--transforms", "negative"
    )
    monkeypatch.setattr(Negative, "frame", lambda self, camera, frame, qpos: frame / 255)
    assert "'negative' must return a uint8" in refused(
        "--transforms", "negative", "--cache-gb", 0, "--steps", 1, *ACT_FLAGS
    )
    path = find_checkpoint(run).folder / "policy.json"
    text = path.read_text()
    for name, words in [("absent", "plug-in new_transform.py, which is not loaded"), ("../x", "cannot name")]:
        path.write_text(text.replace('"white_balance"', f'"{name}"'))
        with pytest.raises(rs.RobotstackError, match=words):
            rs.load_policy(run)
