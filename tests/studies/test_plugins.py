"""A lab's own simulated robot and method, which have no MuJoCo, protocol or shifts."""

import json
import os
from pathlib import Path

import pytest

from tests.commands import run

ROBOT = """
import numpy as np
import robotstack as rs
from robotstack.core.robot import SuccessRule

class Slider(rs.Robot):
    spec = rs.RobotSpec(
        "lab/slider", 10.0, ("x",), ("dx",), (-0.2,), (0.2,), False, {"top": (32, 32), "side": (16, 48)},
        ("top", "side"), 8, SuccessRule("last"), simulated=True,
    )

    def reset(self, seed=None):
        self.x = np.random.default_rng(seed).uniform(-1, 1, 1)

    def observe(self, cameras=()):
        images = {name: np.full((*self.spec.cameras[name], 3), 99, np.uint8) for name in cameras}
        return rs.Observation(self.x.copy(), images)

    def act(self, action):
        action = np.clip(action, -0.2, 0.2)
        self.x = self.x + action
        return rs.Step(action, success=bool(abs(self.x[0]) < 0.1))

    def close(self):
        pass

    def expert(self):
        return Centre()

class Centre(rs.Controller):
    def act(self, observation, step):
        return -observation.qpos

rs.register_robot("lab/slider", Slider)
"""
STUDY = """
encoders = ["scratch:test_resnet"]
seeds = [0]
resources = { gpus = 0 }
[[grid]]
method = "gaussian"
tasks = ["lab/slider"]
demos = [2]
shifts = ["field"]
episodes = 2
train = { steps = 2, batch_size = 4 }
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "slider.py").write_text(ROBOT)
    return str(tmp_path / "slider.py")


def test_eval_copes_with_a_robot_that_has_no_protocol_and_no_shifts(plugin, tmp_path):
    env, out = {"ROBOTSTACK_PLUGINS": plugin}, tmp_path / "out"
    command = ["eval", "expert", "--robot", "lab/slider", "--episodes", 2, "--workers", 1, "--out", out]
    assert "shift 'darker'" in run(*command, "--shifts", "darker", env=env, status=2).stderr
    assert run(*command, "--shifts", "all", env=env).stdout.startswith("lab/slider, the expert\nnone  2/2")
    assert "None" not in (out / "report.html").read_text().split("</style>")[1].split("base64")[0]
    assert len(list(out.glob("videos/*.mp4"))) == 2


@pytest.mark.slow
def test_a_study_trains_a_lab_s_method_on_its_robot(plugin, tmp_path):
    env = {"ROBOTSTACK_PLUGINS": plugin + os.pathsep + str(Path("docs/examples/new_policy.py").resolve())}
    (tmp_path / "study.toml").write_text(STUDY)
    run("study", tmp_path / "study.toml", "--out", tmp_path / "out", "--workers", 1, env=env)
    numbers = json.loads((tmp_path / "out/numbers.json").read_text())["numbers"]
    assert [(row["measure"], row["count"]) for row in numbers if row["table"] == "cells"] == [("none", 2)]
