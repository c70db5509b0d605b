"""These are a training's rollouts in simulation: of its demonstrations first, and then of its policy."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robotstack.core.capabilities import offered
from robotstack.core.files import versions
from robotstack.core.loop import Replay, judge, run_episode
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.seeds import SELECTION_SEED, unseen_seeds
from robotstack.core.sentences import SetsGoal, told
from robotstack.data.episode import Episode, EpisodeInfo
from robotstack.evaluation.statistics import Score, score
from robotstack.policies.base import Policy
from robotstack.runtime.environments import EnvCache, EnvConfig, envs_for
from robotstack.runtime.policy_runner import PolicyRunner
from robotstack.runtime.pool import FirstFrames, Pool, ReadSpec, Request, Rollout
from robotstack.sim.catalogue import is_task
from robotstack.training.config import RunConfig


class Selection:
    """This scores a policy on seeds that no evaluation reports. Making one checks that it can run."""

    def __init__(self, policy: Policy, config: RunConfig, episodes: int, pool: Pool) -> None:
        self._actor, self._pool = PolicyRunner(policy), pool
        env_config, *_ = envs = envs_for(policy.info, config.robot, protocol=config.protocol)
        self._actor.require_fit(pool.call(ReadSpec(env_config)))
        pool.call(FirstFrames(env_config, SELECTION_SEED, tuple(policy.info.cameras)))
        seeds = unseen_seeds(SELECTION_SEED, episodes, policy.info.training_seeds)
        self._rollouts = [
            Rollout(env, seed, self._actor.interface)
            for turn, env in enumerate(envs)
            for seed in seeds[turn :: len(envs)]
        ]

    def score(self) -> Score:
        return score(list(self._actor.run(self._pool, self._rollouts)))


def selection_metrics(result: Score) -> dict[str, float | None]:
    return {"selection_rate": result.rate, "selection_return": result.mean_return}


@dataclass(frozen=True)
class _ReplayFails:
    env_config: EnvConfig
    seed: int | None
    actions: np.ndarray
    task: str | None

    def __call__(self, robots: EnvCache, request: Request) -> bool:
        robot = robots[self.env_config]
        asked = told(robot, self.task if offered(robot, SetsGoal) else None)
        played = run_episode(asked, Replay(self.actions), seed=self.seed, steps=len(self.actions))
        return judge(robot.spec, [transition.step for transition in played]).success is False


def warn_if_replay_fails(episodes: Sequence[Episode], count: int, pool: Pool) -> None:
    """Replay `count` simulated successes, evenly spaced. No clone can do better than they do."""
    successes = [each for each in episodes if each.info.success and _can_be_replayed(each.info)]
    places = np.linspace(0, len(successes) - 1, min(count, len(successes))).round().astype(int)
    chosen = [successes[place] for place in places]
    try:
        jobs = [
            _ReplayFails(_env_config(each), each.info.seed, each.applied_action, each.info.task)
            for each in chosen
        ]
        failed = [episode for episode, fails in zip(chosen, list(pool.run(jobs)), strict=True) if fails]
    except RobotstackError as error:  # a machine that only trains need not have the simulator
        notify(f"The demonstrations were not replayed: {error}")
        return
    if failed:
        warn(
            f"{len(failed)} of the {len(chosen)} demonstrations that were replayed fail, such as "
            f"{failed[0].path}, so a perfect clone would fail too. {_likely_cause(failed[0])}"
        )


def _can_be_replayed(info: EpisodeInfo) -> bool:
    return bool(info.scene and info.seed is not None and info.spec and is_task(info.spec.name))


def _env_config(episode: Episode) -> EnvConfig:
    assert episode.info.spec and episode.info.scene
    return EnvConfig.of(episode.info.spec.name, **episode.info.scene)


def _likely_cause(episode: Episode) -> str:
    for package, installed in versions(*_env_config(episode).packages).items():
        recorded = episode.info.versions.get(package, installed)
        if package != "robotstack" and recorded != installed:
            return (
                f"It was recorded with {package} {recorded}, and this is {installed}. "
                "Install that version, or record again."
            )
    replay = shlex.join(["robotstack", "replay", str(episode.path), "--view", "window"])
    shared_file = episode.name != episode.path.name  # `replay` takes a file for one episode
    return (
        "Most likely its actions were edited, cut or resampled after recording, or the task has changed."
        + ("" if shared_file else f" Watch it with `{replay}`.")
    )
