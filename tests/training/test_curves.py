"""A run's page, `report` on runs, and the trackers."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robotstack as rs
from robotstack.core import messages
from robotstack.reporting.charts import Line, line_chart
from robotstack.reporting.run_history import read_history
from robotstack.training import curves as live_curves
from robotstack.training import trackers
from robotstack.training.learner import Learner
from tests.browser import look_at
from tests.commands import call, command_line, contents, refusal
from tests.policies.tiny import ACT_FLAGS
from tests.studies.test_running import on_loopback_only
from tests.training.rl.test_loop import FROM_STATE
from tests.training.runs import metrics, train_act

RELEASED = Path("tests/compatibility/e36f6d5")
SETTINGS = {"steps": 4, "log_every": 1, "validation": 0.25, "validate_every": 2}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train_act(data, tmp_path_factory.mktemp("runs") / "<script>one", **SETTINGS)


@pytest.fixture
def old(tmp_path):
    return Path(shutil.copytree(RELEASED / "act", tmp_path / "old"))


@pytest.mark.slow
def test_the_page_shows_the_log_and_keeps_text_as_text(run, tmp_path):
    seen, last = look_at(run / "report.html", tmp_path), metrics(run)[-1]
    assert not (seen["scripts"] or seen["outside"] or seen["overflows"])
    for words in (
        "Training of <script>one",
        "Finished after 4 steps",
        f"Loss: {last['loss']:.3g}",
        "model.width 32",
    ):
        assert words in seen["text"]
    for joint, error in last["validation_by_joint"].items():
        assert f"{joint}\t{last['training_by_joint'][joint]:.4f}\t{error:.4f}" in seen["text"]


def test_the_drawn_actions_are_the_policy_s_on_a_held_out_episode(run, data):
    (held_out,) = json.loads((run / "run.json").read_text())["split"]["held_out"]
    episode, drawn = rs.open_dataset(data)[held_out["position"]], read_history(run).actions
    np.testing.assert_allclose(drawn.demonstrated[0].actions, episode.applied_action.T, atol=1e-5)
    assert [stretch.rows for stretch in drawn.predicted] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11]]
    page = (run / "report.html").read_text()
    assert "Finished after 4" in page and "refresh" not in page and page.count("<title>demonstrated") == 14
    policy = rs.load_policy(run)
    batch = policy.collate([list(episode.observations())[5]], live=False)
    chunk = policy.robot_actions(batch)[0].detach()
    np.testing.assert_allclose(drawn.predicted[1].actions, chunk.T, atol=1e-3)


def test_the_page_is_current_during_training_and_after_a_stop(data, tmp_path, monkeypatch):
    pages, update = [], Learner.update

    def look_and_update(learner, batches, step):
        pages.append((tmp_path / "report.html").read_text())
        if step == 3:
            raise KeyboardInterrupt
        update(learner, batches, step)

    monkeypatch.setattr(Learner, "update", look_and_update)
    monkeypatch.setattr(live_curves, "_MIN_PERIOD", 0)
    monkeypatch.setattr(live_curves, "_TIME_SHARE", float("inf"))
    with pytest.raises(KeyboardInterrupt):
        train_act(data, tmp_path, **SETTINGS)
    assert [re.search(r"Training: step (\d) of 4", page)[1] for page in pages] == list("0123")
    assert ["Predicted against" in page for page in pages] == [False, False, True, True]
    last = (tmp_path / "report.html").read_text()
    assert "refresh" in pages[-1] and "refresh" not in last and "Not finished: step 3" in last


@pytest.mark.slow
def test_a_reinforcement_run_has_a_page_too(tmp_path):
    flags = ["--steps", 250, "--workers", 1, "--eval-episodes", 1]
    assert call(*FROM_STATE, *flags, "--out", tmp_path) == 0
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("Finished after 250", "critic_loss", "Success in rollouts"))


def test_a_page_that_cannot_be_written_stops_nothing(data, tmp_path, monkeypatch, capsys):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(live_curves, "write_run_page", full)
    assert metrics(train_act(data, tmp_path, steps=2))[-1]["step"] == 2
    assert capsys.readouterr().err.count("page was not written") == 1


def test_report_compares_runs_of_any_release_and_changes_none(run, old, tmp_path, capsys):
    reinforced = shutil.copytree(RELEASED / "drqv2", tmp_path / "drqv2")
    before = contents(old) | contents(run)
    assert call("report", old, f"{run}@4", reinforced) == 0
    lines = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert lines["Step"] == ["2", "4", "100"] and lines["method"] == ["act", "act", "drqv2"]
    assert "seed" not in lines and "out" not in lines and contents(old) | contents(run) == before
    page = (tmp_path / "comparison.html").read_text()
    assert "&lt;script&gt;one@4" in page and "Success while exploring" in page and "<script" not in page
    assert call("report", reinforced) == 0 and "Return while" in (reinforced / "report.html").read_text()


def test_only_settings_that_differ_are_listed(old, tmp_path, capsys):
    other = shutil.copytree(old, tmp_path / "other")
    stored = json.loads((other / "run.json").read_text())
    stored["config"] |= {"track": None, "out": "elsewhere", "lr": 0.5}
    stored["config"]["model"]["heads"] = 7
    (other / "run.json").write_text(json.dumps(stored))
    assert call("report", old, other) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:-1] if line[0].islower()]
    assert [(row[0], row[2]) for row in rows] == [("lr", "0.5"), ("model.heads", "7")]


def test_report_refuses_what_is_not_a_run_or_not_its_page(old, tmp_path, capsys):
    assert "is not a run" in refusal(capsys, "report", old, tmp_path / "absent")
    assert "It has @2" in refusal(capsys, "report", f"{old}@9")
    assert "up to 8" in refusal(capsys, "report", *[old] * 9)
    assert "not one of our pages" in refusal(capsys, "report", old, "--out", old / "run.json")
    assert "--out is for" in refusal(capsys, "report", RELEASED / "study", "--out", tmp_path / "page.html")
    (old / "metrics.jsonl").write_text('{"step": 1, "loss": NaN}\n{"step": 2, "lo')
    assert call("report", old) == 0
    (old / "metrics.jsonl").write_text("[]\n")
    assert "no step" in refusal(capsys, "report", old)


@given(st.lists(st.floats(), min_size=1, max_size=20), st.booleans())
def test_any_values_are_drawn_inside_the_chart_and_in_their_order(values, logarithmic):
    if chart := line_chart("", [Line("", range(len(values)), values)], may_be_logarithmic=logarithmic):
        heights = np.array(chart.lines[0][1])[:, 1]
        drawn = [value for value in values if abs(value) < 1e100]
        assert 2 <= len(chart.y_ticks) <= 7 and 0 < heights.min() <= heights.max() < chart.height
        assert (np.diff(heights[np.argsort(drawn)]) <= 0).all()


def test_a_point_lies_on_its_tick_and_a_long_log_is_thinned():
    chart = line_chart("", [Line("", [0, 500, 1000], [100, 1, 0.01])], may_be_logarithmic=True)
    across, down = ({label: place for place, label in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    assert chart.lines[0][1][1] == (across["500"], down["1"])
    assert len(line_chart("", [Line("", range(100_000), np.ones(100_000))]).lines[0][1]) == 300


def test_a_missing_tracker_is_refused_before_anything_is_written(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(messages, "find_spec", lambda module: module != "wandb" or None)
    command = ["train", "act", "--data", data, *ACT_FLAGS, "--track", "wandb", "--out", tmp_path / "run"]
    assert '".[wandb]"' in refusal(capsys, *command) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        pytest.param("raise ConnectionError('no network')", "no network", marks=pytest.mark.slow),
        ("import os; os.kill(os.getpid(), 9)", "died with status -9"),
        pytest.param("import time; time.sleep(600)", "had not finished", marks=pytest.mark.slow),
    ],
)
def test_a_tracker_that_fails_never_stops_the_run(data, tmp_path, monkeypatch, capsys, fault, said):
    source = f"class init:\n    def __init__(*_, **__): pass\n    def log(*_, **__): {fault}\n"
    (tmp_path / "trackio.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    if "sleep" in fault:
        monkeypatch.setattr(trackers, "_FINISH_SECONDS", 1)
    run = train_act(data, tmp_path / "run", track="trackio", steps=3, log_every=1)
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "trackio" in line)
    assert said in warning and read_history(run).progress.finished


def test_tensorboard_reads_each_step_once_after_a_run_is_continued(data, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.util.tensor_util import make_ndarray

    for steps in (2, 4):
        train_act(data, tmp_path, **SETTINGS | {"steps": steps, "track": "tensorboard"})
    events, rows = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload(), metrics(tmp_path)

    def read(tag):
        return [
            (event.step, pytest.approx(make_ndarray(event.tensor_proto).item()))
            for event in events.Tensors(tag)
        ]

    assert read("loss") == [(row["step"], row["loss"]) for row in rows] and len(rows) == 4
    assert read("validation_by_joint/left_elbow")[-1] == (4, rows[-1]["validation_by_joint"]["left_elbow"])


WANDB = """
import json, os

