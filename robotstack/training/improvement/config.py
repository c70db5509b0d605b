"""The settings of `improve`. This module needs no torch, so that help is quick."""

from dataclasses import dataclass
from pathlib import Path

from robotstack.core.chunks import Execution
from robotstack.core.errors import require_at_least, require_between
from robotstack.core.seeds import EVALUATION_SEED, MAX_SEED, SELECTION_SEED
from robotstack.training.config import MAX_STEPS

MAX_ROUNDS, MAX_ROLLOUTS = 100, 1000


@dataclass(frozen=True, kw_only=True)
class ImproveConfig:
    robot: str | None = None
    """A rig file, a simulated task or a plug-in's robot. By default, the run's simulated task."""
    data: tuple[Path, ...] = ()
    """The demonstrations, which each round learns from again. By default, those of the run."""
    rounds: int = 1
    """A larger number continues a finished improvement."""
    episodes: int = 10
    """Rollouts that the operator watches and corrects, in each round."""
    steps: int | None = None
    """Updates in each round's training. By default, as many as the run had."""
    config: Path | None = None
    """A recipe file of further settings for that training, such as lr or operator_share."""
    eval_episodes: int | None = None
    """Starts on which two runs are compared. By default, 50 in simulation and 10 on a real robot."""
    rollout_steps: int | None = None
    """On a real robot, the length of the comparison's rollouts. A corrected one may be twice as long."""
    seed: int = EVALUATION_SEED
    """Of the comparison's first start. Those below 1,000,000,000 are kept for the corrections."""
    horizon: int | None = None
    """Steps between predictions. By default a whole chunk is played."""
    ensemble: float | None = None
    """Predict as often as possible, and average the chunks with this decay. ACT uses 0.01."""
    videos: int | None = None
    """In each simulated evaluation's report. By default, 2."""
    workers: int | None = None
    """Processes that simulate. By default, one for each core."""
    device: str = "auto"
    """auto (a GPU where there is one), cpu, cuda or cuda:N."""
    yes: bool = False
    """Let a real robot move though there is no terminal to ask in. It waives no mismatch."""

    def __post_init__(self) -> None:
        require_between(1, MAX_ROUNDS, rounds=self.rounds)
        require_between(1, MAX_ROLLOUTS, episodes=self.episodes, eval_episodes=self.eval_episodes)
        require_between(1, MAX_STEPS, steps=self.steps)
        require_between(0, 100, videos=self.videos)
        require_between(1, 256, workers=self.workers)
        require_at_least(1, rollout_steps=self.rollout_steps, horizon=self.horizon)
        require_at_least(0, ensemble=self.ensemble)
        require_between(SELECTION_SEED, MAX_SEED - MAX_ROLLOUTS, seed=self.seed)

    @property
    def execution(self) -> Execution:
        return Execution(self.horizon, self.ensemble)
