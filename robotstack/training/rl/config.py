"""The settings of DrQ-v2 and ROT, and their presets. This module needs no torch."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from robotstack.core.errors import RobotstackError, require_at_least, require_between
from robotstack.core.robot import ImageSize, Quality
from robotstack.encoders.catalogue import CONVNET
from robotstack.policies.configs import AgentConfig
from robotstack.training.config import MAX_BATCH, STATE, RunConfig


@dataclass(frozen=True, kw_only=True)
class RlConfig(RunConfig):
    """The defaults are Hu's Table D.1. A decision is one action, held for the protocol's action repeat."""

    FREE = RunConfig.FREE | {"eval_every", "eval_episodes"}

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
    model: AgentConfig = field(default_factory=AgentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(1, MAX_BATCH, batch_size=self.batch_size)
        require_between(0, 1, discount=self.discount, tau=self.tau)
        require_between(0, 100_000, eval_episodes=self.eval_episodes)
        require_at_least(1, buffer=self.buffer, update_every=self.update_every, n_step=self.n_step)
        require_at_least(1, eval_every=self.eval_every, noise_decisions=self.noise_decisions)
        require_at_least(0, seed_steps=self.seed_steps, uniform_decisions=self.uniform_decisions, lr=self.lr)
        for noise in self.noise:
            require_at_least(0, noise=noise, noise_clip=self.noise_clip)

    def noise_at(self, decisions: int, action_repeat: int) -> float:
        share = min(1.0, decisions / (self.noise_decisions or self.steps / action_repeat / 2))
        return self.noise[0] + share * (self.noise[1] - self.noise[0])


@dataclass(frozen=True, kw_only=True)
class DrqTraining(RlConfig):
    """Train DrQ-v2 on a simulated task's reward."""

    method = "drqv2"

    image_size: ImageSize | None = None
    """Height and width. By default, the protocol's."""
    quality: Quality = "fast"
    """Of the rendering."""
    reward_bonus: float = 1.0
    """Added to each simulator step's reward, in the learner only."""
    encoder_lr: float = 1e-5
    """The encoder's learning rate, when it is trained."""
    shift_pixels: int = 4
    """When the encoder is trained, move each frame by up to this many pixels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(-1000, 1000, reward_bonus=self.reward_bonus)
        require_between(0, 1024, shift_pixels=self.shift_pixels)
        require_at_least(0, encoder_lr=self.encoder_lr)


@dataclass(frozen=True, kw_only=True)
class RotTraining(RlConfig):
    """Train ROT from one demonstration or a few, without the task's reward."""

    method = "rot"
    FREE = RlConfig.FREE | {"data"}

    data: tuple[Path, ...] = ()
    """Folders of simulated episodes, with a frame on every row."""
    demos: int | None = 1
    """Use the first so many. None uses all."""
    bc_updates: int = 10_000
    """Updates of behaviour cloning, before any step is taken."""
    demo_batch_size: int = 128
    """Demonstrated samples in an update."""
    bc_weight: float = 0.03
    """The weight of imitation in the actor's loss, where the Q-filter is fully open."""
    reward: Literal["transport", "goal"] = "transport"
    """Optimal transport to a demonstration, or the distance to its last frame."""
    epsilon: float = 0.01
    """Sinkhorn's regularisation."""
    first_return: float = 10.0
    """Rewards are scaled so that the first episode's sum to minus this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune:
            raise RobotstackError("ROT's rewards compare frozen features. Leave out finetune.")
        require_between(1, MAX_BATCH, demo_batch_size=self.demo_batch_size)
        require_at_least(1, demos=self.demos)
        require_at_least(0, bc_updates=self.bc_updates, bc_weight=self.bc_weight)
        require_at_least(1e-6, epsilon=self.epsilon, first_return=self.first_return, noise=min(self.noise))


DRQ_PRESETS = {
    "hu": DrqTraining(),
    "hu_kitchen": DrqTraining(steps=1_100_000),
    "state": DrqTraining(
        encoder=STATE,
        steps=80_000,
        eval_every=10_000,
        batch_size=256,
        lr=3e-4,
        noise_decisions=None,
        reward_bonus=0.0,
        model=AgentConfig(hidden=256),
    ),
    # Yarats et al. 2021, on a task of medium difficulty.
    "original": DrqTraining(
        encoder=CONVNET,
        finetune=True,
        encoder_lr=1e-4,
        image_size=(84, 84),
        batch_size=256,
        noise_decisions=500_000,
        reward_bonus=0.0,
    ),
}

# Table D.2. Hu's 1,100,000 steps include 20,000 for the cloning, in which no step is taken.
_HU_ROT = RotTraining(
    steps=1_080_000, buffer=150_000, seed_steps=12_000, uniform_decisions=0, batch_size=256, noise=(0.1, 0.1)
)
ROT_PRESETS = {
    "hu": _HU_ROT,
    "small": dataclasses.replace(
        _HU_ROT,
        steps=40_000,
        seed_steps=4000,
        eval_every=10_000,
        update_every=1,
        model=AgentConfig(hidden=256),
    ),
}