class init:
    '''Drops a row whose step it has passed, as wandb does. The lost attempt had reached step 9.'''

    def __init__(self, dir, **_):
        self.file = f"{dir}/sent.json"
        self.kept = {"reports": os.environ.get("WANDB_ERROR_REPORTING"), "rows": []}

    def define_metric(self, name, step_metric):
        self.kept["axis"] = step_metric

    def log(self, row, step=None):
        if step is None or step > 9:
            self.kept["rows"].append(row)

    def finish(self):
        with open(self.file, "w") as file:
            json.dump(self.kept, file)
"""


def test_wandb_keeps_the_rows_of_steps_that_a_lost_attempt_had_sent_and_reports_no_errors(
    data, tmp_path, monkeypatch
):
    (tmp_path / "wandb.py").write_text(WANDB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("WANDB_ERROR_REPORTING", raising=False)
    run = train_act(data, tmp_path / "run", track="wandb", steps=2, log_every=1)
    sent = json.loads((run / "sent.json").read_text())
    assert sent["reports"] == "false"
    assert [(row[sent["axis"]], row["loss"]) for row in sent["rows"]] == [
        (row["step"], row["loss"]) for row in metrics(run)
    ]


def tracked(tracker, data, folder, **variables):
    """A run that is continued once, on a network that leads nowhere."""
    if not messages.find_spec(tracker):
        pytest.skip(f"{tracker} is not installed")
    flags = ["--data", data, *ACT_FLAGS, "--log-every", 1, "--track", tracker, "--out", folder / "run"]
    for steps in (2, 4):
        command = on_loopback_only(command_line("train", "act", *flags, "--steps", steps))
        environment = os.environ | {"HOME": str(folder)} | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert "gets no more" not in done.stderr and done.stdout.splitlines() == [f"Run: {folder / 'run'}"]
    return SimpleNamespace(
        folder=folder / "run", losses=[(r["step"], r["loss"]) for r in metrics(folder / "run")]
    )


@pytest.mark.slow
def test_wandb_gets_every_row_under_one_id(data, tmp_path):
    run = tracked("wandb", data, tmp_path, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    logs = list(run.folder.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(logs) == 2 and len({log.name for log in logs}) == 1
    stored = b"".join(log.read_bytes() for log in logs)  # which holds each value as JSON text
    assert b"model.width" in stored and all(repr(loss).encode() in stored for _, loss in run.losses)


@pytest.mark.slow
def test_trackio_gets_every_row_in_one_run(data, tmp_path):
    run = tracked("trackio", data, tmp_path, TRACKIO_DIR=str(tmp_path / "trackio"), HF_HUB_OFFLINE="1")
    rows = sqlite3.connect(tmp_path / "trackio/robotstack.db").execute(
        "SELECT run_id, step, metrics FROM metrics"
    )
    runs, steps, values = zip(*rows, strict=True)
    assert len(set(runs)) == 1
    assert [(step, json.loads(row)["loss"]) for step, row in zip(steps, values, strict=True)] == run.losses
