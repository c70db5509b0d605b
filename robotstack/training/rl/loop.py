"""This is the off-policy reinforcement-learning loop. Workers simulate while the parent updates."""

import math
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from robotstack.core.files import versions
from robotstack.core.loop import Outcome
from robotstack.core.messages import RobotstackError, notify, progress, warn
from robotstack.core.registry import METHODS
from robotstack.core.seeds import SELECTION_SEED
from robotstack.data.episode import Episode, seen_rows
from robotstack.evaluation.statistics import Score, score
from robotstack.policies.acceleration import Accelerator, memory_advice
from robotstack.policies.base import Policy
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import REPLAY_FOLDER
from robotstack.robots import is_rig_file
from robotstack.runtime.environments import EnvConfig, env_for
from robotstack.runtime.pool import FirstFrames, Pool, ReadSpec, StateSize
from robotstack.training.config import STATE
from robotstack.training.demonstrations import (
    Demonstrations,
    describe_policy,
    open_for_training,
)
from robotstack.training.rl.collector import Collector, ObservationEncoder
from robotstack.training.rl.config import DemonstrationRewardConfig, RlConfig, TaskRewardConfig
from robotstack.training.rl.replay import REWARDS, ReplayBuffer, ReplayFiles, require_room
from robotstack.training.rollouts import Selection, selection_metrics, warn_if_replay_fails
from robotstack.training.run_folder import RunFolder, continued_run
from robotstack.training.start import starting_policy
from robotstack.training.tasks import require_one_task

_MEMORY_ADVICE = "Lower --buffer or --batch-size, or freeze the encoder."
_EPISODES_TO_JUDGE = 10
_ROUNDING = 1e-6  # as a share of the reward
_UNTRAINED_VALUE = 10.0  # more than a new critic's estimates are, whatever the rewards


def reinforce(config: TaskRewardConfig | DemonstrationRewardConfig) -> None:
    if config.robot and is_rig_file(config.robot):
        raise RobotstackError(
            f"{config.robot} is a rig, and {config.method} explores at random, which is unsafe on real arms. "
            "Give a simulated task, or train an imitation method on the rig's demonstrations."
        )
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise RobotstackError(f"{config.method} runs in one process. Start it without torchrun.")
    opened = None
    if isinstance(config, DemonstrationRewardConfig):
        opened = open_for_training(config, continued_run(config))
        require_one_task(opened, f"{METHODS[config.method].title} reads no sentence")
    dataset: Sequence[Episode] = opened or ()
    accelerator = Accelerator(config.device, config.eager)
    with (
        RunFolder(config, opened).claim() as run,
        Pool(config.workers or config.simulators(Pool().size)) as pool,
        memory_advice(_MEMORY_ADVICE),
        torch.random.fork_rng(devices=[]),
    ):
        if run.complete:
            notify(f"{run.path} has finished its {config.steps} steps already.")
            return
        if isinstance(config, DemonstrationRewardConfig):
            assert opened
            env_config, info = _from_demonstrations(config, opened, pool)
            warn_if_replay_fails(dataset, config.replay_demos, pool)
        else:
            env_config, info = _from_task(config, pool)
        agent = starting_policy(config, info, run.last, accelerator, episodes=dataset)
        if not run.last:
            assert info.spec
            low, high = np.array(info.spec.action_low), np.array(info.spec.action_high)
            agent.set_scale("action", (high + low) / 2, (high - low) / 2)
            agent.reference_frames = pool.call(FirstFrames(env_config, SELECTION_SEED, tuple(info.cameras)))
        training = _Training(config, agent, dataset, env_config, run, pool)
        run.start_writing(pool.size)
        # The parent keeps every core: the simulators wait while it encodes, and take little beside an update.
        training.start()
        training.run()


def _from_task(config: TaskRewardConfig, pool: Pool) -> tuple[EnvConfig, PolicyInfo]:
    """Work out where an agent will learn, and what it will see and do there."""
    if config.robot is None:
        raise RobotstackError(
            f"{METHODS[config.method].title} needs a simulated task. "
            "Give one, such as --robot metaworld/door-open."
        )
    from_state = config.encoder == STATE
    options = {"protocol": config.protocol, "image_size": config.image_size, "quality": config.quality}
    env_config = EnvConfig.of(config.robot, **options, state=from_state)
    spec = pool.call(ReadSpec(env_config))
    if not spec.has_reward:
        raise RobotstackError(
            f"{spec.name} gives no reward. Choose another task, or a method that learns from demonstrations."
        )
    cameras = () if from_state else tuple(dict.fromkeys(config.cameras or spec.default_cameras))
    spec.check_cameras(cameras)
    return env_config, PolicyInfo(
        cameras={camera: spec.cameras[camera] for camera in cameras},
        joint_names=() if from_state else spec.joint_names,
        action_names=spec.action_names,
        rate_hz=spec.rate_hz,
        state_size=pool.call(StateSize(env_config)) if from_state else 0,
        spec=spec,
        scene=env_config.stored_options(),
        reference_seed=SELECTION_SEED,
        versions=versions(*env_config.packages, "torch", "timm"),
    )


