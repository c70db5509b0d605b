from pathlib import Path

import pytest

from robotstack.runtime.record import record
from robotstack.training.recipes import make_config, train


@pytest.fixture(autouse=True)
def errands(use_plugins):
    use_plugins(Path(__file__).with_name("errands.py"))


@pytest.fixture
def trained(errands, tmp_path_factory):
    """The folder of `data` and of a `run` that has learned the three errands. Tests change neither."""
    if not (folder := tmp_path_factory.getbasetemp() / "errands").exists():
        record("toy/errands", folder / "data", 90, workers=1, cameras=[])
        settings = {"encoder": "state", "text_encoder": "toy_words", "steps": 500, "lr": 1e-2}
        model = {"hidden": [64, 64], "squash": False}
        train(
            make_config(
                "bc", data=folder / "data", out=folder / "run", validation=0.04, model=model, **settings
            )
        )
    return folder
