"""A person drives a simulated task: with a mouse, or with the virtual rig's leaders."""

import dataclasses
import http.client
import json
import os
import select
import signal
import time
from contextlib import closing

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import robotstack as rs
from robotstack.hardware.config import read_rig, write_rig
from robotstack.runtime import record
from robotstack.runtime.twin_leaders import TwinLeaders
from robotstack.sim.aloha.steering import SteeredArm
from robotstack.sim.viewer import Viewer
from tests.browser import until
from tests.commands import call, follow, refusal
from tests.hardware.rigs import SPEED_LIMIT, quick_rig
from tests.runtime.mouse_user import at_the_page

CUBE = "aloha/transfer_cube"


@pytest.fixture(scope="module")
def cube():
    with rs.make_robot(CUBE, image_size=(24, 32), quality="draft") as robot:
        robot.reset(0)
        yield robot


def test_a_steered_arm_never_jumps_and_keeps_its_forearm_upright(cube):
    arm = SteeredArm(cube.model, "right", cube.observe().qpos[7:], 50)
    # Level and turned aside, then out of reach, then down at the table: a local solver ends upside down.
    goals = [((0.1, 0.4, 0.2), (135, 0, 0)), ((-1, 0.5, -1), (150, 70, 0)), ((0.1, 0.6, 0.02), (160, 70, 20))]
    poses = [arm.pose]
    for place, angles in goals:
        turn = Rotation.from_euler("ZYX", angles, degrees=True)
        poses += [arm.step(np.array(place), turn, 1.0) for _ in range(110 if place[0] < 0.1 else 170)]
    assert np.abs(np.diff(poses, axis=0)[:, :6]).max() * 50 <= 1.5 + 1e-9 and abs(arm.pose[3]) < 1
    cube.reset(0)
    for _ in range(60):  # the physics, and not the solver's own kinematics, says where the tips are
        cube.act(np.concatenate([cube.observe().qpos[:7], arm.pose]))
    np.testing.assert_allclose(cube.data.site("cali_right_site1").xpos, place, atol=0.006)


def test_only_the_viewers_own_page_may_connect(cube):
    with closing(Viewer(cube.model, cube.data)) as viewer:
        host = viewer.address.removeprefix("http://")
        assert host.startswith("127.0.0.1:")

        def get(path, **headers):
            with closing(http.client.HTTPConnection(host)) as connection:
                connection.request("GET", path, headers=headers)
                return connection.getresponse()

        assert get("/").status == 200 and "default-src 'self'" in get("/").headers["Content-Security-Policy"]
        assert get("/", Host="lab.example").status == get("/../package.json").status == 403
        for origin in ("http://lab.example", "http://127.0.0.1:1", "null"):
            with pytest.raises(InvalidStatus, match="403"):
                connect(f"ws://{host}", origin=origin, proxy=None)
        with connect(f"ws://{host}", origin=viewer.address, proxy=None) as own:
            assert own.response.status_code == 101
        assert viewer._server.request_share_url() is None
        viewer.say("import {alert(1)} <b>")
        assert not set("{<") & set(viewer._status.content)