def _from_demonstrations(
    config: DemonstrationRewardConfig, dataset: Demonstrations, pool: Pool
) -> tuple[EnvConfig, PolicyInfo]:
    info = describe_policy(dataset, config, proprioception=config.encoder != STATE)
    for episode in dataset:
        if len(seen_rows(episode, tuple(info.cameras))) < len(episode):
            raise RobotstackError(
                f"{episode.path} lacks frames on some rows, and {METHODS[config.method].title} "
                "compares them all. Record with --frame-every 1."
            )
    env_config = env_for(info, config.robot, protocol=config.protocol)
    spec = pool.call(ReadSpec(env_config))
    info.require_fit(spec)
    info = replace(info, spec=spec, scene=env_config.stored_options(), reference_seed=SELECTION_SEED)
    return env_config, info


class _Training:
    def __init__(
        self,
        config: RlConfig,
        agent: Policy,
        dataset: Sequence[Episode],
        env_config: EnvConfig,
        run: RunFolder,
        pool: Pool,
    ) -> None:
        assert agent.info.spec
        self._config, self._agent, self._run, self._workers = config, agent, run, pool.size
        self._length, self._repeat = agent.info.spec.episode_steps, agent.info.spec.action_repeat
        if config.n_step > self._length:
            raise RobotstackError(f"n_step is {config.n_step}; give at most an episode's {self._length}.")
        self._episodes = math.ceil(config.steps / self._repeat / self._length)
        layout, device = ObservationEncoder(agent).layout(self._length), agent.accelerator.device
        self._columns = tuple(layout)
        # The buffer always holds all the attempts from one start at least.
        capacity = min(self._episodes, max(math.ceil(config.buffer / self._length), 2 * config.attempts - 1))
        size = require_room(layout, capacity, device, run.path / REPLAY_FOLDER)
        notify(f"Training {config.method} on {agent.accelerator}, with a replay buffer of {size:.2f} GB.")
        self._buffer = ReplayBuffer(layout, capacity, device)
        self._diagnostics = Diagnostics(config, self._buffer, self._length)
        self._files = ReplayFiles(run.path / REPLAY_FOLDER)
        self._learner = METHODS[config.method].learner_class(agent, config, self._buffer, dataset)
        self._collector = Collector(agent, config, env_config, pool, self._learner.needs_frames)
        self._learner.prepare(self._collector.starts)
        rollouts = config.select_episodes or config.eval_episodes
        self._evaluation = Selection(agent, config, rollouts, pool) if rollouts else None
        self._updates, self._updating_seconds = 0, 0.0

    def start(self) -> None:
        if self._run.last:
            state = self._run.training_state()
            episodes, self._updates = state.pop("counts").tolist()
            self._learner.load_state(state, updated=self._updates > 0)
            self._files.restore(self._buffer, episodes, tuple(self._agent.info.cameras))
            self._collector.decisions = episodes * self._length
            return
        self._files.restore(self._buffer, 0)
        self._learner.pretrain(self._run.path)
        result = self._evaluation.score() if self._evaluation else None
        if result:
            self._run.log(0, selection_metrics(result))
        self._save(result)  # so a policy that was pretrained competes for best too

    def run(self) -> None:
        config, outcomes, status = self._config, list[Outcome](), ""
        with progress("Steps", config.steps, self._step) as advance:
            logged, started = self._step, time.perf_counter()
            while self._buffer.episodes < self._episodes:
                before = self._step
                outcomes += self._collect()
                evaluates = self._evaluation and self._passed(before, config.eval_every)
                saves = self._run.save_due(self._step)
                if evaluates or saves or self._passed(before, config.log_every):
                    metrics = self._metrics(outcomes, self._step - logged, time.perf_counter() - started)
                    status = f"exploring: {score(outcomes)}"
                    result = self._evaluation.score() if self._evaluation and evaluates else None
                    self._run.log(self._step, metrics | (selection_metrics(result) if result else {}))
                    if saves or (result and config.selects_best):
                        self._save(result)
                    outcomes, logged, started = [], self._step, time.perf_counter()
                advance(self._step - before, status)
        if not self._run.complete:  # more steps were asked for, but the last episode had covered them
            self._save()
        if (best := self._run.progress.best_step) not in (None, self._step):
            path = self._run.path
            notify(f"The task's own score picked step {best} for {path}. The last is {path}@last.")

    @property
    def _step(self) -> int:
        return min(self._buffer.episodes * self._length * self._repeat, self._config.steps)

    def _passed(self, before: int, period: int) -> bool:
        return self._step // period > before // period or self._step == self._config.steps

    def _collect(self) -> list[Outcome]:
        first = self._buffer.episodes
        # The random numbers depend on the episode's number alone, so that a run resumes exactly.
        self._agent.accelerator.seed((self._config.seed * 1_000_003 + first) % 2**63)
        numbers = range(first, min(first + self._workers, self._episodes))
        collected, outcomes = self._collector.collect(numbers, self._learner.script, self._run_due_updates)
        self._learner.observe(collected)
        episodes = {name: collected[name] for name in self._columns}
        episodes[REWARDS] = self._learner.rewards(collected, collected[REWARDS])
        self._files.write(first, episodes)
        self._buffer.add(episodes)
        self._run_due_updates()
        return outcomes

    def _run_due_updates(self) -> None:
        """The number of updates follows from the number of decisions alone."""
        config, started = self._config, time.perf_counter()
        due = (self._collector.decisions - config.seed_steps // self._repeat) // config.update_every
        while self._updates < due and self._buffer.episodes >= config.attempts:
            self._learner.update(self._collector.noise)
            self._updates += 1
        self._updating_seconds += time.perf_counter() - started

    def _metrics(self, outcomes: list[Outcome], steps: int, seconds: float) -> dict[str, Any]:
        losses = self._learner.losses.take()
        self._run.require_finite(self._step, losses)
        self._diagnostics.check(self._step, losses)
        metrics = losses | {
            "updates": self._updates,
            "noise": self._collector.noise,
            "exploring_return": fmean(outcome.total_reward or 0.0 for outcome in outcomes),
            "exploring_rate": score(outcomes).rate,
            "steps_a_second": steps / seconds,
            "updating_share": self._updating_seconds / seconds,
            "encoding_share": self._collector.encoding_seconds / seconds,
        }
        self._updating_seconds = self._collector.encoding_seconds = 0.0
        return metrics

    def _save(self, result: Score | None = None) -> None:
        counts = torch.tensor([self._buffer.episodes, self._updates])
        merit = result.value if result and self._config.selects_best else None
        self._run.save(self._step, self._agent, self._learner.state() | {"counts": counts}, merit)
        self._files.prune(self._buffer)


class Diagnostics:
    """This warns, once each, of the faults that let a run go to its end and learn nothing."""

    def __init__(self, config: RlConfig, buffer: ReplayBuffer, episode_length: int) -> None:
        self._config, self._buffer = config, buffer
        self._horizon = 1 / (1 - config.discount) if config.discount < 1 else episode_length
        self._largest_reward = 0.0
        self._warned_of_reward = self._warned_of_critic = False

    def check(self, step: int, losses: Mapping[str, float]) -> None:
        """`q`, among the losses, is the mean of the critic's targets."""
        low, high = self._buffer.reward_range()
        self._largest_reward = max(self._largest_reward, abs(low), abs(high))
        constant = high - low <= _ROUNDING * self._largest_reward
        if constant and self._buffer.episodes >= _EPISODES_TO_JUDGE and not self._warned_of_reward:
            self._warned_of_reward = True
            weights = ["--weights", self._config.weights] if self._config.weights else []
            check = shlex.join(["robotstack", "encoder", "check", self._config.encoder, *weights])
            sees = "" if self._config.encoder == STATE else f", and run `{check}`"
            cause = (
                "the task rewards only what exploration has not yet reached. "
                "Choose a task with a shaped reward, or a method that learns from demonstrations."
                if "reward" in self._config.NEEDS
                else f"the features are the same for every frame. Check that the camera sees the robot{sees}."
            )
            warn(
                f"By step {step} the reward has never varied, so there is nothing to learn from. "
                f"Most likely {cause}"
            )
        possible = self._largest_reward * self._horizon
        if abs(losses.get("q", 0.0)) > 2 * possible + _UNTRAINED_VALUE and not self._warned_of_critic:
            self._warned_of_critic = True
            cause = (
                "Targets bootstrap past an episode's end, so they grow for ever. Give a --discount below 1."
                if self._config.discount == 1
                else "Most likely it learns from its own errors faster than from the rewards. "
                "Train again with a lower --lr or --tau, or with layer normalisation in the critic."
            )
            warn(
                f"The critic is diverging: at step {step} it expects a return of {losses['q']:.3g}, and the "
                f"rewards so far allow none beyond ±{possible:.3g}. {cause}"
            )
