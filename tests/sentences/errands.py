"""This plug-in has a robot that draws one of three goals, and a text encoder that needs no download.

A hand goes to the red, the green or the blue spot. It offers nothing but the sentence in its observations.
"""

import re
import zlib

import numpy as np

import robotstack as rs
from robotstack.core.robot import SuccessRule

COLOURS = {"red": (230, 30, 30), "green": (30, 200, 30), "blue": (40, 70, 240)}
SENTENCES = [f"go to the {colour} spot" for colour in COLOURS]
SIZE, SPEED, NEAR = (96, 96), 0.3, 0.25


class Errands(rs.Robot):
    spec = rs.RobotSpec(
        name="toy/errands",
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
        simulated=True,
    )

    def __init__(self, state=False):
        self.reset(0)

    def reset(self, seed=None):
        random = np.random.default_rng(seed)
        angles = random.uniform(0, 7) + random.permutation(3) * 2 * np.pi / 3 + random.uniform(-0.4, 0.4, 3)
        self.spots = random.uniform(0.55, 0.85, (3, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
        self.hand, self.goal = np.zeros(2), int(random.integers(3))

    def observe(self, cameras=()):
        image = np.full((*SIZE, 3), 90, np.uint8)
        for place, colour in zip((*self.spots, self.hand), (*COLOURS.values(), 240), strict=True):
            (column, row), radius = np.rint(48 + 42 * place).astype(int), 2 if colour == 240 else 5
            image[row - radius : row + radius, column - radius : column + radius] = colour
        images, state = dict.fromkeys(cameras, image), np.append(self.spots, self.hand)
        return rs.Observation(self.hand.copy(), images, state=state, task=SENTENCES[self.goal])

    def act(self, action):
        move = self.spec.checked_action(action).clip(-1, 1)
        self.hand = (self.hand + SPEED * move).clip(-1, 1)
        return rs.Step(move, success=bool(np.linalg.norm(self.spots[self.goal] - self.hand) < NEAR))

    def close(self):
        pass

    def expert(self):
        return Expert(self)


class Expert(rs.Controller):
    def __init__(self, robot):
        self._robot = robot

    def act(self, observation, step):
        return (1.5 * (self._robot.spots[self._robot.goal] - observation.qpos)).clip(-1, 1)


def words():
    """Return a text encoder that gives each word a random vector of its own."""

    def encode(sentence):
        seeds = [zlib.crc32(word.encode()) for word in re.findall(r"\w+", sentence.lower())] or [0]
        return [np.random.default_rng(seed).normal(size=256) for seed in seeds]

    return encode


rs.register_robot("toy/errands", Errands)
rs.register_text_encoder("toy_words", words)
