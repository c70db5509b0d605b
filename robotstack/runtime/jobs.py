"""This module holds a pool's common jobs: an episode's outcome, a first look at a scene, and a video."""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from robotstack.core.capabilities import HasExpert, require
from robotstack.core.chunks import ChunkExecutor, Execution, InlinePredictor
from robotstack.core.controller import Controller, Replay
from robotstack.core.loop import Outcome, every, judge, run_episode
from robotstack.core.robot import Observation, Robot, RobotSpec
from robotstack.data.video import encode_video
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Request
from robotstack.sim.options import MIN_IMAGE_SIDE

# A video is played again, small and at fast quality, so that it costs about as much as one episode.
_VIDEO_HEIGHT, _VIDEO_FRAMES = 240, 50


@dataclass(frozen=True)
class PolicyInterface:
    """This is what a worker needs to know about the parent's policy."""

    cameras: tuple[str, ...]
    execution: Execution = field(default_factory=Execution)


@dataclass(frozen=True)
class Rollout:
    scene: EnvConfig
    seed: int
    interface: PolicyInterface | None
    """The policy, or None for the task's scripted expert."""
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


@dataclass(frozen=True)
class ReadSpec:
    env_config: EnvConfig

    def __call__(self, robots: EnvCache, request: Request) -> RobotSpec:
        return robots[self.env_config].spec


@dataclass(frozen=True)
class StateSize:
    env_config: EnvConfig

    def __call__(self, robots: EnvCache, request: Request) -> int:
        robot = robots[self.env_config]
        robot.reset(0)
        return np.size(robot.observe().state)


@dataclass(frozen=True)
class FirstFrames:
    """This job returns what these cameras show at the start of an episode."""

    env_config: EnvConfig
    seed: int
    cameras: tuple[str, ...]

    def __call__(self, robots: EnvCache, request: Request) -> dict[str, np.ndarray]:
        robot = robots[self.env_config]
        robot.reset(self.seed)
        return robot.observe(self.cameras).images


@dataclass(frozen=True)
class RolloutVideo:
    """This job returns a rollout as an MP4, at its real speed."""

    rollout: Rollout
    camera: str

    def __call__(self, robots: EnvCache, request: Request) -> bytes:
        env_config, seed = self.rollout.scene, self.rollout.seed
        robot = robots[env_config]
        played = run_episode(robot, self.rollout.controller(robot, request), seed=seed)
        actions = np.array([transition.action for transition in played])
        height, width = robot.spec.cameras[self.camera]
        size = _VIDEO_HEIGHT, min(max(MIN_IMAGE_SIDE, width * _VIDEO_HEIGHT // height), 4 * _VIDEO_HEIGHT)
        robot = robots[env_config.replace(image_size=size, quality="fast")]
        period = math.ceil(len(actions) / _VIDEO_FRAMES)
        replay = run_episode(robot, Replay(actions), seed=seed, cameras=[every(period, [self.camera])])
        frames = (step.observation.images[self.camera] for step in replay if step.observation.images)
        return encode_video(frames, robot.spec.rate_hz / period)
