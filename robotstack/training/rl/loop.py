"""The loop that trains DrQ-v2 and ROT. Workers simulate while the parent updates."""

import math
import os
import shutil
import time
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch

from robotstack.core.errors import RobotstackError
from robotstack.core.loop import Outcome
from robotstack.core.progress import notify, progress
from robotstack.data.dataset import Dataset
from robotstack.evaluation.statistics import score
from robotstack.policies.acceleration import Accelerator, memory_advice
from robotstack.policies.agent import Agent
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.runs import Progress
from robotstack.runtime.actors import sharing_cores
from robotstack.runtime.pool import Pool
from robotstack.runtime.scenes import Scene
from robotstack.training.demonstrations import data_identity, open_demonstrations
from robotstack.training.rl import setting
from robotstack.training.rl.config import DrqTraining, RlConfig, RotTraining
from robotstack.training.rl.drqv2 import DrqLearner
from robotstack.training.rl.exploration import Explorer
from robotstack.training.rl.replay import REWARDS, ReplayBuffer, ReplayFiles, require_room
from robotstack.training.rl.rot import RotLearner
from robotstack.training.run_folder import RunFolder
from robotstack.training.selection import Selection, selection_metrics
from robotstack.training.start import starting_policy

REPLAY_FOLDER, CLONED_FOLDER = "replay", "bc_start"
_MEMORY_ADVICE = "Lower --buffer or --batch-size, or freeze the encoder."


def reinforce(config: DrqTraining | RotTraining) -> None:
    setting.refuse_rig(config)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise RobotstackError(f"{config.method} runs in one process. Start it without torchrun.")
    dataset = open_demonstrations(config.data, config.demos) if isinstance(config, RotTraining) else None
    accelerator = Accelerator(config.device, config.eager)
    with Pool(config.workers) as pool, memory_advice(_MEMORY_ADVICE), torch.random.fork_rng(devices=[]):
        if isinstance(config, RotTraining):
            scene, info = setting.from_demonstrations(config, cast(Dataset, dataset), pool)
        else:
            scene, info = setting.from_task(config, pool)
        run = RunFolder(config, data_identity(dataset) if dataset else None)
        if run.complete:
            notify(f"{run.path} has finished its {config.steps} steps already.")
            return
        agent = cast(Agent, starting_policy(config, info, run.last, accelerator))
        if not run.last:
            assert info.spec
            low, high = np.array(info.spec.action_low), np.array(info.spec.action_high)
            agent.set_scale("action", (high + low) / 2, (high - low) / 2)
            agent.reference_frames = pool.call(setting.reference_look(scene, info))
        training = _Training(config, agent, dataset, scene, run, pool)
        with run.writing(), sharing_cores():
            training.start()
            training.run()


