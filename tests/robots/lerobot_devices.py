"""An arm and a leader on LeRobot's own base classes, in degrees. Each command is appended to a log file."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig

FEATURES = {"pan.pos": float, "gripper.pos": float}


class Device:
    is_connected, is_calibrated = False, True
    action_features = FEATURES

    def connect(self, calibrate=True):
        assert not calibrate
        self.is_connected = True

    def calibrate(self):
        raise AssertionError

    def configure(self):
        pass

    def disconnect(self):
        self.is_connected = False


@RobotConfig.register_subclass("bench_arm")
@dataclass
class BenchArmConfig(RobotConfig):
    log: Path
    disable_torque_on_disconnect: bool = True


class BenchArm(Device, Robot):
    config_class, name = BenchArmConfig, "bench_arm"
    observation_features = FEATURES | {"front": (48, 64, 3), "front_depth": (48, 64, 1)}

    def __init__(self, config):
        super().__init__(config)
        self.config, self.pose = config, {"pan.pos": 20.0, "gripper.pos": 10.0}
        assert not config.disable_torque_on_disconnect

    def get_observation(self):
        image = np.zeros((48, 64, 3), np.uint8)
        image[:, : 32 + int(self.pose["pan.pos"] / 4), 0] = 200
        return self.pose | {"front": image, "front_depth": image[..., :1]}

    def send_action(self, action):
        self.pose = dict(action)
        with self.config.log.open("a") as log:
            print(json.dumps(action), file=log)
        return action


@TeleoperatorConfig.register_subclass("bench_leader")
@dataclass
class BenchLeaderConfig(TeleoperatorConfig):
    pass


class BenchLeader(Device, Teleoperator):
    config_class, name, feedback_features = BenchLeaderConfig, "bench_leader", FEATURES

    def get_action(self):
        return {"pan.pos": -45.0, "gripper.pos": 80.0}

    def send_feedback(self, feedback):
        pass
