import json

import pytest

import robotstack as rs
from robotstack import demo
from robotstack.policies.runs import find_checkpoint
from robotstack.training.recipes import make_config, train
from tests.commands import call
from tests.policies.tiny import RESNET

FLAGS = ("--encoder", RESNET, "--demos", 3, "--steps", 2, "--episodes", 1, "--shift-episodes", 1)


@pytest.mark.slow
def test_the_demo_ends_hardened_and_one_that_began_plain_stays_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "ALL_SHIFTS", "darker")
    new, old = tmp_path / "new", tmp_path / "old"
    assert call("demo", "--out", new, *FLAGS, "--harden-steps", 10) == 0
    assert str(new / "report.html") in capsys.readouterr().out
    assert rs.load_policy(new / "run").scene_filter.config.cameras == ("top",)
    assert json.loads((new / "eval/summary.json").read_text())["policy"]["run"] == str(new / "run")
    assert "eval_plain/report.html" in (new / "report.html").read_text()

    old.mkdir()
    (new / "data").rename(old / "data")
    train(
        make_config(
            "act", preset="small", data=old / "data", out=old / "run", encoder=RESNET, demos=3, steps=2
        )
    )
    assert call("demo", "--out", old, *FLAGS) == 0
    assert "scene_filter" not in find_checkpoint(old / "run").transforms
    assert (old / "eval/report.html").exists()
