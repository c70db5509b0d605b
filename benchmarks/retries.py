"""Strict success under disturbances with two retries, against the same time with none, and blind restarts.

python benchmarks/retries.py RUN --episodes 10

A blind restart goes straight back to the first pose after each episode's length, at the retries' speed. Each
way is stopped once its strict success has lasted a second, which only the monitor could tell on a real robot.
"""

from pathlib import Path
from statistics import median

import numpy as np
import tyro

import robotstack as rs
from robotstack.core.chunks import ChunkExecutor, Execution, InlinePredictor
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.monitor.executor import MonitoredExecutor
from robotstack.runtime.environments import env_for


class Restarting(ChunkExecutor):
    def reset(self):
        super().reset()
        self._way, self._due = [], self._spec.episode_steps

    def act(self, observation, step):
        if step == 0:
            self._home = observation.qpos
        if step == self._due:
            steps = round(np.abs(self._home - self._last_action).max() * self._spec.rate_hz)  # at 1 rad/s
            self._way = list(np.linspace(self._home, self._last_action, steps + 1))
            self._due += steps + self._spec.episode_steps
        if len(self._way) == 1:
            self.start_afresh()
        return self._way.pop() if self._way else super().act(observation, step)


def seconds_to_succeed(robot, controller, seed, steps):
    lasted = 0
    for transition in rs.run_episode(robot, controller, seed=seed, steps=steps):
        lasted = lasted + 1 if transition.step.strict_success else 0
        if lasted == robot.spec.rate_hz:
            return transition.index / robot.spec.rate_hz
    return None


def main(
    run: Path,
    /,
    episodes: int = 10,
    shifts: tuple[str, ...] = ("object_moved", "object_dropped"),
    ways: tuple[str, ...] = ("retries", "no retry", "blind restart"),
):
    policy = rs.load_policy(run)
    plain, retrying = (Execution(retries=count).for_policy(policy.info.horizon) for count in (None, 2))
    times = {way: [] for way in ways}
    for shift in shifts:
        with env_for(policy.info, shifts=(shift,)).open() as robot:
            parts = InlinePredictor(policy.predict), tuple(policy.info.cameras), robot.spec
            controllers = {
                "retries": MonitoredExecutor(*parts, retrying, monitor=policy.monitor),
                "no retry": ChunkExecutor(*parts, plain),
                "blind restart": Restarting(*parts, plain),
            }
            steps = retrying.episode_steps(robot.spec)
            for seed in range(EVALUATION_SEED, EVALUATION_SEED + episodes):
                for way in ways:
                    times[way].append(seconds_to_succeed(robot, controllers[way], seed, steps))
    for way, own in times.items():
        won = [seconds for seconds in own if seconds]
        print(
            f"{way}: {len(won)} of {len(own)}" + (f", after {median(won):.1f} s at the median" if won else "")
        )


if __name__ == "__main__":
    tyro.cli(main)
