"""The files in policies/, which users pass to `train --config`."""

import tomllib
from pathlib import Path

import pytest

import robotstack as rs
from robotstack.core.config import to_plain, with_defaults
from robotstack.core.files import read_jsonl
from robotstack.core.registry import METHODS
from robotstack.runtime.record import record
from robotstack.training.recipes import make_config, train
from tests.policies.tiny import RESNET, VIT

RECIPES = {path: tomllib.loads(path.read_text()) for path in sorted(Path("policies").glob("*.toml"))}


def test_every_method_has_a_recipe():
    assert {values["method"] for values in RECIPES.values()} == set(METHODS)


@pytest.mark.parametrize("path", RECIPES, ids=str)
def test_a_recipe_sets_what_it_names(path):
    values = {key: value for key, value in RECIPES[path].items() if key not in ("method", "preset")}
    config = to_plain(make_config(RECIPES[path]["method"], config=path))
    assert config["model"] | values.pop("model", {}) == config["model"]
    assert {key: config[key] for key in values} == values


@pytest.mark.slow
@pytest.mark.parametrize("path", RECIPES, ids=str)
def test_a_recipe_takes_a_few_updates(path, data, tmp_path):
    """With its own network and optimiser, on small frames, and with a tiny encoder in place of its own."""
    method = RECIPES[path]["method"]
    recipe = make_config(method, config=path)
    settings = {"encoder": VIT if "vit" in recipe.encoder else RESNET, "out": tmp_path / "run", "workers": 1}
    if "simulator" not in recipe.NEEDS:
        settings |= {"data": data, "demos": None, "steps": 2, "select_episodes": 0}
    else:
        settings |= {"steps": 500, "seed_steps": 0, "eval_episodes": 0, "update_every": 50, "buffer": 1000}
        task, size = "metaworld/door-open", (32, 32)
        if "demonstrations" in recipe.NEEDS:
            record(task, tmp_path / "data", 1, image_size=size, workers=1)
            settings |= {"data": tmp_path / "data", "bc_updates": 2}
        else:
            settings |= {"robot": task, "image_size": size}
    run = train(make_config(method, config=path, **settings))
    assert rs.load_policy(run).method == method
    assert any("loss" in name for row in read_jsonl(run / "metrics.jsonl") for name in row)


def test_a_stored_config_gets_the_default_of_each_setting_that_it_lacks():
    config = make_config("rot", preset="hu")
    filled = with_defaults(type(config), {"noise_decisions": None, "close_up": None})
    assert (filled["demos"], filled["close_up"], filled["noise_decisions"]) == (1, False, None)
    assert filled["model"] == to_plain(config.model)
