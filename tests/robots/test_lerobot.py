"""The LeRobot adapter: its units here, and the whole of it in LeRobot's own environment."""

import json
import math
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.config import from_plain, read_toml
from robotstack.robots.lerobot import LeRobotArm, LeRobotConfig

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
    values = read_toml(EXAMPLE)
    del values["format_version"]
    config = from_plain(LeRobotConfig, values, EXAMPLE)
    pose = {f"{name}.pos": 45.0 for name in config.joints}
    device = SimpleNamespace(
        name="so_follower",
        action_features=pose,
        observation_features=pose | {"front": (4, 6, 3)},
        is_calibrated=True,
        connect=lambda calibrate: None,
        disconnect=lambda: None,
        get_observation=lambda: pose,
        send_action=lambda goals: pose.update(goals) or goals | {"wrist_roll.pos": 90.0},
    )
    vars(device).update(changes)
    return LeRobotArm(config, device), pose


def test_degrees_become_radians_and_a_range_zero_to_one():
    arm, pose = so101()
    np.testing.assert_allclose(arm.observe().qpos, [math.pi / 4] * 5 + [0.45])
    applied = arm.act([math.pi / 6] * 5 + [0.2]).action
    np.testing.assert_allclose(list(pose.values()), [30] * 5 + [20])
    np.testing.assert_allclose(applied, [math.pi / 6] * 4 + [math.pi / 2, 0.2])  # as the device says
    assert arm.spec.cameras == {"front": (4, 6)} and arm.spec.max_speed[-2:] == (3, 2.5)
    assert (arm.spec.action_low[-1], arm.spec.action_high[1]) == (0, pytest.approx(math.radians(100)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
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
        ("start = 0", "start = 120", "start is 120"),
        ('unit = "range", ', "", "joints.gripper.unit is missing"),
    ],
)
def test_wrong_units_and_limits_are_refused_before_a_device_is_opened(tmp_path, old, new, message):
    (tmp_path / "arm.toml").write_text(FILE.format(log="unused").replace(old, new))
    with pytest.raises(rs.RobotstackError, match=message):
        rs.make_robot(tmp_path / "arm.toml")


def robotstack_in_lerobot(*arguments):
    plugins = {"ROBOTSTACK_PLUGINS": str(Path(__file__).with_name("lerobot_devices.py"))}
    line = [os.environ["LEROBOT_PYTHON"], "-m", "robotstack", *map(str, arguments)]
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
