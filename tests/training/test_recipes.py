"""The files in policies/, which users pass to `train --config`."""

import tomllib
from pathlib import Path

import pytest

from robotstack.core.config import to_plain
from robotstack.core.registry import METHODS
from robotstack.training.recipes import make_config

RECIPES = {path: tomllib.loads(path.read_text()) for path in sorted(Path("policies").glob("*.toml"))}


def test_every_method_has_a_recipe():
    assert {values["method"] for values in RECIPES.values()} == set(METHODS)


@pytest.mark.parametrize("path", RECIPES, ids=str)
def test_a_recipe_sets_what_it_names(path):
    values = {key: value for key, value in RECIPES[path].items() if key not in ("method", "preset")}
    config = to_plain(make_config(RECIPES[path]["method"], config=path))
    assert config["model"] | values.pop("model", {}) == config["model"]
    assert {key: config[key] for key in values} == values
