import json
import subprocess
import sys

import pytest

from robotstack.cli.main import COMMANDS
from tests.commands import call, contents, refusal


def test_no_help_loads_torch_or_a_simulator():
    script = f"""
import contextlib, sys
from robotstack.cli.main import main
for command in {["", *COMMANDS]}:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
assert not {{"torch", "mujoco"}} & sys.modules.keys()
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(f"robotstack {command}" in output for command in COMMANDS)


def test_a_script_can_make_an_encoder_after_it_has_rendered():
    script = """
import robotstack as rs
with rs.make_robot("dmc/cartpole_swingup", image_size=(32, 32)) as robot:
    robot.reset(0)
    robot.observe(robot.spec.default_cameras)
print(rs.make_encoder("scratch:test_resnet").pooled_dim)
"""
    assert int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) > 0


def test_suggests_the_nearest_command(capsys):
    assert "Did you mean 'train act'" in refusal(capsys, "train", "akt")


@pytest.mark.parametrize(
    ("kind", "name"), [("tasks", "aloha/insertion"), ("shifts", "darker"), ("encoders", "r3m")]
)
def test_lists_are_tables_or_json(capsys, kind, name):
    assert call("list", kind, "--json") == 0
    assert name in [item["name"] for item in json.loads(capsys.readouterr().out)]
    assert call("list", kind) == 0 and f"\n{name} " in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_ends_with_a_report_and_redoes_nothing(tmp_path, capsys):
    flags = [
        "--encoder",
        "scratch:test_resnet",
        "--demos",
        2,
        "--steps",
        2,
        "--episodes",
        1,
        "--shift-episodes",
        1,
    ]
    assert call("demo", "--out", tmp_path, *flags) == 0
    assert str(tmp_path / "eval/report.html") in capsys.readouterr().out
    assert len(json.loads((tmp_path / "eval/summary.json").read_text())["conditions"]) == 11
    before = contents(tmp_path)
    assert call("demo", "--out", tmp_path, *flags) == 0
    assert contents(tmp_path) == before and "already" in capsys.readouterr().err
