"""Two hands move in a plane and pick blocks up. What becomes of the blocks is logged."""

from pathlib import Path

import numpy as np

import robotstack as rs
from robotstack.core.chunks import Execution, InlinePredictor
from robotstack.core.loop import Replay
from robotstack.core.robot import SuccessRule
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.data.episode import EpisodeInfo
from robotstack.monitor.executor import MonitoredExecutor

NAMES = tuple(f"{side}_{joint}" for side in ("left", "right") for joint in ("across", "lift", "gripper"))
HOME = np.array([-1.0, 1, 1, 1, 1, 1])
LEFT, RIGHT, WIDTH, SIZE, MOVE = 0, 1, 0.6, (48, 64), 8  # a move takes so many steps


class Picker(rs.Robot):
    """`job` is `stack` (the right hand carries one block away, then the other), `both` or `hand over`."""

    start_action = HOME

    def __init__(self, job="stack", names=NAMES, simulated=True, mishaps=None):
        """`mishaps` maps a step to a function of this robot."""
        self.spec = rs.RobotSpec(
            name="test/picker",
            rate_hz=10.0,
            joint_names=names,
            action_names=names,
            action_low=(-2.0, 0.0, 0.0) * 2,
            action_high=(2.0, 2.0, 1.0) * 2,
            absolute_actions=True,
            cameras={"top": SIZE},
            default_cameras=("top",),
            episode_steps=150,
            success_rule=SuccessRule("last"),
            simulated=simulated,
        )
        self.job, self.mishaps = job, mishaps or {}
        self.reset(0)

    def reset(self, seed=None):
        self.hands, self.steps, self.jammed = HOME.reshape(2, 3).copy(), 0, False
        self.blocks = np.array([(-0.5, 0.0), (0.5, 0.0)]) + np.random.default_rng(seed).uniform(
            -0.2, 0.2, (2, 1)
        ) * (1, 0)
        self.held, self.picks, self.falls = {}, [], []  # by hand its block; each block picked; each height

    def observe(self, cameras=()):
        image = np.full((*SIZE, 3), 60, np.uint8) + np.arange(SIZE[1], dtype=np.uint8)[:, None]
        for (x, z), colour in zip(
            [*self.hands[:, :2], *self.blocks], [250, 250, (250, 0, 0), (250, 0, 0)], strict=True
        ):
            row, column = round(40 - 25 * z), round(32 + 14 * x)
            image[row - 4 : row + 4, column - 4 : column + 4] = colour
        return rs.Observation(self.hands.flatten(), dict.fromkeys(cameras, image))

    def act(self, action):
        self.mishaps.get(self.steps, lambda robot: None)(self)
        self.steps += 1
        for hand, (x, z, opening) in enumerate(np.reshape(action, (2, 3))):
            place = self.hands[hand, :2] if self.jammed else (x, z)
            near = np.flatnonzero(np.abs(self.blocks - place).max(1) < 0.08)
            if hand not in self.held and opening < WIDTH <= self.hands[hand, 2] and near.size:
                self.held[hand] = near[0]
                self.picks.append(near[0])
            elif hand in self.held and opening > WIDTH:
                block = self.held.pop(hand)
                if block not in self.held.values():
                    self.falls.append(self.blocks[block, 1])
                    self.blocks[block, 1] = 0
            self.hands[hand] = *place, max(opening, WIDTH * (hand in self.held))
            if hand in self.held:
                self.blocks[self.held[hand]] = place
        goals = {
            "stack": (self.blocks[:, 0] > 1.2).all() and not self.held,
            "both": len(self.held) == 2 and (self.blocks[:, 1] > 0.5).all(),
            "hand over": list(self.held) == [LEFT],
        }
        return rs.Step(np.array(action), success=bool(goals[self.job]))

    def close(self):
        pass

    def snatch(self, block, to):
        self.held = {hand: own for hand, own in self.held.items() if own != block}
        self.blocks[block] = to, 0

    def plan(self):
        """Return all that is left to do as things now lie, which a policy then plays blind."""
        poses = [
            np.where(
                [0, 0, 1], self.hands[:, 2:] * [[LEFT not in self.held], [RIGHT not in self.held]], self.hands
            )
        ]

        def move(**goals):
            poses.append(poses[-1].copy())
            for side, goal in goals.items():
                poses[-1][RIGHT if side == "right" else LEFT] = goal

        def pick(**blocks):
            for z, opening in (0.7, 1), (0, 1), (0, 0), (0.7, 0):
                move(**{side: (self.blocks[block, 0], z, opening) for side, block in blocks.items()})

        if self.job == "stack":
            for block in np.flatnonzero(self.blocks[:, 0] < 1.2)[::-1]:
                if RIGHT not in self.held or self.held[RIGHT] != block:
                    pick(right=block)
                for z, opening in (0.7, 0), (0, 0), (0, 1), (0.7, 1):
                    move(right=(1.4 + 0.3 * block, z, opening))
        elif self.job == "both":
            if not self.held:
                pick(left=0, right=1)
            move(left=(-0.1, 1, 0), right=(0.1, 1, 0))
        else:
            if not self.held:
                pick(right=1)
            if list(self.held) != [LEFT]:
                move(right=(0, 1, 0)), move(left=(0, 1, 1)), move(left=(0, 1, 0)), move(right=(0, 1, 1))
            move(left=(-1, 1, 0), right=(1, 1, 1)), move(left=(-1.5, 1.3, 0)), move(left=(-1.5, 0.7, 0))
        times, corners = np.arange(1, 151) / MOVE, np.reshape(poses, (-1, 6))
        return np.column_stack([np.interp(times, range(len(corners)), values) for values in corners.T])

    def expert(self):
        return Planned(self)


class Planned(Replay):
    def __init__(self, robot):
        self._robot = robot

    def reset(self):
        super().__init__(self._robot.plan())


def demonstration(robot, seed, frames=lambda images: images):
    played = list(rs.run_episode(robot, robot.expert(), seed=seed, cameras=[lambda step: ["top"]]))
    columns = {"qpos": [each.observation.qpos for each in played], "action": [each.action for each in played]}
    images = frames([each.observation.images["top"] for each in played])
    views = {"top": FrameReader(SIZE, images.__getitem__)}
    return ArrayEpisode(Path(f"episode_{seed}.hdf5"), EpisodeInfo(robot.spec), columns, views)


def policy(robot, monitor, retries=None, **execution):
    predictor = InlinePredictor(lambda observation: robot.plan())
    execution = Execution(retries=retries, **execution)
    return MonitoredExecutor(predictor, ["top"], robot.spec, execution, monitor=monitor)


def play(robot, controller, seed=100):
    return list(rs.run_episode(robot, controller, seed=seed, steps=750))
