"""The sequential test, against the enumeration of every outcome, and in a trial."""

import itertools
import json
import os
from functools import partial

import av
import numpy as np
import pytest

from robotstack.core.loop import Replay
from robotstack.core.messages import RobotstackError
from robotstack.core.terminal import Terminal
from robotstack.evaluation import trial
from robotstack.evaluation.overlay import overlay
from robotstack.evaluation.sequential import (
    Elimination,
    eliminations,
    exact_log_threshold,
    log_evidence,
    log_threshold,
)
from robotstack.evaluation.trial_plan import Design, beaten_runs, next_turn
from robotstack.runtime import session


@pytest.mark.parametrize(("runs", "share"), [(2, 0.025), (3, 0.05 / 6)])
def test_a_fair_coin_crosses_the_exact_threshold_no_more_often_than_its_share(runs, share):
    paths = np.array(list(itertools.product((-1.0, 1.0), repeat=14)))[..., None]
    crossed = log_evidence(paths).max(-1) >= exact_log_threshold(runs, 14)
    assert share / 2 < crossed.mean() <= share


def test_no_order_of_an_even_whole_is_expected_to_pay():
    whole = [1, 1, 0.5, -0.5, -1, -1]
    orders = np.array(list(itertools.permutations(whole)))[:, :4, None]
    wealth = np.exp(log_evidence(orders, planned=6)).mean(0)
    assert wealth[:3] == pytest.approx(1) and wealth[3] <= 1


def test_a_missing_score_is_no_evidence():
    scores = np.array([[1, 1, np.nan, np.nan], [0, 0, 0, 0]])[..., None]
    assert not eliminations(scores, log_threshold(2), planned=5)
    assert eliminations(np.nan_to_num(scores, nan=1), log_threshold(2), planned=5) == {1: Elimination(0, 4)}


def test_a_beaten_run_leaves_and_the_others_play_on():
    design, rows = Design(placements=30, sequential=True), []
    while turn := next_turn(design, [[2, 0, 1]] * 30, rows):
        rows.append({"placement": turn[0], "run": turn[1], "stages": {"success": turn[1] != 1}})
    (loser, defeat), *others = beaten_runs(design, 3, rows).items()
    assert loser == 1 and not others and defeat.looks < 10
    assert np.bincount([row["run"] for row in rows]).tolist() == [30, defeat.looks, 30]


def test_the_overlay_is_black_only_where_the_scene_matches():
    before = np.full((2, 2, 3), 200, np.uint8)
    now = before.copy()
    now[0, 0] = 100
    assert overlay(before, now)[..., 0].tolist() == [[150, 200, 200, 0], [200, 200, 0, 0]]


def test_work_goes_on_while_a_question_waits():
    reading, writing = os.pipe()
    with Terminal(reading) as terminal, terminal.while_waiting(partial(os.write, writing, b"y")):
        assert terminal.choose("Well?", {"y": 1}) == 1
    os.close(reading), os.close(writing)


def test_a_sequential_trial_stays_blind_stops_early_and_shows_each_rollout(tmp_path, monkeypatch, capsys):
    class Run:
        info = type("Info", (), {"cameras": {}, "__bool__": lambda _: False})()

        def __init__(self, name):
            self.folder = tmp_path / name

        def stamps(self):
            return {}

        def fingerprint(self):
            return self.folder.name

    def policy(self, run, *settings):
        controller = Replay(np.zeros((6, 14)))
        controller.check_views = controller.tell = lambda *task: None
        return controller

    def play(keys):
        reading, writing = os.pipe()
        os.write(writing, keys.encode())
        monkeypatch.setattr(session, "Terminal", partial(Terminal, reading))
        options = {"judge": "operator", "image_size": (24, 32), "quality": "draft"}
        summary = trial.run_trial(["weak", "strong"], "aloha/transfer_cube", out, design, **options)
        os.close(reading), os.close(writing)
        return summary

    monkeypatch.setattr(session.Session, "policy", policy)
    monkeypatch.setattr(trial, "find_checkpoint", Run)
    monkeypatch.setattr(trial, "draw_order", lambda placements, runs: [[1, 0]] * placements)
    out, design = tmp_path / "trial", Design(placements=5, steps=6, sequential=True)
    with pytest.raises(RobotstackError, match="can give no verdict"):
        play("")
    design = Design(placements=20, steps=6, sequential=True)
    assert play("\ny\nn\nyq") is None
    told = capsys.readouterr().err + (out / "overlay.html").read_text() + str(list(out.rglob("*")))
    assert "overlay.html" in told and "strong" not in told and not (out / "report.html").exists()
    verdict = play("\nn" + "\ny\nn" * 18).verdict
    assert verdict.left == ["strong"] and verdict.rollouts == 2 * verdict.beaten["weak"][1] < 20
    assert (out / "report.html").read_text().count("data:video/mp4") == 1.5 * verdict.rollouts  # and failures
    with av.open(out / "videos/1.mp4") as video:
        assert [(frame.height, frame.width) for frame in video.decode()] == [(240, 320)] * 2
    assert play("").verdict == verdict
    assert json.loads((out / "summary.json").read_text())["comparisons"][0]["p_value"] is None
