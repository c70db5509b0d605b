"""This module holds the settings of `improve`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from robotstack.core.chunks import Execution
from robotstack.core.config import Between, Bounded, Count, NonNegative
from robotstack.core.seeds import EVALUATION_SEED, MAX_SEED, SELECTION_SEED
from robotstack.training.config import MAX_STEPS

_MAX_ROLLOUTS = 1000


@dataclass(frozen=True, kw_only=True)
class ImproveConfig(Bounded):
    robot: str | None = None
    """A rig file, a simulated task or a plug-in's robot. By default, the run's simulated task."""
    data: tuple[Path, ...] = ()
    """The demonstrations, which each round learns from again. By default, those of the run."""
    rounds: Annotated[int, Between(1, 100)] = 1
    """The number of rounds. A larger number continues a finished improvement."""
    episodes: Annotated[int, Between(1, _MAX_ROLLOUTS)] = 10
    """Rollouts that the operator watches and corrects, in each round."""
    steps: Annotated[int, Between(1, MAX_STEPS)] | None = None
    """Updates in each round's training. By default, as many as the run had."""
    config: Path | None = None
    """A recipe file of further settings for that training, such as lr or operator_share."""
    eval_episodes: Annotated[int, Between(1, _MAX_ROLLOUTS)] | None = None
    """Initial states on which two runs are compared. By default, 50 in simulation and 10 on a real robot."""
    rollout_steps: Count | None = None
    """On a real robot, the length of the comparison's rollouts. A corrected one may be twice as long."""
    seed: Annotated[int, Between(SELECTION_SEED, MAX_SEED - _MAX_ROLLOUTS)] = EVALUATION_SEED
    """The comparison's first seed. Those below 1,000,000,000 are kept for the corrections."""
    horizon: Count | None = None
    """Steps between predictions. By default a whole chunk is played."""
    ensemble: NonNegative | None = None
    """Predict as often as possible, and average the chunks with this decay. ACT uses 0.01."""
    videos: Annotated[int, Between(0, 100)] | None = None
    """Videos in each simulated evaluation's report. By default, 2."""
    workers: Annotated[int, Between(1, 256)] | None = None
    """Processes that simulate. By default, one for each core."""
    device: str = "auto"
    """auto (a GPU where there is one), cpu, cuda or cuda:N."""
    yes: bool = False
    """Let a real robot move though there is no terminal to ask in. It waives no mismatch."""

    @property
    def execution(self) -> Execution:
        return Execution(self.horizon, self.ensemble)
