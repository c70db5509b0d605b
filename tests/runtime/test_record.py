import numpy as np
import pytest

import robotstack as rs
from robotstack.data.dataset import episode_files
from robotstack.runtime.record import record
from tests.commands import call, contents, kill_when, refusal, run
from tests.data import aloha_files
from tests.policies.tiny import ACT_FLAGS

CUBE = ("--robot", "aloha/transfer_cube", "--image-size", 48, 64, "--frame-every", 100)


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubes")
    assert call("record", *CUBE, "--episodes", 5, "--out", folder, "--workers", 1) == 0
    return folder


def fingerprints(folder):
    return {episode.path.name: episode.fingerprint() for episode in rs.open_dataset(folder)}


def test_an_episode_is_what_a_live_robot_shows_under_its_actions(tmp_path):
    record(
        "aloha/insertion",
        tmp_path,
        1,
        image_size=(48, 64),
        frame_every=150,
        lossless=True,
        seed=3,
        shifts="darker",
    )
    (episode,) = rs.open_dataset(tmp_path)
    assert (episode.info.seed, episode.info.success, list(episode.frame_rows)) == (3, True, [0, 150, 300])
    with rs.make_robot(episode.info.spec.name, **episode.info.scene) as robot:
        robot.reset(3)
        for row, (qpos, action) in enumerate(zip(episode.qpos, episode.action, strict=True)):
            np.testing.assert_array_equal(robot.observe().qpos, qpos)
            if row % 150 == 0:
                np.testing.assert_array_equal(robot.observe(["top"]).images["top"], episode.image("top", row))
            robot.act(action)
        np.testing.assert_array_equal(robot.observe(["top"]).images["top"], episode.final.images["top"])


def test_kill_9_loses_no_episode_and_the_same_command_fills_the_folder(cubes, tmp_path):
    arguments = ["record", *CUBE, "--episodes", 5, "--out", tmp_path, "--workers", 2]
    kill_when(lambda: any(tmp_path.glob(".*.partial")), *arguments)
    kill_when(lambda: episode_files(tmp_path), *arguments)
    saved = fingerprints(tmp_path)
    assert 0 < len(saved) < 5 and saved.items() <= fingerprints(cubes).items()
    assert f"5 episodes, {5 - len(saved)} of them new" in run(*arguments).stdout
    assert fingerprints(tmp_path) == fingerprints(cubes)


def test_a_gap_is_filled_with_a_new_number_and_a_new_seed(cubes, tmp_path):
    for number in (0, 3):
        (tmp_path / f"episode_{number}.hdf5").hardlink_to(cubes / f"episode_{number}.hdf5")
    (tmp_path / "notes.txt").write_text("the cube")
    assert call("record", *CUBE, "--episodes", 3, "--out", tmp_path) == 0
    assert [(e.path.name, e.info.seed) for e in rs.open_dataset(tmp_path)] == [
        (f"episode_{n}.hdf5", n) for n in (0, 3, 4)
    ]


def test_an_operator_that_keeps_failing_stops_with_what_was_saved_intact(cubes, tmp_path, capsys):
    assert call("train", "act", "--data", cubes, "--out", tmp_path / "run", "--steps", 1, *ACT_FLAGS) == 0
    before = fingerprints(cubes)
    flags = ["record", *CUBE, "--operator", tmp_path / "run", "--workers", 1]
    assert "after 2 failed attempts" in refusal(
        capsys, *flags, "--episodes", 6, "--out", cubes, "--max-failures", 2
    )
    assert fingerprints(cubes) == before
    assert call(*flags, "--episodes", 1, "--out", tmp_path / "failures", "--keep-failed") == 0
    assert rs.open_dataset(tmp_path / "failures")[0].info.success is False


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--robot", "aloha/transfer_cub"], "Did you mean 'aloha/transfer_cube'"),
        (["--robot", "dmc/cartpole_swingup"], "no scripted expert"),
        (["--protocol", "hu"], "Choose from: act"),
        (["--cameras", "roof"], "top, angle"),
        (["--shifts", "tile1"], "blue-woodtable"),
        (["--episodes", 0], "episodes is 0"),
        (["--image-size", 10**6, 10**6], "2,048"),
        (["--operator", "nobody"], "does not exist"),
        (["--shifts", "distractor_easy", "--distractors", "nowhere"], "nowhere"),
    ],
)
def test_a_wrong_setting_creates_nothing(tmp_path, capsys, flags, named):
    assert named in refusal(capsys, "record", *CUBE, "--episodes", 1, "--out", tmp_path / "data", *flags)
    assert contents(tmp_path) == {}


def test_never_adds_to_another_recording(cubes, tmp_path, capsys):
    foreign = aloha_files.write_folder(tmp_path, "act_sim")
    for folder, flags in (
        (cubes, ["--robot", "aloha/insertion"]),
        (cubes, ["--quality", "full"]),
        (foreign, []),
    ):
        before = contents(folder)
        assert "another recording" in refusal(
            capsys, "record", *CUBE, "--episodes", 9, "--out", folder, *flags
        )
        assert contents(folder) == before


@pytest.mark.parametrize(
    "broken",
    [
        {"MUJOCO_GL": "glfw", "DISPLAY": "", "WAYLAND_DISPLAY": ""},
        {"MUJOCO_GL": "egl", "__EGL_VENDOR_LIBRARY_DIRS": "/absent"},
    ],
)
def test_no_opengl_names_the_libraries(tmp_path, broken):
    result = run("record", *CUBE, "--episodes", 1, "--out", tmp_path / "data", status=2, env=broken)
    assert "apt-get install" in result.stderr and len(result.stderr.splitlines()) == 1
    assert contents(tmp_path) == {}
