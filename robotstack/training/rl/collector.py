"""This module collects episodes. Each worker runs one, in step with the others, as one batch of frames."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from robotstack.core.features import IMAGES
from robotstack.core.loop import Outcome, judge
from robotstack.core.robot import Observation
from robotstack.core.seeds import SELECTION_SEED
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ENCODED, Policy
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.pool import FirstFrames, Pool
from robotstack.training.rl.config import ACTION_LIMIT, RlConfig
from robotstack.training.rl.episodes import ExplorationEpisode
from robotstack.training.rl.replay import ACTIONS, REWARDS, Layout


class ObservationEncoder:
    """This turns observations into what the replay buffer keeps, and into the actor's mean actions."""

    def __init__(self, agent: Policy, with_frames: bool = False) -> None:
        """`with_frames` adds the frames, on the host, where the buffer would keep only their features."""
        self._agent, self._with_frames = agent, with_frames
        weights = agent.encoder.parameters() if agent.encoder else ()
        self._keeps_frames = any(weight.requires_grad for weight in weights)
        self._run = agent.accelerator.graphed(self._encode)

    @torch.no_grad()
    def __call__(self, observations: Sequence[Observation], live: bool = True) -> tuple[Batch, np.ndarray]:
        batch = self._agent.collate(observations, live)
        results = {name: value.clone() for name, value in self._run(batch).items()}
        means = results.pop(ACTIONS).cpu().numpy()
        if self._with_frames:
            results = _frames(batch) | results
        return results, means

    def layout(self, decisions: int) -> Layout:
        """Return the columns of one episode in the replay buffer."""
        info, encoder, rows = self._agent.info, self._agent.encoder, decisions + 1
        columns: Layout = {
            "qpos": ((rows, len(info.joint_names)), torch.float32),
            "state": ((rows, info.state_size), torch.float32),
            ACTIONS: ((decisions, len(info.action_names)), torch.float32),
            REWARDS: ((decisions,), torch.float32),
        }
        for camera, size in info.cameras.items():
            if self._keeps_frames or not encoder:
                columns[IMAGES + camera] = (rows, *size, 3), torch.uint8
            else:
                columns[ENCODED + camera] = (rows, encoder.pooled_dim), torch.float16
        return columns

    def _encode(self, batch: Batch) -> Batch:
        if not self._keeps_frames:
            with self._agent.accelerator.float32():
                seen = zip(self._agent.info.cameras, self._agent.see(batch), strict=True)
            features = {ENCODED + camera: value.half() for camera, value in seen}
            batch = {"qpos": batch["qpos"], "state": batch["state"], **features}
        return batch | {ACTIONS: self._agent(batch)[:, 0]}


class Collector:
    def __init__(
        self, agent: Policy, config: RlConfig, env_config: EnvConfig, pool: Pool, with_frames: bool = False
    ) -> None:
        assert agent.info.spec
        self.encode = ObservationEncoder(agent, with_frames)
        self.decisions = 0
        """Taken by all workers together."""
        self.encoding_seconds = 0.0
        self._agent, self._config, self._env_config, self._pool = agent, config, env_config, pool
        self._spec = agent.info.spec
        self._action_mean, self._action_std = agent.action_mean.cpu().numpy(), agent.action_std.cpu().numpy()

    @property
    def noise(self) -> float:
        return self._config.noise_at(self.decisions, self._spec.action_repeat)

    def starts(self, count: int) -> Batch:
        """Return the first frames of so many scenes, as the agent would see them."""
        info = self._agent.info
        seeds = (self._start(number)[0] for number in range(count))
        views = self._pool.run([FirstFrames(self._env_config, seed, tuple(info.cameras)) for seed in seeds])
        qpos, state = np.zeros(len(info.joint_names)), np.zeros(info.state_size)
        return _frames(self._agent.collate([Observation(qpos, images, state=state) for images in views]))

    def collect(
        self, numbers: range, script: Callable[[int, Batch], np.ndarray | None], meanwhile: Callable[[], None]
    ) -> tuple[Batch, list[Outcome]]:
        """Play the episodes of these numbers, one for each worker at most. `meanwhile` runs as they step.

        Return the replay buffer's columns, with the task's own rewards, and how each episode went.
        """
        generators = [self._start(number)[1] for number in numbers]
        cameras, attempts = tuple(self._agent.info.cameras), self._config.attempts
        seeds = [self._start(number // attempts)[0] for number in numbers]
        jobs = [ExplorationEpisode(self._env_config, seed, cameras) for seed in seeds]
        size, correlation = len(self._spec.action_names), self._config.noise_correlation
        noises = [correlated_noise(own, size, correlation) for own in generators]
        rows: list[Batch] = []
        scripts: list[np.ndarray | None] = []

        def answer(observations: Sequence[Observation]) -> list[np.ndarray]:
            started = time.perf_counter()
            encoded, means = self.encode(observations)
            self.encoding_seconds += time.perf_counter() - started
            rows.append(encoded)
            if len(rows) > self._spec.episode_steps:  # the final observation, whose answer is not used
                return list(means)
            if not scripts:
                starts = ({name: values[own] for name, values in encoded.items()} for own in range(len(jobs)))
                scripts.extend(map(script, numbers, starts))
            scripted = (None if actions is None else actions[len(rows) - 1] for actions in scripts)
            return [self._explore(*own) for own in zip(means, scripted, generators, noises, strict=True)]

        trajectories = list(self._pool.run(jobs, answer, batched=True, meanwhile=meanwhile))
        actions = np.array([[step.action for step in steps] for steps in trajectories])
        episodes = {name: torch.stack([row[name] for row in rows], 1) for name in rows[0]}
        episodes[ACTIONS] = torch.from_numpy((actions - self._action_mean) / self._action_std).float()
        episodes[REWARDS] = torch.tensor([[step.reward or 0.0 for step in steps] for steps in trajectories])
        return episodes, [judge(self._spec, steps) for steps in trajectories]

    def _start(self, number: int) -> tuple[int, np.random.Generator]:
        """Return the seed of the scene of this number, and the generator of that episode's noise."""
        random = np.random.default_rng([self._config.seed, number])
        return int(random.integers(SELECTION_SEED)), random

    def _explore(
        self,
        mean: np.ndarray,
        scripted: np.ndarray | None,
        random: np.random.Generator,
        noise: Iterator[np.ndarray],
    ) -> np.ndarray:
        if scripted is not None:
            action = scripted
        elif self.decisions < self._config.uniform_decisions:
            action = random.uniform(-1, 1, len(mean))
        else:
            # A diverged actor is reported by its loss, once these episodes end.
            action = (np.nan_to_num(mean) + self.noise * next(noise)).clip(-ACTION_LIMIT, ACTION_LIMIT)
        self.decisions += 1
        return self._action_mean + self._action_std * action


def _frames(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name.startswith(IMAGES)}


def correlated_noise(random: np.random.Generator, size: int, correlation: float) -> Iterator[np.ndarray]:
    """Yield an Ornstein-Uhlenbeck process, each of whose values is standard normal."""
    noise = random.standard_normal(size)
    while True:
        yield noise
        noise = correlation * noise + math.sqrt(1 - correlation**2) * random.standard_normal(size)
