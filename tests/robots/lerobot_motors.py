"""Lets LeRobot's own arms run with no hardware. A port is a JSON file of each motor's registers."""

import json
from pathlib import Path

import numpy as np
from lerobot.cameras.opencv import OpenCVCamera
from lerobot.motors import SerialMotorsBus


class Motors:
    """In place of rustypot's bus. A motor is at its goal at once."""

    def __init__(self, port):
        self.file = Path(port)
        self.registers = json.loads(self.file.read_text())

    def read_register_with_error(self, motor, name, retries=0):
        return self.registers[str(motor)].get(name, 0), 0

    def write_register_with_error(self, motor, name, value, retries=0):
        self.registers[str(motor)]["present_position" if name == "goal_position" else name] = value
        return 0

    def sync_read_register_with_error(self, motors, name, retries=0):
        return [self.read_register_with_error(motor, name) for motor in motors]

    def sync_write_register(self, motors, name, values, retries=0):
        for motor, value in zip(motors, values, strict=True):
            self.write_register_with_error(motor, name, value)

    def set_torque(self, motors, enabled, retries=0):
        self.sync_write_register(motors, "torque_enable", [int(enabled)] * len(motors))
        return {}

    def close(self):
        self.file.write_text(json.dumps(self.registers))


SerialMotorsBus._open_bus = lambda bus: Motors(bus.port)
SerialMotorsBus._handshake = lambda bus: None
OpenCVCamera.connect = OpenCVCamera.disconnect = lambda camera: None
OpenCVCamera.is_connected = True
OpenCVCamera.read_latest = lambda camera: np.full((camera.height, camera.width, 3), 90, np.uint8)
