"""The settings of the reinforcement-learning loop. This module needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from robotstack.core.errors import require_at_least, require_between
from robotstack.core.robot import ImageSize, Quality
from robotstack.training.config import MAX_BATCH, REPLAYED_DEMONSTRATIONS, RunConfig

_LOOP = "robotstack.training.rl.loop:reinforce"
_MAX_ATTEMPTS = 256
ACTION_LIMIT = 1 - 1e-6
"""Normalised actions stay just inside -1 to 1."""


@dataclass(frozen=True, kw_only=True)
class RlConfig(RunConfig):
    """The defaults are Hu's Table D.1. A decision is one action, held for the protocol's action repeat."""

    FREE = RunConfig.FREE | {"eval_every", "eval_episodes"}
    NEEDS = frozenset({"simulator"})

    cameras: tuple[str, ...] | None = None
    """The cameras that the policy sees. By default, the task's own or the demonstrations'."""
    steps: int = 3_100_000
    """Simulator steps, rounded up to whole episodes. A larger number continues a finished run."""
    log_every: int = 2000
    """Simulator steps between rows of metrics.jsonl."""
    eval_every: int = 20_000
    """Simulator steps between the rollouts of the learning curve."""
    eval_episodes: int = 10
    """Episodes in each of those. They choose nothing: the run's policy is its last."""
    select_episodes: int | None = None
    """Run so many in their place, and make the checkpoint that does best on them the run's policy."""
    buffer: int = 500_000
    """Decisions in the replay buffer."""
    seed_steps: int = 4000
    """Simulator steps before the first update."""
    uniform_decisions: int = 2000
    """The first so many actions are uniformly random."""
    update_every: int = 2
    """Decisions for each update."""
    batch_size: int = 512
    """Samples in an update."""
    n_step: int = 3
    """Rewards in a target, before it bootstraps."""
    discount: float = 0.99
    """For each decision."""
    lr: float = 1e-4
    """Adam's, for the actor and the critic."""
    tau: float = 0.01
    """How far the target critic moves to the critic in each update."""
    noise: tuple[float, float] = (1.0, 0.1)
    """The standard deviation of the actions' noise, at the start and at the end of its schedule."""
    noise_decisions: int | None = 800_000
    """The length of that schedule. None is half the run."""
    noise_clip: float = 0.3
    """The limit of the noise in updates."""
    noise_correlation: float | None = None
    """Between the exploration noise of one decision and the next. None draws each afresh."""
    attempts: int | None = None
    """Episodes in a row that begin from the same start. None is one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(1, MAX_BATCH, batch_size=self.batch_size)
        require_between(0, 1, discount=self.discount, tau=self.tau)
        require_between(0, 1, noise_correlation=self.noise_correlation)
        require_between(0, 100_000, eval_episodes=self.eval_episodes, select_episodes=self.select_episodes)
        require_at_least(1, buffer=self.buffer, update_every=self.update_every, n_step=self.n_step)
        require_between(1, _MAX_ATTEMPTS, attempts=self.attempts)
        require_at_least(1, eval_every=self.eval_every, noise_decisions=self.noise_decisions)
        require_at_least(0, seed_steps=self.seed_steps, uniform_decisions=self.uniform_decisions, lr=self.lr)
        for noise in self.noise:
            require_at_least(0, noise=noise, noise_clip=self.noise_clip)

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings() | {"token_stride": "in a policy that sees tokens"}
        if self.compile == "always":
            unused["compile"] = "in imitation learning"
        if self.select_episodes:
            unused["eval_episodes"] = "with --select-episodes 0"
        elif not self.eval_episodes:
            unused["eval_every"] = "with --eval-episodes or --select-episodes"
        return unused

    def noise_at(self, decisions: int, action_repeat: int) -> float:
        share = min(1.0, decisions / (self.noise_decisions or self.steps / action_repeat / 2))
        return self.noise[0] + share * (self.noise[1] - self.noise[0])

    @property
    def selects_best(self) -> bool:
        return bool(self.select_episodes)

    @property
    def replay_size(self) -> int:
        return min(self.buffer, self.steps)


@dataclass(frozen=True, kw_only=True)
class TaskRewardConfig(RlConfig):
    """For a method that learns from the task's own reward, with no demonstrations."""

    LOOP = _LOOP
    NEEDS = RlConfig.NEEDS | {"reward"}

    image_size: ImageSize | None = None
    """Height and width. By default, the protocol's."""
    quality: Quality = "fast"
    """Of the rendering."""


@dataclass(frozen=True, kw_only=True)
class DemonstrationRewardConfig(RlConfig):
    """For a method that works out its rewards from demonstrations, in the scene that they show."""

    FREE = RlConfig.FREE | {"data", "replay_demos"}
    LOOP = _LOOP
    NEEDS = RlConfig.NEEDS | {"demonstrations", "every frame"}

    data: tuple[Path, ...] = ()
    """Folders of simulated episodes, with a frame on every row."""
    demos: int | None = 1
    """Use the first so many. None uses all."""
    replay_demos: int = REPLAYED_DEMONSTRATIONS
    """Replay so many of them in the simulator first, and warn if they fail."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, demos=self.demos)
        require_at_least(0, replay_demos=self.replay_demos)
