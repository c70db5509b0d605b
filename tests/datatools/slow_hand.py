"""Demonstrates the example task files as a person with a mouse does: slowly, with waits, and with fumbles."""

from pathlib import Path

import numpy as np

from robotstack.core.loop import Controller, judge, run_episode
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime.demonstrations import describe_episode
from robotstack.runtime.environments import EnvConfig

TASKS = Path(__file__).parents[2] / "sim" / "tasks"


class SlowHand(Controller):
    def __init__(self, robot, script):
        from robotstack.sim.aloha.expert import Arm

        self.robot, self.script = robot, script
        self.arms = {side: Arm(robot.model, side) for side in ("left", "right")}

    def act(self, observation, step):
        if step == 0:
            self.poses = dict(zip(self.arms, observation.qpos.reshape(2, 7), strict=True))
            self.actions = self.script(self)
        return next(self.actions, None)

    def find(self, name):
        """An object's place on the table, and its turn in degrees."""
        pose = self.robot.object_poses()[name]
        return pose[:2], (np.degrees(2 * np.arctan2(pose[6], pose[3])) + 45) % 90 - 45

    def move(self, seconds, height, grip, **places):
        from robotstack.sim.aloha.expert import Waypoint

        start = np.concatenate(list(self.poses.values()))
        for side, (place, yaw) in places.items():
            point = Waypoint(0, (*place, height), grip, pitch=80, yaw=yaw)
            self.poses[side] = self.arms[side].reach(point, twist=-yaw)
        end = np.concatenate(list(self.poses.values()))
        yield from np.linspace(start, end, round(50 * seconds))
        yield from [end] * 15

    def follow(self, moves, **places):
        for move in moves:
            yield from self.move(*move, **places)

    def pick(self, name):
        moves = (1, 0.12, 1), (1, 0.014, 1), (0.4, 0.014, 0), (0.8, 0.13, 0)
        yield from self.follow(moves, right=self.find(name))

    def put(self, target, height):
        moves = (1.5, 0.15, 0), (0.8, height, 0), (0.3, height, 1), (0.8, 0.17, 1)
        yield from self.follow(moves, right=(self.find(target)[0], 0))


def block_in_bowl(hand):
    """It closes on nothing above the block, then drops the block, and only then gets it right."""
    place, yaw = hand.find("block")
    yield from hand.follow([(1, 0.12, 1), (0.6, 0.06, 1), (0.3, 0.06, 0), (0.3, 0.1, 1)], right=(place, yaw))
    yield from hand.pick("block")
    yield from hand.follow([(0.6, 0.06, 0), (0.3, 0.06, 1)], right=(place + np.array([0.03, -0.04]), yaw))
    yield from hand.pick("block")
    yield from hand.put("bowl", 0.06)


def tower(hand):
    for block, target, height in ("red", "plate", 0.025), ("blue", "red", 0.072):
        yield from hand.pick(block)
        yield from hand.put(target, height)


def lift_bar(hand):
    """One arm after the other takes an end. Both then lift the bar, and carry it sideways."""
    place, yaw = hand.find("bar")
    along = 0.11 * np.array([np.cos(np.radians(yaw)), np.sin(np.radians(yaw))])
    ends = {"left": (place - along, yaw), "right": (place + along, yaw)}
    for side, end in ends.items():
        yield from hand.follow([(1, 0.12, 1), (1, 0.014, 1), (0.4, 0.014, 0)], **{side: end})
    yield from hand.move(1, 0.14, 0, **ends)
    yield from hand.move(1.5, 0.16, 0, left=((-0.11, 0.64), 0), right=((0.11, 0.64), 0))


def demonstrate(script, folder, seed=0, steps=5000):
    """Save an episode of the task file that has the script's name."""
    scene = EnvConfig.of(str(TASKS / f"{script.__name__}.toml"), state=True)
    with scene.open() as robot, EpisodeWriter(folder / f"episode_{seed}.hdf5", robot.spec) as writer:
        transitions = list(run_episode(robot, SlowHand(robot, script), seed=seed, steps=steps))
        for transition in transitions:
            writer.add(transition)
        outcome = judge(robot.spec, [each.step for each in transitions])
        writer.save(describe_episode(scene, "mouse", seed, outcome, transitions[0].observation.task))
    return folder