def test_pauses_are_left_out_and_frames_come_afterwards_even_after_a_stop(
    tmp_path, cube, monkeypatch, capsys
):
    def play(user):
        user.start()
        user.press("Discard")
        user.start()
        assert user.operator._keep.disabled
        for act in (lambda: user.slide("right", "z", -0.02, 0), lambda: user.press("Open left")):
            steps = user.robot._decisions
            act()
            until(lambda steps=steps: user.robot._decisions > steps + 10)
            until(lambda: user.operator._unasked > 0.2 and user.operator._still)
            steps = user.robot._decisions
            time.sleep(0.2)
            assert user.robot._decisions == steps
        user.operator._supervisor.press("s")

    def interrupted(folder, workers):
        if record.frames_due(folder):
            raise KeyboardInterrupt

    flags = ["--operator", "mouse", "--episodes", 1, "--out", tmp_path, "--workers", 1, "--frame-every", 30]
    command = ["record", "--robot", CUBE, "--image-size", 24, 32, "--quality", "draft", "--lossless", *flags]
    with monkeypatch.context() as patched, at_the_page(play):
        patched.setattr(record, "render_due", interrupted)
        assert call(*command) != 0
    assert "no frames yet" in capsys.readouterr().err and not rs.open_dataset(tmp_path)[0].cameras
    assert call(*command) == 0
    (episode,) = rs.open_dataset(tmp_path)
    assert episode.info.operator == "mouse" and episode.info.seed == 1 and episode.action[-1, 6] == 1
    assert episode.frame_rows.tolist() == list(range(0, len(episode), 30))
    cube.reset(1)
    for row, action in enumerate(episode.action):  # no time has passed in the pauses
        np.testing.assert_allclose(cube.observe().qpos, episode.qpos[row], atol=1e-9)
        if row == 30:
            np.testing.assert_array_equal(cube.observe(["top"]).images["top"], episode.image("top", row))
        cube.act(action)


@pytest.mark.slow
def test_in_chromium_drags_move_and_turn_either_gripper_and_nothing_comes_from_elsewhere(tmp_path):
    def play(user):
        user.start()
        before = {side: user.tips(side) for side in ("left", "right")}
        user.slide("right", "z", -0.08)
        user.slide("left", "y", 0.05)
        user.turn("right", "y", 45)
        user.turn("left", "z", 30)
        user.press("Open right")
        until(lambda: user.robot.observe().qpos[13] > 0.9 and user.operator._unasked > 0.2)
        np.testing.assert_allclose(user.tips("right") - before["right"], (0, 0, -0.08), atol=0.012)
        np.testing.assert_allclose(user.tips("left") - before["left"], (0, 0.05, 0), atol=0.012)
        pointing = {side: user.robot.data.site(f"cali_{side}_site1").xmat[::3] for side in before}
        assert np.degrees(np.arcsin(-pointing["right"][2])) == pytest.approx(45 - 6, abs=3)
        assert np.degrees(np.arcsin(pointing["left"][1])) == pytest.approx(30, abs=5)
        assert "Say <b>{1 + 1}</b>" in user.tab.text()
        user.press("Discard")
        user.start()
        user.press("Quit")
        events = [
            event["params"] for event in user.tab.events if event["method"] == "Network.responseReceived"
        ]
        own = (user.operator._viewer.address, "blob:", "data:")
        assert events and all(event["response"]["url"].startswith(own) for event in events)
        failures = [
            event["params"] for event in user.tab.events if event["method"] == "Network.loadingFailed"
        ]
        assert all(failure.get("blockedReason") == "csp" for failure in failures)

    with at_the_page(play, tmp_path / "profile"):
        result = record.record(CUBE, tmp_path / "data", 1, operator="mouse", task="Say <b>{1 + 1}</b>")
    assert (result.episodes, result.discarded) == (0, 1)


@pytest.fixture
def tapped(tmp_path, request):
    """A virtual rig whose file gives the followers ports that only the test listens on."""
    with quick_rig(tmp_path, task=CUBE, cameras=(), sides=getattr(request, "param", ("right",))) as rig:
        config = read_rig(rig.path)
        taps = {name: os.openpty() for name in config.named("follower")}
        arms = {name: dataclasses.replace(config.arms[name], port=os.ttyname(taps[name][1])) for name in taps}
        write_rig(rig.path, dataclasses.replace(config, arms=config.arms | arms))
        yield rig
        assert not select.select([near for near, _ in taps.values()], [], [], 0)[0], "a follower got a byte"
        for ends in taps.values():
            for end in ends:
                os.close(end)


def leader_flags(rig, out):
    return ["record", "--robot", CUBE, "--operator", rig.path, "--episodes", 1, "--out", out, "--cameras"]


