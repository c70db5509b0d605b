"""A run is handed to a colleague, who has nothing else but the data."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from robotstack.core.paths import absolute_paths, relative_paths
from robotstack.training.hardening import randomisation
from robotstack.training.hardening.harden import harden
from tests.commands import call, refusal
from tests.data.recordings import write_dataset
from tests.hardening import scenes
from tests.training.runs import train_act


def same_weights(one, other):
    """Every tensor of the last checkpoints but the optimiser's."""
    last = [max(run.glob("checkpoints/*"), key=lambda path: int(path.name[5:])) for run in (one, other)]
    names = [path.name for path in last[0].glob("*.safetensors") if path.stem != "training"]
    pairs = [[safetensors.torch.load_file(folder / name) for folder in last] for name in names]
    return all(torch.equal(ours[key], theirs[key]) for ours, theirs in pairs for key in ours)


def handed_over(home, run, data, tmp_path):
    """Move the run and its data apart, and delete all else."""
    leaks = [path for path in run.rglob("*") if path.is_file() and bytes(tmp_path) in path.read_bytes()]
    assert not leaks
    (tmp_path / "theirs/inbox").mkdir(parents=True)
    moved = run.rename(tmp_path / "theirs/inbox/run"), data.rename(tmp_path / "theirs/episodes")
    shutil.rmtree(home)
    return moved


@pytest.mark.parametrize("hardens", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_is_repeated_with_those_that_it_came_from(hardens, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(randomisation, "_BANK", 4)
    home = tmp_path / "my lab"
    data = scenes.write(home / "data") if hardens else write_dataset(home / "data", 3)
    for steps in 2, 4:
        train_act(data, home / "first", steps=steps, keep_every=3, schedule="cosine", clip_norm=None)
    run = train_act(data, home / "tuned", init_from=home / "first@3", steps=2, seed=5)
    if hardens:
        run = harden(run, None, home / "hard", steps=10, correct_steps=0, tune_steps=0)
    run, data = handed_over(home, run, data, tmp_path)
    assert "--data" in refusal(capsys, "repeat", run, "--out", tmp_path / "again")
    assert call("repeat", run, "--data", data, "--out", tmp_path / "again") == 0
    assert "bit for bit" in capsys.readouterr().out and same_weights(run, tmp_path / "again")


def test_the_recipe_is_a_config_and_only_the_same_episodes_repeat_it(tmp_path, monkeypatch, capsys):
    home = tmp_path / "lab"
    folders = [write_dataset(home / "data", 3), write_dataset(home / "data/more", 2)]
    monkeypatch.chdir(home)
    run = train_act(["data", folders[1]], "run", validation=0.3, seed=3, max_frames=None).absolute()
    monkeypatch.chdir(tmp_path)
    assert call("train", "act", "--config", run / "recipe.toml", "--out", "again") == 0
    assert same_weights(run, tmp_path / "again")
    run, data = handed_over(home, run, folders[0], tmp_path)
    assert "not the 5" in refusal(capsys, "repeat", run, "--data", data / "more", data, "--out", "other")
    recipe = run / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("seed = 3", "seed = 4"))
    assert call("repeat", run, "--data", data, data / "more", "--out", "other") == 0
    assert "weights differ" in capsys.readouterr().out and not same_weights(run, tmp_path / "other")


@pytest.mark.parametrize("text", ["/dev/ttyUSB0", "/observations/qpos", "ws://host/x", "aloha/insertion"])
def test_what_only_looks_like_a_path_stays(text, tmp_path):
    assert relative_paths({text: [text]}, tmp_path) == {text: [text]}


def test_paths_follow_their_folder(tmp_path):
    stored = relative_paths([f"hf:{tmp_path}/a/my model", f"top={tmp_path}/a/run/x.png"], tmp_path / "a/run")
    assert stored == ["hf:$HERE/../my model", "top=$HERE/x.png"]
    assert absolute_paths(stored, Path("/b/c")) == ["hf:/b/my model", "top=/b/c/x.png"]
