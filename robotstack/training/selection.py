"""This module scores a policy while it trains, by rollouts on seeds that no evaluation reports."""

from robotstack.core.seeds import SELECTION_SEED, unseen_seeds
from robotstack.evaluation.statistics import Score, score
from robotstack.policies.base import Policy
from robotstack.runtime.environments import env_for
from robotstack.runtime.jobs import FirstFrames, ReadSpec, Rollout
from robotstack.runtime.policy_runner import PolicyRunner
from robotstack.runtime.pool import Pool
from robotstack.training.config import RunConfig


class Selection:
    """Making one checks that the policy can run in the scene, so that no training is spent in vain."""

    def __init__(self, policy: Policy, config: RunConfig, episodes: int, pool: Pool) -> None:
        self._actor, self._pool = PolicyRunner(policy), pool
        scene = env_for(policy.info, config.robot, protocol=config.protocol)
        self._actor.require_fit(pool.call(ReadSpec(scene)))
        pool.call(FirstFrames(scene, SELECTION_SEED, tuple(policy.info.cameras)))
        seeds = unseen_seeds(SELECTION_SEED, episodes, policy.info.training_seeds)
        self._rollouts = [Rollout(scene, seed, self._actor.interface) for seed in seeds]

    def score(self) -> Score:
        return score(list(self._actor.run(self._pool, self._rollouts)))


def selection_metrics(result: Score) -> dict[str, float | None]:
    return {"selection_rate": result.rate, "selection_return": result.mean_return}