def stop_at(step, stop, monkeypatch):
    decide = TwinLeaders._decide
    monkeypatch.setattr(
        TwinLeaders, "_decide", lambda self, seen, at: stop() if at == step else decide(self, seen, at)
    )


def assert_leaders_hold(rig):
    for name, arm in rig.ask("report").items():
        assert all(arm["torque"][:6]) == name.startswith("leader") and not arm["unsupported"]


def test_leaders_move_only_with_consent_and_hold_after_a_signal(tapped, tmp_path, capsys, monkeypatch):
    command = leader_flags(tapped, tmp_path / "data")
    assert "--yes" in refusal(capsys, *command)
    assert not any(any(arm["torque"]) for arm in tapped.ask("report").values())
    stop_at(25, lambda: signal.raise_signal(signal.SIGTERM), monkeypatch)
    assert call(*command, "--yes") != 0
    assert_leaders_hold(tapped)
    (episode,) = [rs.data.dataset.open_episode(path) for path in tmp_path.glob("data/incomplete/*.hdf5")]
    moved = np.ptp(episode.action, axis=0)
    assert len(episode) == 25 and moved[7:13].max() > 0.05 and not moved[:7].any()
    assert np.abs(np.diff(episode.action, axis=0)).max() <= SPEED_LIMIT / 50 + 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("tapped", [("left", "right")], indirect=True)
def test_two_leaders_hand_the_cube_over_and_are_parked_alone(tapped, tmp_path, capsys):
    assert call(*leader_flags(tapped, tmp_path / "data"), "--yes") == 0
    (episode,) = rs.open_dataset(tmp_path / "data")
    assert episode.info.strict_success and episode.info.operator == "leader"
    assert_leaders_hold(tapped)
    follow(capsys.readouterr().err.replace("--leaders-only", "--leaders-only --yes"))
    assert not any(any(arm["torque"]) or arm["unsupported"] for arm in tapped.ask("report").values())


@pytest.mark.slow
@pytest.mark.parametrize("tapped", [("left", "right")], indirect=True)
def test_when_one_leader_falls_silent_both_are_caught(tapped, tmp_path, capsys, monkeypatch):
    def silence():
        tapped.ask("silence", arm="leader_left", motor=8)
        return np.zeros(14)

    stop_at(25, silence, monkeypatch)
    assert "leader_left" in refusal(capsys, *leader_flags(tapped, tmp_path / "data"), "--yes")
    report = tapped.ask("report")
    assert all(report["leader_right"]["torque"][:6]) and all(report["leader_left"]["torque"][:3])


@pytest.mark.parametrize(
    ("robot", "operator", "cause"),
    [(CUBE, "absent.toml", "absent.toml"), (CUBE, "mose", "Did you mean 'mouse'")],
)
def test_a_wrong_operator_is_refused(robot, operator, cause, capsys):
    assert cause in refusal(capsys, "teleop", "--robot", robot, "--operator", operator)


@pytest.mark.slow
def test_a_policy_gets_the_time_that_its_demonstrations_took(tmp_path, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    record.record(CUBE, data, 2, steps=440, cameras=(), workers=1)
    assert call("train", "bc", "--data", data, "--encoder", "state", "--steps", 1, "--out", run) == 0
    assert call("eval", run, "--episodes", 1, "--videos", 0, "--workers", 1, "--out", tmp_path / "eval") == 0
    assert json.loads((tmp_path / "eval/episodes.jsonl").read_text())["steps"] == 550
    assert call("deploy", run, "--robot", CUBE) == 0 and "550 steps at" in capsys.readouterr().out


def test_teleop_needs_no_start_and_ends_with_the_quit_button(capsys):
    def play(user):
        user.press("Open right")
        until(lambda: user.robot.observe().qpos[13] > 0.3)
        assert not user.operator._keep.visible
        user.press("Quit")

    with at_the_page(play):
        assert call("teleop", "--robot", CUBE, "--operator", "mouse") == 0
    assert "ended by q" in capsys.readouterr().out
