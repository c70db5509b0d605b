"""Each fault strikes a second episode, through the real driver. The emulated arms are the judges."""

import itertools
import signal
import subprocess
import time
from functools import partial

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.chunks import ChunkExecutor, Execution
from robotstack.data.dataset import open_episode
from robotstack.hardware.dynamixel.bus import Port
from robotstack.runtime import predictor
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.predictor import ProcessPredictor
from robotstack.runtime.session import Session
from tests.commands import command_line, run
from tests.hardware import misbehaving
from tests.hardware.rigs import assert_safe, quick_rig
from tests.marks import cases


@pytest.fixture
def rig(tmp_path):
    with quick_rig(tmp_path, sides=("right",)) as rig:
        yield rig


class Striking(rs.Controller):
    def __init__(self, controller, strike):
        self.controller, self.strike, self.episodes = controller, strike, 0

    def reset(self):
        self.episodes += 1
        self.controller.reset()

    def act(self, observation, step):
        if (self.episodes, step) == (2, 15):
            self.strike()
        return self.controller.act(observation, step)

    def finish(self):
        self.controller.finish()


def record_two(rig, folder, strike=lambda: None, writer=None):
    with Session(rig.path, yes=True) as session:
        operator = Striking(session.person("leader"), strike)
        recording = LiveRecording(session, folder, FrameOptions(), writer)
        recording.fill(operator, "leader", 1, 0, 25)
        with recording.keeping_incomplete(1, "leader"):
            recording.keep(recording.play(operator, 1, 150), 1, "leader")
        groups = session.robot._followers, session.robot.leaders()._group
        return sum(arm._bus.retries for group in groups for arm in group.arms)


def assert_first_episode_survived(folder):
    (episode,) = rs.open_dataset(folder)
    episode.verify()
    assert len(episode) == 25 and not list(folder.glob(".*partial"))


def test_corrupt_replies_do_not_stop_the_run_and_are_never_stored(rig, tmp_path):
    rig.ask("corrupt", share=0.01)
    assert record_two(rig, tmp_path / "data") > 10
    assert all(arm["corrupted"] > 5 for arm in rig.ask("report").values())
    for episode in rs.open_dataset(tmp_path / "data"):
        assert np.abs(episode.qpos - episode.applied_action)[:, :6].max() < 0.3
    assert_safe(rig)


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("silence", {"arm": "follower_right", "motor": 4}, "follower_right's elbow"),
        ("unplug", {"arm": "follower_right"}, "follower_right was unplugged"),
        ("unplug", {"arm": "leader_right"}, "leader_right was unplugged"),
        ("fail", {"arm": "follower_right", "motor": 2}, "follower_right's shoulder .* overload"),
        ("camera", {"view": "top", "condition": "unplugged"}, "Camera top .* unplugged"),
    ],
)
def test_a_failing_part_is_named_and_the_arms_hold(rig, tmp_path, command, arguments, message):
    with pytest.raises(rs.RobotstackError, match=message):
        record_two(rig, tmp_path / "data", partial(rig.ask, command, **arguments))
    assert_first_episode_survived(tmp_path / "data")
    assert_safe(rig)
    assert all(rig.ask("report")["leader_right"]["torque"][:6]) or "leader" in message


def test_a_frozen_camera_is_named_within_200_ms_of_its_last_frame(tmp_path):
    # On a slow clock, so that the load of the machine does not count.
    with (
        quick_rig(tmp_path, sides=("right",), leaders=False, speed=0.25) as rig,
        rs.make_robot(rig.path) as robot,
    ):
        action = robot.hold()
        rig.ask("camera", view="top", condition="frozen")
        with pytest.raises(rs.RobotstackError, match="Camera top has sent no frame"):
            for _ in range(50):
                last = robot.observe(["top"]).image_times["top"]
                robot.act(action)
        assert robot.clock.now() - last < 0.2
        assert_safe(rig)


@pytest.mark.parametrize(
    ("fault", "message"), [("full", "No space left.*intact"), ("stall", "disk has stalled")]
)
def test_only_a_full_disk_loses_the_episode_in_hand(rig, tmp_path, fault, message):
    with pytest.raises(rs.RobotstackError, match=message):
        record_two(rig, tmp_path / "data", writer=partial(misbehaving.Writer, fault=fault, config=rig.config))
    assert_first_episode_survived(tmp_path / "data")
    kept = [len(open_episode(path)) for path in tmp_path.glob("data/incomplete/*.hdf5")]
    assert kept == [] if fault == "full" else kept[0] > 10
    assert_safe(rig)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "gave NaN"),
        ("shape", "gave the shape"),
        ("stall", "has not answered"),
        ("die", "policy process died"),
    ],
)
def test_a_bad_policy_is_named_and_the_arms_hold(rig, monkeypatch, fault, message):
    if fault == "stall":
        monkeypatch.setattr(predictor, "STALLED_AFTER", 1.0)
    with rs.make_robot(rig.path) as robot:
        policy = ProcessPredictor(partial(misbehaving.policy, fault), 7, robot.clock)
        policy.warm_up(robot.observe())
        executor = ChunkExecutor(policy, (), robot.spec, Execution())
        with pytest.raises(rs.RobotstackError, match=message):
            list(rs.run_episode(robot, executor, steps=500))
        policy.close()
    assert fault != "stall" or executor.held_steps > 5
    assert rig.ask("report")["follower_right"]["goal"][0] == pytest.approx(misbehaving.WAIST, abs=0.01)
    assert_safe(rig)


def test_a_leader_that_is_held_a_radian_away_does_not_pull_the_follower(rig, tmp_path):
    rig.ask("force_leader", arm="leader_right", angles=[1.0, *[None] * 6])
    with pytest.raises(rs.RobotstackError, match=r"leader's right_waist is 1\.00 rad"):
        record_two(rig, tmp_path / "data")
    assert rig.ask("report")["follower_right"]["drift"][0] < 0.02
    assert_safe(rig)


@pytest.mark.parametrize(
    "number", cases([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], {signal.SIGTERM, signal.SIGKILL})
)
def test_a_signal_leaves_the_arms_holding_and_the_same_command_goes_on(rig, tmp_path, number):
    arguments = ["record", "--robot", rig.path, "--episodes", 2, "--steps", 25, "--out", tmp_path / "data"]
    arguments += ["--yes"]
    with subprocess.Popen(
        command_line(*arguments), stdin=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        while not (tmp_path / "data/episode_0.hdf5").exists() or any(
            rig.ask("report")["leader_right"]["torque"]
        ):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert len(rs.open_dataset(tmp_path / "data")) == 1
    assert all(rig.ask("report")["leader_right"]["torque"][:6]) == (number != signal.SIGKILL)
    run(*arguments, stdin=subprocess.DEVNULL)
    assert len(rs.open_dataset(tmp_path / "data")) == 2
    assert_safe(rig)


def test_an_interrupt_in_mid_packet_leaves_the_bus_usable(rig, monkeypatch):
    def interrupted(self, length):
        if next(reads) == 3:  # the second reply's header has been read, and its data has not
            raise KeyboardInterrupt
        return read(self, length)

    read, reads = Port.readPort, itertools.count()
    with rs.make_robot(rig.path) as robot:
        robot.reset()
        monkeypatch.setattr(Port, "readPort", interrupted)
        with pytest.raises(KeyboardInterrupt):
            robot.observe()
        np.testing.assert_allclose(robot.observe().qpos[:6], robot.config.start, atol=0.05)
        assert_safe(rig)
        robot.park()
