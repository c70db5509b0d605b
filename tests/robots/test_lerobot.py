"""The LeRobot adapter: its units here, and the whole of it in LeRobot's own environment."""

import json
import math
import os
import subprocess
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import robotstack as rs
from robotstack.robots.lerobot import _holding
from tests.commands import call
from tests.formats import so_arms

EXAMPLE = Path("hardware/lerobot/so101.toml")
FILE = """
driver = "lerobot"
robot = {{ type = "bench_arm", log = "{log}" }}
teleoperator = {{ type = "bench_leader" }}
joints.pan = {{ unit = "degrees", limits = [-90, 90], start = 0 }}
joints.gripper = {{ unit = "range", limits = [0, 100], start = 10, speed = 300 }}
"""
in_lerobot = pytest.mark.skipif(
    "LEROBOT_PYTHON" not in os.environ, reason="LEROBOT_PYTHON names no Python with LeRobot and robotstack"
)


def so101(**changes):
    arm, pose = so_arms.arm(size=(4, 6), **changes)
    pose.update(dict.fromkeys(pose, 45.0))
    return arm, pose


@dataclass
class ArmConfig:
    use_degrees: bool = True
    disable_torque_on_disconnect: bool = True


@dataclass
class PairConfig:
    left_arm_config: ArmConfig
    right_arm_config: ArmConfig


def test_degrees_become_radians_and_a_range_zero_to_one():
    arm, pose = so101(send_action=lambda goals: pose.update(goals) or goals | {"wrist_roll.pos": 90.0})
    np.testing.assert_allclose(arm.observe().qpos, [math.pi / 4] * 5 + [0.45])
    applied = arm.act([math.pi / 6] * 5 + [0.2]).action
    np.testing.assert_allclose(list(pose.values()), [30] * 5 + [20])
    np.testing.assert_allclose(applied, [math.pi / 6] * 4 + [math.pi / 2, 0.2])  # as the device says
    assert arm.spec.cameras == {"front": (4, 6)} and arm.spec.max_speed[-2:] == (3, 2.5)
    assert (arm.spec.action_low[-1], arm.spec.action_high[1]) == (0, pytest.approx(math.radians(100)))


def test_narrower_limits_leave_a_range_s_meaning_to_its_ends():
    arm, pose = so_arms.arm(
        "normalised", edit=lambda text: text.replace("limits = [-100, 100]", "limits = [-50, 80]")
    )
    arm.act([0.75] * 6)
    np.testing.assert_allclose(list(pose.values()), [50] * 5 + [75])
    assert (arm.spec.action_low[0], arm.spec.action_high[0]) == pytest.approx((0.25, 0.9))
    with pytest.raises(rs.RobotstackError, match="use_degrees = true"):
        so_arms.arm("normalised", config=ArmConfig())


def test_a_frame_that_is_given_again_keeps_its_time(monkeypatch):
    buffer = np.zeros((4, 6, 3), np.uint8)
    arm, pose = so101(get_observation=lambda: pose | {"front": buffer})
    monkeypatch.setattr(
        "robotstack.robots.lerobot.time", SimpleNamespace(monotonic=iter([1.0, 2.0, 3.0]).__next__)
    )
    first, again = arm.observe(["front"]), arm.observe(["front"])
    buffer[0, 0, 0] = 1
    new = arm.observe(["front"])
    assert [(seen.time, seen.image_times["front"]) for seen in (first, again, new)] == [
        (1, 1),
        (2, 1),
        (3, 3),
    ]
    assert not again.images["front"].any() and new.images["front"].any()


def test_each_of_two_arms_keeps_its_torque_unless_the_file_says_otherwise():
    limp = {"disable_torque_on_disconnect": True}
    settings = _holding(PairConfig, {"left_arm_config": {}, "right_arm_config": limp})
    assert settings == {"left_arm_config": {"disable_torque_on_disconnect": False}, "right_arm_config": limp}


