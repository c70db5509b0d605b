import json
import shutil
import tomllib

import h5py
import numpy as np
import pytest

from robotstack.training.recipes import make_config
from tests.commands import call, contents, refusal, run
from tests.data import aloha_files
from tests.policies.tiny import ACT_FLAGS
from tests.shared_files import CHECKOUT


@pytest.fixture
def refused(data, tmp_path, capsys):
    """The message that refuses a training, which must leave the disk as it was."""

    def attempt(*flags):
        before = contents(tmp_path)
        message = refusal(
            capsys,
            "train",
            "act",
            "--data",
            data,
            "--out",
            tmp_path / "run",
            "--steps",
            2,
            *ACT_FLAGS,
            *flags,
        )
        assert contents(tmp_path) == before
        return message

    return attempt


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--encoder", "resnet19"], "Did you mean 'resnet18'"),
        (["--encoder", "timm:resnet19"], "no architecture"),
        (["--encoder", "state"], "privileged state"),
        (["--preset", "tiny"], "small, fast, published"),
        (["--demos", 5], "Give 1 to 4"),
        (["--cameras", "wrist"], "Choose from: top"),
        (["--steps", 0], "steps is 0"),
        (["--lr", "nan"], "lr is nan"),
        (["--model.heads", 5], "multiple"),
        (["--device", "cuda:99"], "no device"),
        (["--robot", "aloha/insertion"], "recorded with the task test/reach"),
        (["--select-episodes", 2], "--robot"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--encoder-lr", 0.1], "--encoder-lr has an effect only with --finetune"),
        (["--select-every", 5], "only with --select-episodes"),
        (["--validation", 0, "--validate-every", 5], "only with --validation"),
        (["--finetune", "--cache-gb", 1], "only with a frozen"),
        (["--encoder", "state", "--colour-jitter", 0.1], "only with a vision encoder"),
        (["--model.cvae-layers", 0, "--model.latent", 3], "--model.latent has"),
        (["--compile", "always"], "only on a GPU"),
    ],
)
def test_a_wrong_setting(refused, flags, named):
    assert named in refused(*flags)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("stepz = 3", "Did you mean 'steps'"),
        ("[model]\nchunks = 3", "Did you mean 'model.chunk'"),
        ("steps = 'many'", "steps is 'many'"),
        ("steps = ", "not valid TOML"),
        ("method = 'bc'", "robotstack train bc"),
    ],
)
def test_a_wrong_recipe(refused, tmp_path, text, named):
    (tmp_path / "recipe.toml").write_text(text)
    assert named in refused("--config", tmp_path / "recipe.toml")


def test_a_method_may_be_typed_in_capitals(tmp_path):
    (tmp_path / "recipe.toml").write_text("method = 'Act'\nsteps = 7")
    assert make_config("ACT", config=tmp_path / "recipe.toml") == make_config("act", steps=7)


def test_an_empty_folder(refused, tmp_path):
    assert "holds no episode" in refused("--data", tmp_path)


@pytest.mark.parametrize("damage", ["truncated", "nan", "cameras", "joints"])
def test_a_bad_episode_is_named(refused, tmp_path, damage):
    path = aloha_files.write_folder(tmp_path / "data", "mobile") / "episode_1.hdf5"
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:5000])
    elif damage == "nan":
        with h5py.File(path, "r+") as file:
            file["action"][3, 3] = np.nan
    else:
        aloha_files.write_episode(
            path, "mobile", **{"cameras": ["cam_high"]} if damage == "cameras" else {"arms": 1}
        )
    assert "episode_1.hdf5" in refused("--data", path.parent)


def test_a_folder_that_holds_something_else(refused, data, tmp_path):
    assert call("train", "act", "--data", data, "--out", tmp_path / "run", "--steps", 2, *ACT_FLAGS) == 0
    assert "settings.lr is 0.001 there and 0.5 here" in refused("--lr", 0.5)
    assert "gone past 1 steps" in refused("--steps", 1)
    fewer = shutil.copytree(data, tmp_path / "fewer", ignore=shutil.ignore_patterns("*3.hdf5"))
    assert "data.episodes is 4 there" in refused("--data", fewer)
    assert "other files" in refused("--out", fewer)


def test_weights_that_will_not_download(data, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run("train", "act", "--data", data, "--out", tmp_path / "run", status=2, env=offline)
    assert "timm/resnet18.a1_in1k" in result.stderr and "--weights" in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_flag_overrides_the_file_which_overrides_the_preset(data, tmp_path):
    recipe = tmp_path / "recipe.toml"
    text = (
        f"preset = 'published'\ndata = '{data}'\nsteps = 9\nseed = 5\n[model]\nchunk = 3\ncvae_layers = 1\n"
    )
    recipe.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert call("train", "act", "--config", recipe, "--steps", 1, "--out", tmp_path / "run", *ACT_FLAGS) == 0
    config = json.loads((tmp_path / "run/run.json").read_text())["config"]
    assert (config["steps"], config["seed"], config["lr"], config["finetune"]) == (1, 5, 1e-5, True)
    assert (config["model"]["width"], config["model"]["chunk"], config["model"]["dropout"]) == (32, 3, 0.1)


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("policies/*.toml")), ids=lambda path: path.name)
def test_every_shipped_recipe_loads(path):
    values = tomllib.loads(path.read_text())
    config = make_config(values["method"], config=path)
    assert config.encoder == values.get("encoder", "resnet18") and config.steps == values.get(
        "steps", config.steps
    )
