"""A camera that a task file has put somewhere is found again, as MuJoCo then places it."""

import numpy as np
import pytest
from PIL import Image

import robotstack as rs
from robotstack.runtime.record import record
from tests.browser import look_at
from tests.commands import call, refusal
from tests.hardware.rigs import quick_rig

CUBE = "aloha/transfer_cube"
MOVED = f"""base = "{CUBE}"
table_colour = [0.55, 0.45, 0.35]
[cameras.top]
position = [0.06, 0.35, 0.82]
look_at = [0.02, 0.56, 0]
roll = 5
fov = 62
"""
WORKSPACE = np.mgrid[-0.25:0.25:6j, 0.3:0.7:5j, 0:0.2:2j].reshape(3, -1).T


def pixels(task, points, camera="top"):
    """Where the task's camera shows these points, in a frame of 240 x 320."""
    with rs.make_robot(task) as robot:
        robot.reset(0)
        view, focal = robot.data.camera(camera), 120 / np.tan(np.radians(robot.model.camera(camera).fovy) / 2)
        x, y, z = ((points - view.xpos) @ view.xmat.reshape(3, 3)).T
        return np.column_stack([160 - focal * x / z, 120 + focal * y / z])


@pytest.fixture
def moved(tmp_path):
    (tmp_path / "moved.toml").write_text(MOVED)
    Image.new("RGB", (320, 240)).save(tmp_path / "photo.png")
    return tmp_path / "moved.toml"


def test_landmarks_give_the_camera_and_change_nothing_else_in_the_file(moved, tmp_path):
    corners = [(-0.427, 0.398), (-0.367, 0.458), (-0.367, 0.542), (0.367, 0.458), (0.427, 0.398)]
    places = np.array([*[(x, y, 0.009) for x, y in corners], (-0.168, 0.5, 0.31), (0.168, 0.5, 0.31)])
    points = np.column_stack([[1, 2, 3, 7, 8, 9, 10], pixels(moved, places)]).ravel()
    (out := tmp_path / "twin.toml").write_text(own := f'base = "{CUBE}"  # ours\nseconds = 9\n')
    flags = ["--robot", CUBE, "--out", out, "--camera", "cam_high", "--points", *points]
    assert call("data", "match-camera", tmp_path / "photo.png", *flags) == 0
    assert out.read_text().startswith(own) and "image_size = [240, 320]" in out.read_text()
    assert np.abs(pixels(out, WORKSPACE, "cam_high") - pixels(moved, WORKSPACE)).max() < 0.5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--points", 1, 5, 5], "at least 6"),
        (["--points", 1, 500, 5], "320 x 240"),
        (["--out", "hardware/aloha1.toml"], "no task file"),
        (["--robot", "dmc/cartpole_swingup"], "no simulated ALOHA"),
    ],
)
def test_bad_input_is_refused(flags, cause, moved, tmp_path, capsys):
    given = {"--robot": [CUBE], "--out": [tmp_path / "twin.toml"], flags[0]: flags[1:]}
    words = [word for flag, values in given.items() for word in (flag, *values)]
    assert cause in refusal(capsys, "data", "match-camera", tmp_path / "photo.png", *words)
    assert not (tmp_path / "twin.toml").exists()


@pytest.mark.slow
def test_without_motion_the_page_collects_the_landmarks(moved, tmp_path, capsys):
    flags = ["--robot", CUBE, "--out", tmp_path / "twin.toml"]
    assert "twin.html" in refusal(capsys, "data", "match-camera", tmp_path / "photo.png", *flags)
    clicks = """const [frame] = all(".real"), box = frame.getBoundingClientRect();
    const click = (x, y) => frame.onclick({clientX: box.x + x * box.width, clientY: box.y + y * box.height});
    click(0.5, 0.25); skip.click(); click(0.9, 0.9); undo.click(); click(0.1, 0.5); return points.innerText"""
    seen = look_at(tmp_path / "twin.html", tmp_path, clicks)
    assert seen["done"] == "--points 1 160.0 60.0 3 32.0 120.0" and not seen["outside"]
    assert not (tmp_path / "twin.toml").exists()


@pytest.mark.slow
def test_the_virtual_rigs_camera_is_found_from_two_episodes(moved, tmp_path):
    look = {"rendered": True, "image_size": (240, 320), "fps": 6, "shifts": ("sensor_noise", "near_clutter")}
    with quick_rig(tmp_path, task=str(moved), **look) as rig:
        record(rig.path, tmp_path / "data", 2, operator="leader", steps=400, yes=True)
    assert (
        call("data", "match-camera", tmp_path / "data", "--robot", CUBE, "--out", tmp_path / "twin.toml") == 0
    )
    truth, tasks = pixels(moved, WORKSPACE), (CUBE, tmp_path / "twin.toml")
    before, after = (np.linalg.norm(pixels(task, WORKSPACE) - truth, axis=1).mean() for task in tasks)
    print(f"The workspace is {before:.1f} pixels off before, and {after:.1f} after.")
    assert after < 1.5 < 10 < before
