"""This plug-in has tasks that a learner can solve in seconds, and encoders that need no download.

A white hand slides over a table, at the velocity that it is given, and has to stop at a red block.
"""

import dataclasses

import numpy as np
from PIL import Image

import robotstack as rs
from robotstack.core.robot import SuccessRule

SIZE = (48, 64)  # of the frames as they are drawn
SPEED = 0.3  # the farthest move in one step; the table reaches from -1 to 1
NEAR = 0.3


class Reach(rs.Robot):
    """The hand starts on the left, and only the camera shows where the block lies."""

    spec = rs.RobotSpec(
        name="toy/reach",
        rate_hz=10.0,
        joint_names=("x", "y"),
        action_names=("move_x", "move_y"),
        action_low=(-1.0, -1.0),
        action_high=(1.0, 1.0),
        absolute_actions=False,
        cameras={"top": SIZE},
        default_cameras=("top",),
        episode_steps=10,
        success_rule=SuccessRule("last"),
        has_reward=True,
        simulated=True,
    )
    table = (90, 90, 90)

    def __init__(self, image_size=SIZE):
        self.spec = dataclasses.replace(self.spec, cameras={"top": tuple(image_size)})

    def reset(self, seed=None):
        self.hand = np.array([-0.9, 0.0])
        self.block = np.random.default_rng(seed).uniform((-0.2, -0.9), (0.9, 0.9))

    def observe(self, cameras=()):
        image = np.full((*SIZE, 3), 15, np.uint8)
        image[6:-6, 8:-8] = self.table
        # The block is the larger, so the hand never hides it.
        for place, radius, colour in (self.block, 4, (220, 30, 30)), (self.hand, 2, (240, 240, 240)):
            column, row = np.rint((32, 24) + place * (20, 14)).astype(int)
            image[row - radius : row + radius, column - radius : column + radius] = colour
        height, width = self.spec.cameras["top"]
        frame = np.array(Image.fromarray(image).resize((width, height)))
        return rs.Observation(self.hand.copy(), dict.fromkeys(cameras, frame))

    def act(self, action):
        move = self.spec.checked_action(action).clip(-1, 1)
        self.hand = (self.hand + SPEED * move).clip(-1, 1)
        distance = float(np.linalg.norm(self.block - self.hand))
        return rs.Step(move, reward=1 - distance, success=distance < NEAR)

    def close(self):
        pass

    def expert(self):
        return Expert(self)


class Expert(rs.Controller):
    def __init__(self, robot):
        self._robot = robot

    def act(self, observation, step):
        return (2 * (self._robot.block - observation.qpos)).clip(-1, 1)


class ReachOnAnotherTable(Reach):
    spec = dataclasses.replace(Reach.spec, name="toy/reach_on_another_table")
    table = (200, 150, 90)


class Dock(Reach):
    """The hand starts anywhere, and the block in the middle holds it once it is near. There is no reward.

    Optimal transport ignores the order of frames, so it would not tell staying from passing through.
    """

    spec = dataclasses.replace(Reach.spec, name="toy/dock", has_reward=False)

    def reset(self, seed=None):
        angle = np.random.default_rng(seed).uniform(0, 2 * np.pi)
        self.hand, self.block = 0.9 * np.array([np.cos(angle), np.sin(angle)]), np.zeros(2)

    def act(self, action):
        if np.linalg.norm(self.hand) < NEAR:
            return rs.Step(self.spec.checked_action(action).clip(-1, 1), success=True)
        return dataclasses.replace(super().act(action), reward=None)


# The factories import torch themselves, so that a simulator's process starts without it.
def patches():
    """Return an untrained network that gives a grid of tokens."""
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 32, 16, stride=16), nn.ReLU())


def keypoints():
    """Return a spatial softmax, which stands for a pretrained encoder: its features follow the objects."""
    import torch

    class Keypoints(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heat = torch.nn.Conv2d(3, 2, 1, bias=False)  # of red, and of white
            self.heat.weight.data = torch.tensor([[20.0, -10, -10], [10, 10, 10]]).view(2, 3, 1, 1)

        def forward(self, pixels):
            weights = self.heat(pixels).flatten(2).softmax(2)
            places = torch.cartesian_prod(*(torch.linspace(-2, 2, side) for side in pixels.shape[2:]))
            angles = (weights @ places).flatten(1)
            return torch.cat([angles.sin(), angles.cos()], 1)  # so that a cosine distance tells places apart

    return Keypoints()


for robot in Reach, ReachOnAnotherTable, Dock:
    rs.register_robot(robot.spec.name, robot)
rs.register_encoder("toy_patches", patches)
rs.register_encoder("toy_keypoints", keypoints, mean=(0, 0, 0), std=(1, 1, 1))
