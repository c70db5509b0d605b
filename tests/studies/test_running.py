"""Tiny studies, run as a user runs them."""

import json
import re
import shutil
import subprocess
import time
from collections import Counter

import numpy as np
import psutil
import pytest

from robotstack import load_policy
from robotstack.evaluation.results import read_outcomes
from robotstack.studies.jobs import StudyFolder
from robotstack.studies.worker import JobBatch
from tests.commands import call, command_line, kill_when, run
from tests.data.aloha_files import write_folder
from tests.policies.tiny import saved_resnet

STUDY = """
encoders = ["timm:test_resnet", "state"]
seeds = [0, 1]
weights = {{ "timm:test_resnet" = "{weights}" }}
resources = {{ gpus = 0 }}

[[grid]]
tasks = ["metaworld/drawer-close"]
demos = [2]
image_size = [32, 32]
frame_every = 8
episodes = 1
own_starts = true
train = {{ steps = 40, batch_size = 8, checkpoint_every = 10, model = {{ hidden = [16] }} }}

[[probe]]
kind = "transport"
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("file")
    (folder / "study.toml").write_text(STUDY.format(**saved_resnet(folder)))
    return folder / "study.toml"


@pytest.fixture(scope="module")
def finished(file, tmp_path_factory):
    """Killed once a policy is trained, and then continued."""
    out = tmp_path_factory.mktemp("é finished")
    kill_when(lambda: any(out.glob("runs/*/checkpoints/step_*")), "study", file, "--out", out, "--workers", 1)
    assert not (out / "report.html").exists()
    assert call("study", file, "--out", out, "--workers", 1) == 0
    return out


def results(folder):
    found = {path.name: json.loads(path.read_text()) for path in folder.glob("results/*.json")}
    return {name: result | {"seconds": 0} for name, result in found.items()}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/**/*")}


def test_a_killed_study_ends_with_its_report_and_then_redoes_nothing(file, finished, capsys):
    numbers = json.loads((finished / "numbers.json").read_text())["numbers"]
    assert [row["count"] for row in numbers if row["table"] == "cells"] == [1] * 4
    before = stamps(finished)
    assert call("study", file, "--out", finished) == 0
    assert stamps(finished) == before and str(finished / "report.html") in capsys.readouterr().out


def test_seeds_that_are_evaluated_together_act_as_each_does_alone_from_their_own_starts(finished):
    folder = StudyFolder(finished)
    entries = [entry for entry in folder.manifest().policies if entry.encoder != "state"]
    runners = JobBatch(folder, (), 1, 0)._runners(entry.job for entry in entries)
    seen = runners[entries[0].job].info.blank_observation()
    together = [runner.policy.predict(seen) for runner in runners.values()]
    alone = [load_policy(folder.place("runs", entry.job), device="cpu").predict(seen) for entry in entries]
    assert np.array_equal(together, alone) and not np.allclose(*alone)
    logs = [result["log"] for result in results(finished).values() if "log" in result]
    starts = Counter(start for log in logs for start in read_outcomes(folder.place("evaluations", log)))
    assert list(starts.values()) == [2, 2]  # each seed's is played by both encoders


def test_a_failure_stops_only_what_needs_it_and_a_probe_names_no_winner(tmp_path, capsys):
    data = write_folder(tmp_path / "data", "act_sim", 4)
    (tmp_path / "empty.pt").touch()
    (tmp_path / "study.toml").write_text(f"""
        encoders = ["resnet18", "scratch:test_resnet"]
        seeds = [0]
        weights = {{ resnet18 = "{tmp_path / "empty.pt"}" }}
        grid = [{{ data = ["{data}"], train = {{ steps = 2 }} }}]
        probe = [{{ kind = "transport" }}]
    """)
    assert call("study", tmp_path / "study.toml", "--out", tmp_path / "out", "--workers", 1, "--gpus", 0) == 2
    printed = capsys.readouterr()
    assert "Failed jobs: 2" in printed.err and "names no leader" in printed.out
    assert "resnet" not in printed.out
    page = (tmp_path / "out/report.html").read_text()
    assert "empty.pt is empty" in page and "2 of 5 jobs" in page and "Runs for a trial" in page
    assert "scripted experts" not in page and "Held-out error" in page
    assert re.search(r">\d+ ms<", page)


def on_loopback_only(command):
    """The command in a network namespace of its own, from which Ray can reach nothing. Skips without one."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this system gives no network namespace")
    return [*isolated, *command]


def kill_a_worker(process, out):
    """The one that is training, which holds its log open."""
    while process.poll() is None:
        for child in (
            psutil.Process(process.pid).children(True) if any(out.glob("runs/*/checkpoints/step_*")) else ()
        ):
            try:
                if any(file.path.endswith("/.lock") and "/runs/" in file.path for file in child.open_files()):
                    return child.kill() or True
            except psutil.Error:
                continue
        time.sleep(0.005)
    return False


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--ray", "local")], ids=["local", "ray"])
def test_a_killed_worker_changes_no_number(file, finished, tmp_path, flags):
    command = command_line("study", file, "--out", tmp_path, *flags)
    with subprocess.Popen(on_loopback_only(command) if flags else command) as process:
        assert kill_a_worker(process, tmp_path)
    assert process.returncode == 0 and results(tmp_path) == results(finished)


@pytest.mark.slow
def test_shards_and_a_whole_run_at_once_share_one_folder(file, finished, tmp_path):
    parts = [("--shard", "0/2"), ("--shard", "1/2"), ()]
    runners = [
        subprocess.Popen(command_line("study", file, "--out", tmp_path, "--workers", 1, *part))
        for part in parts
    ]
    assert [runner.wait() for runner in runners] == [0, 0, 0]
    assert results(tmp_path) == results(finished)
    run("report", tmp_path)
    assert (tmp_path / "numbers.csv").read_bytes() == (finished / "numbers.csv").read_bytes()
