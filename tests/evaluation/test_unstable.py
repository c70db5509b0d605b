"""Episodes whose physics blew up are marked, and counted apart."""

import json

import pytest

from robotstack.core.loop import Outcome
from robotstack.evaluation.statistics import score
from tests.commands import call, run

# The solver cannot follow a body that is thrown at this speed.
PLUGIN = """
from robotstack.sim.aloha.transfer_cube import TransferCube
from robotstack.sim.catalogue import register_task
from robotstack.sim.task import Task

class Thrown(TransferCube):
    def _reset(self, seed):
        super()._reset(seed)
        if seed % 2:
            self.data.qvel[-1] = 1e12

register_task(Task("lab/thrown", Thrown))
"""


def test_a_score_leaves_them_out_and_selection_gives_them_nothing():
    won, lost = Outcome(10, True, None, 4.0, held_steps=1), Outcome(10, False, None, 0.0, held_steps=2)
    blown = Outcome(10, True, None, 100.0, unstable=True)
    found = score([won, lost, blown, blown])
    assert (found.episodes, found.successes, found.unstable, found.mean_return) == (2, 1, 2, 2.0)
    assert (found.rate, found.value, found.held_share) == (0.5, 0.25, pytest.approx(0.15))
    assert "2 unstable" in str(found) and "15.0% of steps held" in str(found)
    assert (score([blown]).rate, score([blown]).value) == (None, 0)


def test_every_result_of_an_evaluation_says_so_and_no_log_is_left(tmp_path):
    (tmp_path / "thrown.py").write_text(PLUGIN)
    (working := tmp_path / "working").mkdir()
    flags = ["--robot", "lab/thrown", "--image-size", 16, 16, "--episodes", 2, "--videos", 0, "--workers", 1]
    env = {"ROBOTSTACK_PLUGINS": "~/thrown.py", "HOME": str(tmp_path)}
    printed = run("eval", "expert", *flags, "--out", "~/out", env=env, cwd=working).stdout
    out = tmp_path / "out"
    assert [json.loads(line)["unstable"] for line in (out / "episodes.jsonl").open()] == [False, True]
    found = json.loads((out / "summary.json").read_text())["conditions"]["none"]
    assert (found["episodes"], found["rate"], found["unstable"]) == (1, 1, 1)
    assert "1/1 = 100%" in printed and "1 unstable" in printed and not list(working.iterdir())
    page = (out / "report.html").read_text()
    assert "went unstable in 1 of 2 episodes" in page and "Unstable, not counted" in page
    (out / "report.html").unlink()
    assert call("report", out) == 0 and (out / "report.html").read_text() == page
