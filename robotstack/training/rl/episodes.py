"""This is a worker's part in reinforcement learning: an episode in which the parent chooses every action."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from robotstack.core.loop import Controller, every, run_episode
from robotstack.core.robot import Observation, Step
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Request


@dataclass(frozen=True)
class ExplorationEpisode:
    """It shows the parent every observation, the final one too."""

    env_config: EnvConfig
    seed: int
    cameras: Collection[str]

    def __call__(self, robots: EnvCache, request: Request) -> list[Step]:
        controller, cameras = _RemoteController(request), [every(1, self.cameras)]
        steps = []
        for transition in run_episode(robots[self.env_config], controller, seed=self.seed, cameras=cameras):
            steps.append(transition.step)
        controller.act(transition.next_observation, len(steps))
        return steps


class _RemoteController(Controller):
    def __init__(self, request: Request) -> None:
        self._request = request

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return self._request(dataclasses.replace(observation, snapshot=None))
