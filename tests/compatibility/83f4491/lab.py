"""This plug-in has the robot and the encoder of the stored runs. Like them, it never changes.

A white hand reaches for a red block on a table. The camera `top` is fixed, and `wrist` travels with the hand.
"""

import numpy as np

import robotstack as rs
from robotstack.core.robot import SuccessRule
from robotstack.sim.operator import SimulatedOperator

GREY = (90, 90, 90)
FLOOR = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def top_view(hand, block, table=GREY):
    image = np.full((48, 64, 3), 15, np.uint8)
    image[6:-6, 8:-8] = table
    for place, colour in (block, (220, 30, 30)), (hand, (230, 230, 230)):
        column, row = np.rint((29, 21) + np.multiply(place, (20, 14))).astype(int)
        image[row : row + 6, column : column + 6] = colour
    return image


def wrist_view(hand):
    column, row = np.rint(32 + 32 * np.asarray(hand)).astype(int)
    return FLOOR[row : row + 32, column : column + 32].copy()


class Reach(rs.Robot):
    spec = rs.RobotSpec(
        name="lab/reach",
        rate_hz=10.0,
        joint_names=("x", "y"),
        action_names=("x", "y"),
        action_low=(-1.0, -1.0),
        action_high=(1.0, 1.0),
        absolute_actions=True,
        cameras={"top": (48, 64), "wrist": (32, 32)},
        default_cameras=("top",),
        episode_steps=6,
        success_rule=SuccessRule("last"),
        has_reward=True,
        simulated=True,
    )

    def reset(self, seed=None):
        self.hand = np.array([-0.9, 0.0])
        self.block = np.random.default_rng(seed).uniform((0, -0.9), (0.9, 0.9))

    def observe(self, cameras=()):
        views = {"top": top_view(self.hand, self.block), "wrist": wrist_view(self.hand)}
        return rs.Observation(self.hand.copy(), {camera: views[camera] for camera in cameras})

    def act(self, action):
        target = self.spec.checked_action(action).clip(-1, 1)
        self.hand = self.hand + (target - self.hand).clip(-0.4, 0.4)
        return rs.Step(target, reward=-self.distance(), success=self.distance() < 0.2)

    def distance(self):
        return float(np.abs(self.block - self.hand).max())

    def close(self):
        pass

    def expert(self):
        return Expert(self)

    def operator(self):
        return Operator(self)


class Expert(rs.Controller):
    def __init__(self, robot):
        self._robot = robot

    def act(self, observation, step):
        return observation.qpos + (self._robot.block - observation.qpos).clip(-0.4, 0.4)


class Operator(SimulatedOperator):
    def __init__(self, robot):
        super().__init__(robot.spec.rate_hz)
        self._robot = robot

    def _solved(self):
        return self._robot.distance() < 0.2

    def _gone_wrong(self, step):
        return step > 1 and not self._solved()

    def _recovered(self, step):
        return self._solved()

    def _correct(self, observation, step):
        return Expert(self._robot).act(observation, step)


def two_layers():
    from torch import nn  # here, so that a simulator's process starts without torch

    return nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, 8, 4, stride=4))


rs.register_robot("lab/reach", Reach)
rs.register_encoder("lab_two_layers", two_layers)
