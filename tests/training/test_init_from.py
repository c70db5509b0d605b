import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.data.dataset import episode_path
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.runs import Derivation, Progress
from robotstack.training.hardening.camera_filter import CameraFilter, Filtered
from robotstack.training.hardening.scene_filter import SceneFilter, SceneFilterConfig
from robotstack.training.recipes import make_config, train
from tests.commands import call, contents
from tests.data.recordings import SPEC, save, transitions, write_dataset
from tests.policies.tiny import RESNET
from tests.training.runs import train_act, weights

MODELS = {
    "act": {"chunk": 5, "width": 16, "feed_forward": 16, "encoder_layers": 1},
    "bc": {"hidden": [8], "proprioception": True, "norm": "layer"},
    "flow": {"chunk": 5, "width": 16, "feed_forward": 16, "encoder_layers": 1, "decoder_layers": 1},
}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train_act(data, tmp_path_factory.mktemp("origin"), lr=0.002)


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    """Other episodes, in which the first action goes a hundred times as far."""
    folder, scale = tmp_path_factory.mktemp("wider"), np.array([100] + [1] * 13)
    for number in range(2):
        steps = transitions(seed=10 + number)
        steps = [replace(each, step=replace(each.step, action=each.action * scale)) for each in steps]
        save(episode_path(folder, number), steps)
    return folder


def prediction(run, data):
    episode = rs.open_dataset(data)[0]
    seen = rs.Observation(episode.qpos[3], {"top": episode.image("top", 3)})
    return rs.load_policy(run, device="cpu").predict(seen, seed=1)


@pytest.mark.parametrize("method", MODELS)
def test_changed_statistics_do_not_change_what_it_predicts(data, wider, tmp_path, method, capsys):
    settings = {"encoder": RESNET, "batch_size": 2, "model": MODELS[method], "steps": 1}
    first = train(make_config(method, data=data, out=tmp_path / "first", **settings))
    before = contents(first)
    second = train(make_config(method, data=wider, out=tmp_path / "second", init_from=first, lr=0, steps=1))
    np.testing.assert_allclose(prediction(second, wider), prediction(first, wider), atol=1e-6)
    growth = weights(second)["action_std"] / weights(first)["action_std"]
    assert (growth[0] > 20) == (method == "act") and growth[1] == 1
    assert ("cannot be rescaled" in capsys.readouterr().err) == (method != "act")
    assert contents(first) == before


def test_it_takes_the_runs_settings_and_continues_once_that_run_is_gone(run, data, tmp_path):
    def start(out, steps):
        flags = ["--init-from", f"{moved}@last", "--schedule", "constant", "--model.dropout", 0.1]
        assert call("train", "act", "--data", data, *flags, "--steps", steps, "--out", tmp_path / out) == 0

    moved = shutil.copytree(run, tmp_path / "moved")
    start("whole", 4)
    start("broken", 2)
    shutil.rmtree(moved)
    start("broken", 4)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)
    stored = json.loads((tmp_path / "broken/run.json").read_text())
    assert (stored["config"]["lr"], stored["config"]["model"]["width"]) == (0.002, 32)
    assert (stored["origin"]["run"], stored["origin"]["step"]) == ("$HERE/../moved", 4)


def test_an_imported_run_gets_the_originals_settings(run, data, tmp_path):
    save_checkpoint(tmp_path / "checkpoints/step_0", rs.load_policy(run, device="cpu"), Progress())
    config = make_config("act", data=data, init_from=tmp_path)
    assert (config.lr, config.batch_size, config.finetune, config.model.width) == (1e-5, 8, True, 32)


def test_another_origin_is_another_run(run, data, tmp_path):
    second = train(make_config("act", data=data, out=tmp_path / "second", init_from=run, steps=1))
    third = train(make_config("act", data=data, out=tmp_path / "third", init_from=second, steps=1))
    with pytest.raises(rs.RobotstackError, match=r"holds another run.*init_from"):
        train(make_config("act", data=data, out=third, init_from=run, steps=2))


def test_a_hardened_run_stays_hardened_and_learns_from_filtered_frames(run, data, tmp_path, monkeypatch):
    policy = rs.load_policy(run, device="cpu")
    policy.set_transforms([SceneFilter(SceneFilterConfig(("top",)), policy), policy.relative_actions])
    policy.derivation = Derivation(str(run), ())
    save_checkpoint(tmp_path / "hard/checkpoints/step_4", policy, Progress(4))
    monkeypatch.setattr(CameraFilter, "forward", lambda self, frame, qpos: Filtered(255 - frame, {}))
    inverted = tmp_path / "inverted"
    for number, episode in enumerate(rs.open_dataset(data)):
        steps = transitions(
            seed=number, draw=lambda row, size, own=episode: 255 - own.image("top", min(row, 11))
        )
        save(episode_path(inverted, number), steps, lossless=True)
    hard = train(make_config("act", data=data, out=tmp_path / "a", init_from=tmp_path / "hard", steps=2))
    plain = train(make_config("act", data=inverted, out=tmp_path / "b", init_from=run, steps=2))
    torch.testing.assert_close(weights(hard), weights(plain), rtol=0, atol=0)
    assert rs.load_policy(hard, device="cpu").scene_filter


@pytest.mark.parametrize(
    ("method", "flags", "words"),
    [
        ("bc", [], "is a run of act"),
        ("act", ["--model.width", 64], "width is 32 there and 64 here"),
        ("act", ["--model.heads", 4], "heads is 2 there and 4 here"),
        ("act", ["--encoder", "resnet18"], "leave out --encoder"),
        ("act", ["--weights", "file.pt"], "only without --init-from"),
    ],
)
def test_another_network_is_refused(run, data, tmp_path, capsys, method, flags, words):
    assert call("train", method, "--data", data, "--init-from", run, *flags, "--out", tmp_path / "new") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_data_that_does_not_fit_is_refused_with_the_command_that_mends_it(run, tmp_path, capsys):
    fast = write_dataset(tmp_path / "fast", 1, spec=replace(SPEC, rate_hz=100.0))
    flags = ["--init-from", run, "--steps", 1, "--out", tmp_path / "new"]
    assert call("train", "act", "--data", fast, *flags) == 2
    message = capsys.readouterr().err
    assert "50 Hz for the policy, and 100 Hz for the data" in message
    assert call(*message.split("`")[1].split()[1:]) == 0
    assert call("train", "act", "--data", tmp_path / "fast_matched", *flags) == 0


def test_a_run_is_never_its_own_origin(run, data):
    with pytest.raises(rs.RobotstackError, match="never changes"):
        make_config("act", data=data, out=run, init_from=run)
