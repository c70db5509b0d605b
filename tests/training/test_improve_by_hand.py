"""On a task that has no expert, `improve` asks a person."""

import pytest

import robotstack as rs
from robotstack.training.improvement.requests import read_requests
from tests.browser import until
from tests.commands import call
from tests.runtime.mouse_user import at_the_page

TASK = """success = "cube lifted"
seconds = 0.4
image_size = [32, 32]
objects.cube = { shape = "box", size = 0.04, x = [0.0, 0.2], y = [0.4, 0.6] }
"""


def demonstrating(count):
    def play(user):
        for _ in range(count):
            user.start()
            user.slide("right", "z", -0.03, 0)
            until(lambda: user.robot._decisions > 15)
            user.operator._supervisor.press("s")
            until(lambda: not user.operator._running)

    return at_the_page(play)


@pytest.mark.slow
def test_the_mouse_demonstrates_where_the_run_failed(tmp_path):
    task, data, run, out = (tmp_path / name for name in ("task.toml", "data", "run", "improved"))
    task.write_text(TASK)
    with demonstrating(2):
        flags = "--operator", "mouse", "--episodes", 2, "--frame-every", 5, "--workers", 1
        assert call("record", "--robot", task, *flags, "--out", data) == 0
    assert call("train", "bc", "--data", data, "--encoder", "state", "--steps", 5, "--out", run) == 0
    with demonstrating(1):
        flags = "--episodes", 1, "--eval-episodes", 2, "--videos", 0, "--workers", 1
        assert call("improve", run, "--robot", task, *flags, "--out", out) == 0
    (taught,) = rs.open_dataset(folder := out / "round_1" / "demonstrations")
    assert (taught.info.operator, taught.info.seed) == ("mouse", read_requests(folder).starts[0].seed)
    assert taught.frame_rows[:2].tolist() == [0, 5] and (out / "round_1" / "run").exists()