class _Training:
    def __init__(
        self,
        config: RlConfig,
        agent: Agent,
        dataset: Dataset | None,
        scene: Scene,
        run: RunFolder,
        pool: Pool,
    ) -> None:
        assert agent.info.spec
        self._config, self._agent, self._run, self._workers = config, agent, run, pool.size
        self._length, self._repeat = agent.info.spec.episode_steps, agent.info.spec.action_repeat
        if config.n_step > self._length:
            raise RobotstackError(f"n_step is {config.n_step}; give at most an episode's {self._length}.")
        self._episodes = math.ceil(config.steps / self._repeat / self._length)
        self._explorer = Explorer(agent, config, scene, pool)
        layout, device = self._explorer.perceive.layout(self._length), agent.accelerator.device
        capacity = min(self._episodes, math.ceil(config.buffer / self._length))
        size = require_room(layout, capacity, device, run.path / REPLAY_FOLDER)
        notify(f"Training {config.method} on {agent.accelerator}, with a replay buffer of {size:.2f} GB.")
        self._buffer, self._files = (
            ReplayBuffer(layout, capacity, device),
            ReplayFiles(run.path / REPLAY_FOLDER),
        )
        self._learner = (
            RotLearner(agent, config, self._buffer, dataset)
            if isinstance(config, RotTraining) and dataset
            else DrqLearner(agent, config, self._buffer)
        )
        self._curve = Selection(agent, config, config.eval_episodes, pool) if config.eval_episodes else None
        self._updates, self._updating_seconds = 0, 0.0

    def start(self) -> None:
        if self._run.last:
            state = self._run.training_state()
            episodes, self._updates = state.pop("counts").tolist()
            self._learner.load_state(state, updated=self._updates > 0)
            self._files.restore(self._buffer, episodes)
            self._explorer.decisions = episodes * self._length
            return
        self._files.restore(self._buffer, 0)
        if isinstance(self._learner, RotLearner):
            self._learner.clone_behaviour()
            shutil.rmtree(self._run.path / CLONED_FOLDER, ignore_errors=True)
            save_checkpoint(self._run.path / CLONED_FOLDER, self._agent, Progress(0, finished=False))
        if self._curve:
            self._run.log(0, selection_metrics(self._curve.score()))
        self._save()

    def run(self) -> None:
        config, outcomes, status = self._config, list[Outcome](), ""
        with progress("Steps", config.steps, self._step) as advance:
            logged, started = self._step, time.perf_counter()
            while self._buffer.episodes < self._episodes:
                before = self._step
                outcomes += self._play_round()
                evaluates = self._curve and self._passed(before, config.eval_every)
                saves = self._run.save_due(self._step)
                if evaluates or saves or self._passed(before, config.log_every):
                    metrics = self._metrics(outcomes, self._step - logged, time.perf_counter() - started)
                    status = f"exploring: {score(outcomes)}"
                    if self._curve and evaluates:
                        metrics |= selection_metrics(self._curve.score())
                    self._run.log(self._step, metrics)
                    if saves:
                        self._save()
                    outcomes, logged, started = [], self._step, time.perf_counter()
                advance(self._step - before, status)
        if not self._run.complete:  # more steps were asked for, but the last episode had covered them
            self._save()

    @property
    def _step(self) -> int:
        return min(self._buffer.episodes * self._length * self._repeat, self._config.steps)

    def _passed(self, before: int, period: int) -> bool:
        return self._step // period > before // period or self._step == self._config.steps

    def _play_round(self) -> list[Outcome]:
        first = self._buffer.episodes
        self._agent.accelerator.seed(
            (self._config.seed * 1_000_003 + first) % 2**63
        )  # so that it resumes exactly
        played = self._explorer.play(range(first, min(first + self._workers, self._episodes)), self._catch_up)
        episodes = played.episodes | {
            REWARDS: self._learner.rewards(played.episodes, played.episodes[REWARDS])
        }
        self._files.write(first, episodes)
        self._buffer.add(episodes)
        self._catch_up()
        return played.outcomes

    def _catch_up(self) -> None:
        """The number of updates follows from the number of decisions alone."""
        config, started = self._config, time.perf_counter()
        due = (self._explorer.decisions - config.seed_steps // self._repeat) // config.update_every
        while self._updates < due and self._buffer.episodes:
            self._learner.update(self._explorer.noise)
            self._updates += 1
        self._updating_seconds += time.perf_counter() - started

    def _metrics(self, outcomes: list[Outcome], steps: int, seconds: float) -> dict[str, Any]:
        losses = self._learner.losses.take()
        self._run.require_finite(self._step, losses)
        metrics = losses | {
            "updates": self._updates,
            "noise": self._explorer.noise,
            "exploring_return": fmean(outcome.total_reward or 0.0 for outcome in outcomes),
            "exploring_rate": score(outcomes).rate,
            "steps_a_second": steps / seconds,
            "updating_share": self._updating_seconds / seconds,
            "encoding_share": self._explorer.perceiving_seconds / seconds,
        }
        self._updating_seconds = self._explorer.perceiving_seconds = 0.0
        return metrics

    def _save(self) -> None:
        counts = torch.tensor([self._buffer.episodes, self._updates])
        self._run.save(self._step, self._agent, self._learner.state() | {"counts": counts})
        self._files.prune(self._buffer)