def test_a_robot_that_cannot_be_told_to_hold_is_named_before_it_connects(capsys):
    so_arms.arm("two arms", config=PairConfig(ArmConfig(), ArmConfig()))
    assert not capsys.readouterr().err
    said = []
    so101(
        config=make_dataclass("Config", [])(), connect=lambda calibrate: said.append(capsys.readouterr().err)
    )
    assert "may fall when this command ends" in said[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": ArmConfig(use_degrees=False)}, "use_degrees = false"),
        ({"action_features": {"x.vel": float}}, "has the actions x.vel"),
        ({"is_calibrated": False}, "lerobot-calibrate"),
        ({"connect": lambda calibrate: open("/absent/port")}, "failed in connect: FileNotFoundError"),  # noqa: PTH123, SIM115
    ],
)
def test_a_device_that_does_not_fit_is_named(change, message):
    with pytest.raises(rs.RobotstackError, match=message):
        so101(**change)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"degrees"', '"radians"', "are not radians"),
        ("[-90, 90]", "[90, -90]", "a lower and then a higher"),
        ("limits = [0, 100]", "limits = [0, 100], ends = [0, 50]", "must enclose the limits"),
        ("start = 0", "start = 120", "start is 120"),
        ('unit = "range", ', "", "joints.gripper.unit is missing"),
    ],
)
def test_wrong_units_and_limits_are_refused_before_a_device_is_opened(tmp_path, old, new, message):
    (tmp_path / "arm.toml").write_text(FILE.format(log="unused").replace(old, new))
    with pytest.raises(rs.RobotstackError, match=message):
        rs.make_robot(tmp_path / "arm.toml")


def robotstack_in_lerobot(*arguments, plugin="lerobot_devices.py"):
    plugins = {"ROBOTSTACK_PLUGINS": str(Path(__file__).with_name(plugin))}
    line = [os.environ["LEROBOT_PYTHON"], "-m", "robotstack", *map(str, arguments), "--yes"]
    return subprocess.run(
        line, env=os.environ | plugins, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


@pytest.mark.slow
@in_lerobot
def test_devices_on_lerobots_base_classes_are_recorded_behind_the_guard(tmp_path):
    (tmp_path / "arm.toml").write_text(FILE.format(log=tmp_path / "log"))
    flags = ["--episodes", 1, "--steps", 10, "--out", tmp_path / "data"]
    result = robotstack_in_lerobot("record", "--robot", tmp_path / "arm.toml", *flags)
    assert result.returncode == 0 and "left out: front_depth" in result.stderr, result.stderr
    (episode,) = rs.open_dataset(tmp_path / "data")
    np.testing.assert_allclose(episode.action, [[-math.pi / 4, 0.8]] * 10)
    assert episode.image("front", 9)[0, 0, 0] > 190 and episode.info.operator == "leader"
    sent = [json.loads(line)["pan.pos"] for line in (tmp_path / "log").read_text().splitlines()]
    assert np.abs(np.diff([20, *sent])).max() <= math.degrees(1 / 30) + 1e-9 and sent[-1] == pytest.approx(
        -45
    )


@pytest.mark.slow
@in_lerobot
def test_the_example_file_gets_as_far_as_lerobots_own_so101_opening_its_port(tmp_path):
    (tmp_path / "arm.toml").write_text(EXAMPLE.read_text().replace("/dev/ttyACM", f"{tmp_path}/absent"))
    result = robotstack_in_lerobot("teleop", "--robot", tmp_path / "arm.toml")
    assert result.returncode == 2 and "so_follower failed in connect" in result.stderr, result.stderr


@pytest.mark.slow
@in_lerobot
def test_lerobots_own_two_arms_hold_after_a_recording_that_it_can_have_back(tmp_path):
    # A camera in an arm's own config must be found too.
    camera = 'cameras.wrist = { type = "opencv", index_or_path = 0, width = 64, height = 48, fps = 30 }'
    rig = so_arms.on_motors(
        tmp_path,
        "two arms",
        lambda text: text.replace("cameras.front", "#").replace('ACM0",', f'ACM0", {camera},'),
    )
    flags = ["--episodes", 1, "--steps", 5, "--out", tmp_path / "data"]
    result = robotstack_in_lerobot("record", "--robot", rig, *flags, plugin="lerobot_motors.py")
    assert result.returncode == 0 and "may fall" not in result.stderr, result.stderr
    assert [so_arms.registers(tmp_path, port, "torque_enable") for port in (0, 1)] == [[1] * 6] * 2
    assert call("data", "convert", tmp_path / "data", tmp_path / "export", "--to", "lerobot") == 0
    (episode,) = rs.open_dataset(tmp_path / "export", mapping={"units": "other"})
    middle = so_arms.readings((so_arms.LOW + so_arms.HIGH)[None] // 2, "degrees")
    np.testing.assert_allclose(episode.action, np.tile(middle, (5, 2)), atol=1e-4)
    assert (episode.action_names[-1], episode.cameras) == ("right_gripper.pos", ("left_wrist",))
