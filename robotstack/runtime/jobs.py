"""What an evaluation asks of its workers: an episode's outcome, a first look at a scene, and a video."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from robotstack.core.capabilities import HasExpert, require
from robotstack.core.chunks import ChunkExecutor, Execution, InlinePredictor
from robotstack.core.controller import Controller, Replay
from robotstack.core.loop import Outcome, Transition, every, judge, run_episode
from robotstack.core.robot import Observation, Robot, RobotSpec
from robotstack.data.video import encode_video
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Request
from robotstack.sim.options import MIN_IMAGE_SIDE

# A video is played again, small and at fast quality, so that it costs about as much as one episode.
_VIDEO_HEIGHT, _VIDEO_FRAMES = 240, 50


@dataclass(frozen=True)
class PolicyInterface:
    """The parent's policy, as a worker needs to know it."""

    cameras: tuple[str, ...]
    execution: Execution = field(default_factory=Execution)


@dataclass(frozen=True)
class Rollout:
    scene: EnvConfig
    seed: int
    interface: PolicyInterface | None
    """None for the task's scripted expert."""
    end_early: bool = False
    """Stop once success or failure is settled. The outcome then has no return and no strict success."""

    def __call__(self, robots: EnvCache, request: Request) -> Outcome:
        robot = robots[self.scene]
        controller = self.controller(robot, request)
        rule = robot.spec.success_rule if self.end_early else None
        steps, flags = [], []
        for transition in run_episode(robot, controller, seed=self.seed):
            steps.append(transition.step)
            flags.append(bool(transition.step.success))
            if rule and rule.settled(flags, robot.spec.episode_steps - len(flags)):
                controller.finish()
                break
        outcome = judge(robot.spec, steps, controller.held_steps)
        return replace(outcome, strict_success=None, total_reward=None) if rule else outcome

    def controller(self, robot: Robot, request: Request) -> Controller:
        if self.interface is None:
            return require(robot, HasExpert).expert()
        numbers = itertools.count()

        def predict(observation: Observation) -> np.ndarray:
            # A policy that samples then acts the same, whichever worker plays the episode, and when.
            seed = np.random.SeedSequence([self.seed, next(numbers)]).generate_state(1)[0]
            return request((observation, int(seed)))

        cameras, execution = self.interface.cameras, self.interface.execution
        return ChunkExecutor(InlinePredictor(predict), cameras, robot.spec, execution)

    def play(self, robots: EnvCache, request: Request) -> Iterator[Transition]:
        robot = robots[self.scene]
        return run_episode(robot, self.controller(robot, request), seed=self.seed)


@dataclass(frozen=True)
class ReadSpec:
    scene: EnvConfig

    def __call__(self, robots: EnvCache, request: Request) -> RobotSpec:
        return robots[self.scene].spec


@dataclass(frozen=True)
class StateSize:
    scene: EnvConfig

    def __call__(self, robots: EnvCache, request: Request) -> int:
        robot = robots[self.scene]
        robot.reset(0)
        return np.size(robot.observe().state)


@dataclass(frozen=True)
class FirstFrames:
    """What these cameras show at the start of an episode."""

    scene: EnvConfig
    seed: int
    cameras: tuple[str, ...]

    def __call__(self, robots: EnvCache, request: Request) -> dict[str, np.ndarray]:
        robot = robots[self.scene]
        robot.reset(self.seed)
        return robot.observe(self.cameras).images


@dataclass(frozen=True)
class RolloutVideo:
    """A rollout as an MP4, at its real speed."""

    rollout: Rollout
    camera: str

    def __call__(self, robots: EnvCache, request: Request) -> bytes:
        actions = np.array([transition.action for transition in self.rollout.play(robots, request)])
        scene = self.rollout.scene
        height, width = robots[scene].spec.cameras[self.camera]
        size = _VIDEO_HEIGHT, min(max(MIN_IMAGE_SIDE, width * _VIDEO_HEIGHT // height), 4 * _VIDEO_HEIGHT)
        robot = robots[scene.replace(image_size=size, quality="fast")]
        period = math.ceil(len(actions) / _VIDEO_FRAMES)
        replay = run_episode(
            robot, Replay(actions), seed=self.rollout.seed, cameras=[every(period, [self.camera])]
        )
        frames = (step.observation.images[self.camera] for step in replay if step.observation.images)
        return encode_video(frames, robot.spec.rate_hz / period)
