"""An SO-101's numbers as LeRobot's driver gives them, and such an arm as a robot here."""

import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from robotstack.core.config import from_plain
from robotstack.robots.lerobot import LeRobotArm, LeRobotConfig

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
FILES = {"degrees": "so101", "normalised": "koch", "two arms": "bi_so101"}
# A calibration: each motor's ticks at the two ends of its travel.
LOW, HIGH = np.array([742, 811, 903, 858, 0, 2031]), np.array([3451, 3220, 3110, 3179, 4095, 3472])


def ticks(rows, seed=0):
    """Around a pose with the elbow bent and the gripper a quarter open."""
    middle = LOW + (HIGH - LOW) * [0.55, 0.3, 0.75, 0.65, 0.47, 0.25]
    return np.rint(middle + np.random.default_rng(seed).uniform(-20, 20, (rows, 6)))


def readings(ticks, units):
    """LeRobot's, which test_lerobot_itself.py confirms."""
    share = (ticks - LOW) / (HIGH - LOW)
    joints = (ticks - (LOW + HIGH) / 2) * 360 / 4095 if units == "degrees" else share * 200 - 100
    return np.c_[joints[:, :5], 100 * share[:, 5]].astype(np.float32)


def ours(ticks, units):
    share = (ticks - LOW) / (HIGH - LOW)
    radians = (ticks - (LOW + HIGH) / 2) * 2 * np.pi / 4095
    return np.c_[radians[:, :5], share[:, 5]] if units == "degrees" else share


def on_motors(folder, kind, edit=lambda text: text):
    """An example file whose ports are those of lerobot_motors.py, with a small camera and a calibration."""
    calibration, registers = {}, {}
    for motor, (name, low, high) in enumerate(zip(JOINTS, LOW.tolist(), HIGH.tolist(), strict=True), 1):
        calibration[name] = {
            "id": motor,
            "drive_mode": 0,
            "homing_offset": 0,
            "range_min": low,
            "range_max": high,
        }
        registers[motor] = {"min_position_limit": low, "max_position_limit": high}
        registers[motor]["present_position"] = (low + high) // 2
    for name in "follower", "follower_left", "follower_right", "leader", "leader_left", "leader_right":
        (folder / f"{name}.json").write_text(json.dumps(calibration))
    for port in range(4):
        (folder / f"port{port}").write_text(json.dumps(registers))
    text = edit(Path(f"hardware/lerobot/{FILES[kind]}.toml").read_text())
    text = text.replace("/dev/ttyACM", f"{folder}/port").replace("640, height = 480", "64, height = 48")
    (folder / "arm.toml").write_text(text.replace("\nid =", f'\ncalibration_dir = "{folder}"\nid ='))
    return folder / "arm.toml"


def registers(folder, port, name):
    return [motor[name] for motor in json.loads((folder / f"port{port}").read_text()).values()]


def arm(kind="degrees", size=(48, 64), edit=lambda text: text, **changes):
    """One of the example files over a stand-in device, and that device's pose in its own units."""
    path = Path(f"hardware/lerobot/{FILES[kind]}.toml")
    values = tomllib.loads(edit(path.read_text()))
    del values["format_version"]
    config = from_plain(LeRobotConfig, values, path)
    pose = {f"{name}.pos": float(joint.start) for name, joint in config.joints.items()}
    device = SimpleNamespace(
        name="so_follower",
        action_features=pose,
        observation_features=pose | {"front": (*size, 3)},
        is_calibrated=True,
        connect=lambda calibrate: None,
        disconnect=lambda: None,
        get_observation=lambda: pose,
        send_action=lambda goals: pose.update(goals) or goals,
    )
    vars(device).update(changes)
    return LeRobotArm(config, device), pose
