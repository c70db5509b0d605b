import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from robotstack.cli.main import COMMANDS
from robotstack.core.process import Child
from robotstack.core.registry import ROBOTS
from tests.commands import call, command_line, contents, refusal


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


def test_a_command_may_be_typed_in_capitals(capsys):
    assert "--out" in refusal(capsys, "Train", "ACT")
    assert call("LIST") == 0 and "list robots" in capsys.readouterr().out


def fail_with(error, monkeypatch):
    def failing(line):
        raise error

    monkeypatch.setattr("robotstack.cli.listing.list_tasks_command", failing)


def allocate(connection):
    np.empty(2**60, np.uint8)


def test_running_out_of_memory_is_one_message_wherever_it_happens(capsys, monkeypatch):
    import torch

    with pytest.raises(RuntimeError) as in_torch:
        torch.empty(2**60, dtype=torch.uint8)
    with Child("test", allocate) as child, pytest.raises((RuntimeError, MemoryError)) as in_worker:
        child.receive()
    for error in (MemoryError(), OSError(errno.ENOMEM, "No room"), in_torch.value, in_worker.value):
        fail_with(error, monkeypatch)
        assert "ran out of memory" in refusal(capsys, "list", "tasks")
    fail_with(RuntimeError("a fault of ours"), monkeypatch)
    with pytest.raises(RuntimeError):
        call("list", "tasks")


def test_a_missing_extra_names_its_install_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    in_worker = RuntimeError("In a child process:\nModuleNotFoundError: No module named 'mujoco'\n")
    for error in (ModuleNotFoundError("No module named 'mujoco'"), in_worker):
        fail_with(error, monkeypatch)
        assert '".[sim]"' in refusal(capsys, "list", "tasks")


@pytest.mark.parametrize("closed", [["stdout"], ["stdout", "stderr"]])
@pytest.mark.parametrize("arguments", [["--help"], ["akt"]])
def test_a_closed_terminal_gives_no_traceback(closed, arguments):
    window, terminal = os.openpty()
    os.close(window)  # writing to the terminal now fails with EIO
    streams = {"stderr": subprocess.PIPE} | dict.fromkeys(closed, terminal)
    result = subprocess.run(command_line(*arguments), text=True, **streams)
    os.close(terminal)
    assert result.returncode == 2
    if result.stderr is not None:
        assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1


def test_lists_the_registered_robots(capsys, monkeypatch):
    monkeypatch.setattr(ROBOTS, "_entries", dict(ROBOTS))
    ROBOTS.add("lab_arm", object)
    assert call("list", "robots", "--json") == 0
    assert {"name": "lab_arm", "plugin": None} in json.loads(capsys.readouterr().out)
    assert call("list", "robots") == 0 and "\nlab_arm " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "name"),
    [("tasks", "aloha/insertion"), ("shifts", "darker"), ("encoders", "r3m"), ("methods", "rot")],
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
        "--harden-steps",
        10,
    ]
    assert call("demo", "--out", tmp_path, *flags) == 0
    assert str(tmp_path / "eval/report.html") in capsys.readouterr().out
    assert len(json.loads((tmp_path / "eval/summary.json").read_text())["conditions"]) == 11
    before = contents(tmp_path)
    assert call("demo", "--out", tmp_path, *flags) == 0
    assert contents(tmp_path) == before and "already" in capsys.readouterr().err
