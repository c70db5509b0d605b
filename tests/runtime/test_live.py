"""record, replay, deploy and trial, on a simulator and on the rig, with only --robot changed."""

import dataclasses
import json
import os
import pty
import subprocess
import time

import numpy as np
import pytest

import robotstack as rs
from robotstack.evaluation.trial_report import summarise
from robotstack.hardware.config import read_rig, write_rig
from robotstack.runtime.deployment import PolicyController
from tests.commands import call, command_line, refusal, run
from tests.hardware.rigs import assert_at_rest_and_untouched, assert_safe, quick_rig
from tests.marks import cases
from tests.training.runs import train_act

SIM = "aloha/screwdriver"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with quick_rig(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shown")
    flags = ["--cameras", "top", "--image-size", 48, 64, "--frame-every", 100]
    assert call("record", "--robot", SIM, "--episodes", 1, "--out", folder, *flags) == 0
    return folder


@pytest.fixture(scope="module")
def runs(shown, tmp_path_factory):
    return [train_act(shown, tmp_path_factory.mktemp("run"), seed=seed) for seed in (0, 1)]


@pytest.fixture
def any_view(monkeypatch):
    """The runs learned from the simulator's frames, and the rig's cameras show a test pattern."""
    monkeypatch.setattr(PolicyController, "check_views", lambda self: None)


def test_a_policy_that_does_not_fit_is_refused_before_anything_moves(rig, runs, tmp_path, capsys):
    (tmp_path / "rig.toml").write_text(rig.path.read_text().replace("rate_hz = 50.0", "rate_hz = 30.0"))
    assert "rate is 50 Hz" in refusal(capsys, "deploy", runs[0], "--robot", tmp_path / "rig.toml")
    (tmp_path / "rig.toml").write_text(rig.path.read_text().replace("cameras.top", "cameras.high"))
    assert "policy has the camera top" in refusal(capsys, "deploy", runs[0], "--robot", tmp_path / "rig.toml")
    config = read_rig(rig.path)
    write_rig(tmp_path / "rig.toml", dataclasses.replace(config, arms=config.named("follower")))
    flags = ["--robot", tmp_path / "rig.toml", "--takeover", "--out", tmp_path / "out"]
    assert "no leader arms" in refusal(capsys, "deploy", runs[0], *flags) and not (tmp_path / "out").exists()
    assert_at_rest_and_untouched(rig)


@pytest.fixture(params=["simulator", "rig"])
def robot(request, rig):
    return SIM if request.param == "simulator" else rig.path


def test_a_replay_hands_the_screwdriver_over(robot, rig, shown, capsys):
    assert call("replay", shown, "--robot", robot, "--yes") == 0
    assert "350 steps" in (output := capsys.readouterr().out)
    assert "success" in output if robot == SIM else rig.ask("outcome")["strict_success"]


@pytest.mark.parametrize("robot", cases(["simulator", "rig"], {"rig"}), indirect=True)
def test_a_deployment_is_recorded_with_the_requested_and_the_applied_actions(robot, runs, tmp_path, any_view):
    assert call("deploy", runs[0], "--robot", robot, "--steps", 40, "--out", tmp_path, "--yes") == 0
    (episode,) = rs.open_dataset(tmp_path)
    assert len(episode) == len(episode.frame_rows) == 40
    if robot != SIM:
        assert (
            np.abs(np.diff(episode.applied_action[:, :6], axis=0)).max()
            <= 0.0601
            < np.ptp(episode.action, axis=0).max()
        )
        assert episode.info.notes["clamps"] > 0 and episode.info.spec.calibration


def test_yes_waives_no_camera_that_shows_something_else(rig, runs, tmp_path, capsys):
    flags = ["--robot", rig.path, "--out", tmp_path, "--yes"]
    assert "Camera top shows something else" in refusal(capsys, "deploy", runs[0], *flags)
    assert not list(tmp_path.rglob("*.hdf5"))
    np.testing.assert_allclose(rig.ask("report")["follower_left"]["goal"][:6], rig.config.start, atol=0.002)


@pytest.mark.slow
def test_in_a_simulator_the_expert_takes_over_from_a_policy_that_gets_nowhere(runs, tmp_path, capsys):
    flags = ["--takeover", "--steps", 280, "--task", "Hand it over", "--out", tmp_path]
    assert call("deploy", runs[0], "--robot", SIM, *flags) == 0
    (episode,) = rs.open_dataset(tmp_path)
    assert episode.intervention[-1] and not episode.intervention[0] and episode.info.task == "Hand it over"
    assert f"take-overs: 1 ({episode.intervention.sum()} steps)" in capsys.readouterr().out


def test_a_camera_that_freezes_stops_a_deployment(runs, tmp_path, capsys, monkeypatch, any_view):
    """The policy's process reads the frames, so the loop has to watch cameras that it never asks for."""
    act = PolicyController.act

    def freeze_and_act(self, observation, step):
        if step == 5:
            rig.ask("camera", view="top", condition="frozen")
        return act(self, observation, step)

    monkeypatch.setattr(PolicyController, "act", freeze_and_act)
    with quick_rig(tmp_path, leaders=False) as rig:
        message = refusal(capsys, "deploy", runs[0], "--robot", rig.path, "--steps", 100, "--yes")
        assert "Camera top has sent no frame" in message
        assert_safe(rig)


class Typist:
    """Runs a command on a terminal, and types when it has printed a cue."""

    def __init__(self, *arguments):
        self.terminal, far = pty.openpty()
        self.process = subprocess.Popen(command_line(*arguments), stdin=far, stdout=far, stderr=far)
        self.screen = self.unread = ""
        os.close(far)

    def on(self, cue, keys="", after=0.0):
        while cue not in self.unread:
            text = os.read(self.terminal, 4096).decode()
            self.screen, self.unread = self.screen + text, self.unread + text
        self.unread = self.unread.partition(cue)[2]
        time.sleep(after)
        os.write(self.terminal, keys.encode())


def test_keys_keep_redo_discard_mark_and_quit(rig, tmp_path):
    typist = Typist("record", "--robot", rig.path, "--episodes", 5, "--steps", 5, "--out", tmp_path)
    for key in "rdcq":
        typist.on("press Enter", "\n")
        typist.on("5 steps at")
        typist.on("q quits.", key)
    typist.on("holds 1 episodes")
    assert typist.process.wait() == 0
    (episode,) = rs.open_dataset(tmp_path)
    assert (episode.info.seed, episode.info.success, episode.info.operator) == (1, True, "leader")
    assert [len(cut) for cut in rs.open_dataset(tmp_path / "incomplete")] == [5]
    assert np.all(np.diff(episode.times) > 0) and np.all(
        np.abs(episode.frame_times("top") - episode.times) < 0.2
    )
    assert_safe(rig)


def test_the_keyboard_drives_a_simulator_and_ends_its_episode(tmp_path):
    flags = ["--operator", "keyboard", "--episodes", 1, "--cameras", "--out", tmp_path]
    typist = Typist("record", "--robot", SIM, *flags)
    typist.on("Chosen: left_waist", "liiiij", after=0.3)
    typist.on("Chosen: left_waist", "f", after=0.3)
    typist.on("holds 1 episodes")
    (episode,) = rs.open_dataset(tmp_path)
    np.testing.assert_allclose(episode.action[-1] - episode.action[0], np.eye(14)[1] * 0.12, atol=1e-9)
    assert typist.process.wait() == 0 and len(episode) < 350 and episode.info.success is False


def test_a_trial_is_blind_paired_and_continues_where_it_stopped(runs, tmp_path):
    flags = ["--preset", "burns", "--placements", 2, "--steps", 3, "--judge", "operator", "--out", tmp_path]
    stopped = run("trial", *runs, "--robot", SIM, *flags, input="\nyy\nn", status=2)
    assert "Placement 1: " in stopped.stderr and not any(
        path.name in stopped.stderr + stopped.stdout for path in runs
    )
    assert not (tmp_path / "summary.json").exists()
    assert "cannot tell them apart" in run("trial", *runs, "--robot", SIM, *flags, input="\nyn\nyn").stdout
    rows = [json.loads(line) for line in (tmp_path / "rollouts.jsonl").read_text().splitlines()]
    assert sorted((row["placement"], row["run"]) for row in rows) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    scores = json.loads((tmp_path / "summary.json").read_text())["runs"]
    first = scores[str(runs[rows[0]["run"]])]
    assert (first["pick-up"]["successes"], first["handover"]["successes"]) == (2, 1)
    assert "McNemar" in (tmp_path / "report.html").read_text()


def test_the_paired_test_counts_only_the_placements_on_which_runs_differ():
    outcomes = [(1, 0)] * 7 + [(0, 1)] + [(1, 1)] * 5
    rollouts = [
        {"placement": at, "run": run, "stages": {"lift": bool(won)}, "judge": "operator", "late": False}
        for at, pair in enumerate(outcomes)
        for run, won in enumerate(pair)
    ]
    (comparison,) = summarise("rig", ["a", "b"], ["lift"], rollouts).comparisons
    assert (comparison.only_first, comparison.only_second) == (7, 1)
    assert comparison.p_value == pytest.approx(2 * (1 + 8) / 2**8)
