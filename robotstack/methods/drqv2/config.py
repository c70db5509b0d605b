"""This module holds DrQ-v2's settings and presets. It needs no torch, so that help is quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from robotstack.core.config import Between, Bounded, NonNegative
from robotstack.core.messages import RobotstackError
from robotstack.encoders.catalogue import CONVNET
from robotstack.training.config import STATE, Pixels, Switch, Width
from robotstack.training.rl.config import TaskRewardConfig


@dataclass(frozen=True)
class AgentConfig(Bounded):
    """These settings shape the actor and the critic."""

    trunk: Width = 50
    """The width to which each network first projects the features."""
    hidden: Width = 1024
    """The width of the two hidden layers that follow."""
    standardise: Switch = False
    """True gives each input zero mean and unit spread, over the observations so far."""
    critic_norm: Switch = False
    """True puts layer normalisation in the critic's hidden layers."""


@dataclass(frozen=True, kw_only=True)
class DrqTrainConfig(TaskRewardConfig):
    """Train DrQ-v2 on a simulated task's reward."""

    method = "drqv2"

    reward_bonus: Annotated[float, Between(-1000, 1000)] = 1.0
    """Added to each simulator step's reward, in the learner only."""
    encoder_lr: NonNegative = 1e-5
    """The encoder's learning rate, when it is trained."""
    shift_pixels: Pixels = 4
    """When the encoder is trained, move each frame by up to this many pixels."""
    model: AgentConfig = field(default_factory=AgentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune and self.model.standardise:
            raise RobotstackError(
                "A trained encoder's features keep changing, so they cannot be standardised. "
                "Leave out finetune, or give --model.standardise False."
            )

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings()
        if not self.finetune:
            unused["shift_pixels"] = "with --finetune"
        return unused


_UNBLURRED = DrqTrainConfig(
    steps=100_000,
    eval_every=10_000,
    select_episodes=10,
    seed_steps=1000,
    uniform_decisions=0,
    batch_size=128,
    discount=0.95,
    lr=1e-3,
    tau=0.02,
    noise=(0.8, 0.2),
    noise_decisions=40_000,
    noise_correlation=0.7,
    reward_bonus=0.0,
    model=AgentConfig(hidden=128, standardise=True, critic_norm=True),
)
DRQ_PRESETS = {
    "recommended": replace(_UNBLURRED, blur=1.5, noise_decisions=None),
    "unblurred": _UNBLURRED,
    "hu": DrqTrainConfig(),
    "hu_kitchen": DrqTrainConfig(steps=1_100_000),
    "state": DrqTrainConfig(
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
    "original": DrqTrainConfig(
        encoder=CONVNET,
        finetune=True,
        encoder_lr=1e-4,
        image_size=(84, 84),
        batch_size=256,
        noise_decisions=500_000,
        reward_bonus=0.0,
    ),
}


def choose_preset(settings: Mapping[str, Any]) -> str:
    """The recommended preset standardises frozen features, so an encoder that is trained needs another."""
    if settings.get("encoder") == CONVNET:
        return "original"
    return "hu" if settings.get("finetune") else "recommended"
