"""A plug-in for commands under test: an arm, and logs of what happened that owe nothing to the recorder.

The logs go to the folder in WITNESS_FOLDER.
"""

import os
from pathlib import Path

import numpy as np

import robotstack as rs
from robotstack.hardware.rig import Rig
from robotstack.hardware.virtual.client import ask_scene
from robotstack.hardware.virtual.rig import EmulatedRig
from robotstack.runtime import session

JOINTS = tuple(f"joint_{number}" for number in range(6))
TREMOR = 0.01  # radians to either side


def log(name, text):
    with (Path(os.environ["WITNESS_FOLDER"]) / name).open("a") as file:
        file.write(text)


class Arm(rs.Robot):
    spec = rs.RobotSpec(
        name="test/arm",
        rate_hz=50.0,
        joint_names=JOINTS,
        action_names=JOINTS,
        action_low=(-3.0,) * 6,
        action_high=(3.0,) * 6,
        absolute_actions=True,
        cameras={"top": (48, 64)},
        default_cameras=("top",),
        episode_steps=80,
    )
    start_action = (0.3,) * 6

    def __init__(self):
        self.act(np.zeros(6))  # like some vendors' drivers, it goes home as it connects

    def reset(self, seed=None):
        pass

    def observe(self, cameras=()):
        image = np.kron(np.eye(4), np.full((12, 16), 200)).astype(np.uint8)[..., None].repeat(3, 2)
        return rs.Observation(self.pose.copy(), dict.fromkeys(cameras, image))

    def act(self, action):
        self.pose = self.spec.checked_action(action)
        log("goals", " ".join(map(str, self.pose)) + "\n")
        return rs.Step(self.pose)

    def close(self):
        pass

    def teleoperator(self):
        return TremblingLeader()


class TremblingLeader(rs.Controller):
    def act(self, observation, step):
        return np.full(6, 0.9 + TREMOR * np.sin(step))


def counted_episode(*arguments, **options):
    """A line for each episode, with a letter for each of its rows: o if an operator had taken over, or x."""
    log("rows", "\n")
    for transition in rs.run_episode(*arguments, **options):
        log("rows", "o" if transition.intervention else "x")
        yield transition


def still_operator(rig):
    """The emulator's teleoperator squeezes, but neither presses the pedal nor moves the leaders."""
    operator = Rig.operator(rig)
    reset = operator.reset
    operator.reset = lambda: (reset(), ask_scene(rig.config.scene, command="stand_by", corrects=False))
    return operator


rs.register_robot("test/arm", Arm)
session.run_episode = counted_episode
if os.environ.get("WITNESS_STILL_OPERATOR"):
    EmulatedRig.operator = still_operator
