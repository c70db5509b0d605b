"""The viewer that `--view window` starts. None is started here."""

import os

import pytest

import robotstack as rs
from robotstack.runtime.live_view import LiveView

rerun = pytest.importorskip("rerun")


def test_the_viewer_starts_with_its_analytics_off_and_this_process_keeps_its_environment(monkeypatch):
    """Rerun's re_analytics sends nothing while CI is set, unless FORCE_RERUN_ANALYTICS is too."""
    inherited = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("FORCE_RERUN_ANALYTICS", "0")
    monkeypatch.setattr(rerun.RecordingStream, "spawn", lambda *_, **__: inherited.append(dict(os.environ)))
    with rs.make_robot("aloha/transfer_cube") as robot:
        LiveView("window", robot.spec).close()
    (variables,) = inherited
    assert "CI" in variables and "FORCE_RERUN_ANALYTICS" not in variables
    assert "CI" not in os.environ and os.environ["FORCE_RERUN_ANALYTICS"] == "0"
