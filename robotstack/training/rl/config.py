"""This module holds the settings of the reinforcement-learning loop. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from robotstack.core.config import Between, Count, NonNegative
from robotstack.core.robot import ImageSize, Quality
from robotstack.training.config import (
    MAX_STEPS,
    REPLAYED_DEMONSTRATIONS,
    STATE,
    BatchSize,
    DemonstrationsConfig,
    Episodes,
    RunConfig,
)

_LOOP = "robotstack.training.rl.loop:reinforce"
_FRAMES_A_BATCH = 4  # a CPU encodes so many in twice the time of one, which waits for the weights
CountFromZero = Annotated[int, Between(0)]
_Fraction = Annotated[float, Between(0, 1)]
ACTION_LIMIT = 1 - 1e-6
"""Normalised actions stay just inside -1 to 1."""


@dataclass(frozen=True, kw_only=True)
class RlConfig(RunConfig):
    """The defaults are Hu's Table D.1. A decision is one action, held for the protocol's action repeat."""

    RESUMABLE = RunConfig.RESUMABLE | {"eval_every", "eval_episodes"}
    NEEDS = frozenset({"simulator"})

    cameras: tuple[str, ...] | None = None
    """The cameras that the policy sees. By default, the task's own or the demonstrations'."""
    steps: Annotated[int, Between(1, MAX_STEPS)] = 3_100_000
    """Simulator steps, rounded up to whole episodes. A larger number continues a finished run."""
    log_every: Count = 2000
    """Simulator steps between rows of metrics.jsonl."""
    eval_every: Count = 20_000
    """Simulator steps between the rollouts of the learning curve."""
    eval_episodes: Episodes = 10
    """Episodes in each of those. They choose nothing: the run's policy is its last."""
    select_episodes: Episodes = 0
    """Run so many in their place, and make the checkpoint that does best on them the run's policy."""
    buffer: Count = 500_000
    """Decisions in the replay buffer."""
    seed_steps: CountFromZero = 4000
    """Simulator steps before the first update."""
    uniform_decisions: CountFromZero = 2000
    """The first so many actions are uniformly random."""
    update_every: Count = 2
    """Decisions for each update."""
    batch_size: BatchSize = 512
    """Samples in an update."""
    n_step: Count = 3
    """Rewards in a target, before it bootstraps."""
    discount: _Fraction = 0.99
    """For each decision."""
    lr: NonNegative = 1e-4
    """Adam's, for the actor and the critic."""
    tau: _Fraction = 0.01
    """How far the target critic moves to the critic in each update."""
    noise: tuple[NonNegative, NonNegative] = (1.0, 0.1)
    """The standard deviation of the actions' noise, at the start and at the end of its schedule."""
    noise_decisions: Count | None = 800_000
    """The length of that schedule. None is half the run."""
    noise_clip: NonNegative = 0.3
    """The limit of the noise in updates."""
    noise_correlation: _Fraction = 0.0
    """Between the exploration noise of one decision and the next. 0 draws each afresh."""
    attempts: Annotated[int, Between(1, 256)] = 1
    """Episodes in a row that begin from the same start."""

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings() | {"token_stride": "in a policy that sees tokens"}
        if self.compile == "always":
            unused["compile"] = "in imitation learning"
        if self.select_episodes:
            unused["eval_episodes"] = "with --select-episodes 0"
        elif not self.eval_episodes:
            unused["eval_every"] = "with --eval-episodes or --select-episodes"
        return unused

    def simulators(self, cores: int) -> int:
        """Return the number of workers that suits these cores. Their frames are encoded as one batch."""
        return cores if self.encoder == STATE else max(cores, _FRAMES_A_BATCH)

    def noise_at(self, decisions: int, action_repeat: int) -> float:
        share = min(1.0, decisions / (self.noise_decisions or self.steps / action_repeat / 2))
        return self.noise[0] + share * (self.noise[1] - self.noise[0])

    @property
    def replay_size(self) -> int:
        return min(self.buffer, self.steps)


@dataclass(frozen=True, kw_only=True)
class TaskRewardConfig(RlConfig):
    """A method of this kind learns from the task's own reward, with no demonstrations."""

    LOOP = _LOOP
    NEEDS = RlConfig.NEEDS | {"reward"}

    image_size: ImageSize | None = None
    """Height and width. By default, the protocol's."""
    quality: Quality = "fast"
    """Of the rendering."""


@dataclass(frozen=True, kw_only=True)
class DemonstrationRewardConfig(RlConfig, DemonstrationsConfig):
    """A method of this kind works out its rewards from demonstrations, in the scene that they show."""

    RESUMABLE = RlConfig.RESUMABLE | DemonstrationsConfig.RESUMABLE
    LOOP = _LOOP
    NEEDS = RlConfig.NEEDS | {"demonstrations", "every frame"}

    data: tuple[Path, ...] = ()
    """Folders of simulated episodes, with a frame on every row."""
    demos: Count | None = 1
    """Use so many, taken from the folders in turn. None uses all."""
    replay_demos: CountFromZero = REPLAYED_DEMONSTRATIONS
    """Replay so many of them in the simulator first, and warn if they fail."""
