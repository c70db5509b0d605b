"""A stranger's files, in every command."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import robotstack as rs
from robotstack.testing import RobotContract
from tests.commands import call, refusal

ARM, POLICY = Path("docs/examples/new_robot.py"), Path("docs/examples/new_policy.py")
DOT = Path(__file__).with_name("simulated_plugin.py")
TINY = ["--encoder", "scratch:test_resnet", "--device", "cpu", "--lr", 0.01]


class TestTheExamples(RobotContract):
    @pytest.fixture(params=["example/arm", "lab/dot"])
    def robot(self, request, use_plugins):
        use_plugins(ARM, DOT)
        with rs.make_robot(request.param) as robot:
            yield robot


def test_an_arm_and_a_policy_work_from_recording_to_a_trial(use_plugins, tmp_path, capsys):
    use_plugins(ARM, POLICY)
    assert call("list", "robots", "--json") == 0
    assert "example/arm" in [row["name"] for row in json.loads(capsys.readouterr().out)]
    arm, data, run = ["--robot", "example/arm", "--steps", 20, "--yes"], tmp_path / "data", tmp_path / "run"
    assert call("record", *arm, "--episodes", 1, "--out", data) == 0
    (episode,) = rs.open_dataset(data)
    assert len(episode.frame_rows) == 20 and episode.info.operator == "expert"
    assert np.abs(np.diff(episode.applied_action, axis=0)).max() <= 2.0 / 20 + 1e-9
    assert np.ptp(episode.times) >= 18 / 20
    assert call("train", "gaussian", "--data", data, "--steps", 60, *TINY, "--out", run) == 0
    assert call("deploy", run, *arm, "--device", "cpu", "--out", tmp_path / "rollouts") == 0
    assert rs.open_dataset(tmp_path / "rollouts")[0].final.qpos[0] > 0.2
    assert "runs in real time" in refusal(
        capsys, "eval", run, "--robot", "example/arm", "--out", tmp_path / "no"
    )


@pytest.mark.slow
def test_a_simulator_is_recorded_and_evaluated_and_a_sampling_policy_repeats(use_plugins, tmp_path):
    use_plugins(DOT, POLICY)
    data, run = tmp_path / "data", tmp_path / "run"
    assert call("record", "--robot", "lab/dot", "--episodes", 4, "--workers", 1, "--out", data) == 0
    assert all(e.info.success and len(e.frame_rows) == 12 for e in rs.open_dataset(data))
    assert call("train", "gaussian", "--data", data, "--steps", 5, *TINY, "--out", run) == 0
    for workers in (1, 2):
        flags = ["--episodes", 2, "--workers", workers, "--keep-failed", "--out", tmp_path / f"by_{workers}"]
        assert call("record", "--robot", "lab/dot", "--operator", run, *flags) == 0
    one, two = ([e.action for e in rs.open_dataset(tmp_path / f"by_{workers}")] for workers in (1, 2))
    np.testing.assert_array_equal(one, two)
    assert (
        call("eval", run, "--episodes", 2, "--workers", 1, "--shifts", "all", "--out", tmp_path / "eval") == 0
    )
    assert json.loads((tmp_path / "eval/summary.json").read_text())["conditions"]["none"]["episodes"] == 2


def test_a_factory_gets_only_the_options_that_it_accepts(use_plugins, capsys, tmp_path):
    use_plugins(DOT)
    given = []

    def factory(image_size=(8, 8)):
        given.append(image_size)
        return rs.make_robot("lab/dot")

    rs.register_robot("lab/sized", factory)
    rs.make_robot("lab/sized", image_size=(20, 30)), rs.make_robot("lab/sized", quality="fast")
    assert given == [(20, 30), (8, 8)]
    flags = ["--episodes", 1, "--quality", "full", "--out", tmp_path]
    assert "does not take quality" in refusal(capsys, "record", "--robot", "lab/sized", *flags)


def test_a_toml_file_reaches_the_driver_that_it_names(use_plugins, tmp_path):
    use_plugins(DOT)
    opened = []
    rs.register_robot("lab_driver", lambda path: opened.append(path) or rs.make_robot("lab/dot"))
    (tmp_path / "arm.toml").write_text('driver = "lab_driver"')
    assert rs.make_robot(tmp_path / "arm.toml").spec.name == "lab/dot" and opened == [tmp_path / "arm.toml"]
    with pytest.raises(rs.RobotstackError, match="is a driver"):
        rs.make_robot("lab_driver")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no such file"),
        ("def broken(:", "SyntaxError"),
        ("import absent_sdk", "No module named 'absent_sdk'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("rs.register_robot('aloha/insertion', dict)", "taken"),
        ("rs.register_robot('lerobot', dict)", "taken"),
        ("rs.register_robot('two words', dict)", "cannot name a robot"),
        ("rs.register_robot('bad', 3)", "must be a Robot's class"),
        ("rs.register_robot('bad', type('Bad', (rs.Robot,), {}))", "lacks act, close, observe, reset"),
        ("rs.register_robot('bad', dict)", "Subclass robotstack.Robot"),
        ("rs.register_robot('bad', lambda: 1 / 0)", "ZeroDivisionError"),
        ("rs.register_robot('bad', dot(spec=None))", "needs a `spec`"),
        ("rs.register_robot('bad', dot(spec=replace(Dot.spec, action_low=(0,))))", "one value for each"),
        ("rs.register_robot('bad', dot(spec=replace(Dot.spec, rate_hz='fast')))", "rate_hz"),
    ],
)
def test_a_broken_plugin_gets_one_message_with_its_file_and_the_cause(
    use_plugins, tmp_path, capsys, source, cause
):
    path = tmp_path / "my_lab.py"
    if source:
        preamble = """
            import robotstack as rs
            from dataclasses import replace
            from simulated_plugin import Dot
            dot = lambda **members: type("Bad", (Dot,), members)
        """
        path.write_text(f"{textwrap.dedent(preamble)}\n{source}\n")
    use_plugins(DOT, path)
    message = refusal(capsys, "record", "--robot", "bad", "--episodes", 1, "--out", tmp_path / "data")
    assert "my_lab.py" in message and cause in message


def test_a_plugin_file_does_not_replace_a_module_of_the_same_name(use_plugins, tmp_path):
    use_plugins(shutil.copy(DOT, tmp_path / "json.py"))
    assert rs.make_robot("lab/dot").spec.rate_hz == 10 and sys.modules["json"] is json


@pytest.mark.slow
def test_a_package_that_pip_installs_is_found_through_its_entry_points(tmp_path):
    package, site = tmp_path / "package", tmp_path / "site"
    (package / "lab").mkdir(parents=True)
    shutil.copy(ARM, package / "lab/arm.py"), shutil.copy(POLICY, package / "lab/policy.py")
    (package / "pyproject.toml").write_text(
        '[project]\nname = "lab"\nversion = "1"\n'
        '[project.entry-points."robotstack.plugins"]\narm = "lab.arm"\npolicy = "lab.policy"\n'
    )
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, package], check=True)

    def robotstack(*arguments, typed=""):
        line = [sys.executable, "-m", "robotstack", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(site)}
        options = {"input": typed, "stdout": subprocess.PIPE, "text": True, "check": True}
        return subprocess.run(line, env=environment, cwd=tmp_path, **options).stdout

    assert "train gaussian" in robotstack("--help")
    robotstack("record", "--robot", "example/arm", "--episodes", 1, "--out", "data", "--yes")
    robotstack("train", "gaussian", "--data", "data", "--steps", 5, *TINY, "--out", "run")
    trial = ["trial", "run", "--robot", "example/arm", "--placements", 1, "--out", "trial", "--yes"]
    assert "1/1" in robotstack(*trial, typed="\ny")
