"""This module holds ROT's settings and presets. It needs no torch, so that help is quick."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from robotstack.core.config import Between, NonNegative
from robotstack.core.messages import RobotstackError, require_at_least
from robotstack.methods.drqv2.config import AgentConfig
from robotstack.methods.rot.warp import hand_moves
from robotstack.sim.metaworld.tasks import protocols
from robotstack.training.config import STATE, BatchSize, Switch
from robotstack.training.rl.config import CountFromZero, DemonstrationRewardConfig


@dataclass(frozen=True, kw_only=True)
class RotTrainConfig(DemonstrationRewardConfig):
    """Train ROT from one demonstration or a few, without the task's reward."""

    method = "rot"

    bc_updates: CountFromZero = 10_000
    """Updates of behaviour cloning, before any step is taken."""
    demo_batch_size: BatchSize = 128
    """Demonstrated samples in an update."""
    bc_weight: NonNegative = 0.03
    """The weight of imitation in the actor's loss, where the Q-filter is fully open."""
    critic_warm_up: CountFromZero = 0
    """In the first so many updates the actor only imitates, since an untrained critic would mislead it."""
    imitate_best: CountFromZero = 0
    """Also imitate the attempt that earned most, from each of the latest so many starts."""
    imitation_noise: NonNegative = 0.0
    """Add noise of this spread to the imitated inputs, so that similar starts get similar actions."""
    reward: Literal["transport", "goal"] = "transport"
    """Optimal transport to a demonstration, or the distance to its last frame."""
    close_up: Switch = False
    """True also compares close-ups of the objects, wherever a start has put them."""
    close_up_cost: Literal["features", "changes"] = "features"
    """Compare the encoder's features of the close-ups, or how their pixels have changed since the start."""
    warped_starts: Annotated[int, Between(0, 1000)] = 0
    """From the first so many starts, replay the demonstration shifted by as much as earns most."""
    epsilon: Annotated[float, Between(1e-6)] = 0.01
    """Sinkhorn's regularisation."""
    first_return: Annotated[float, Between(1e-6)] = 10.0
    """Rewards are scaled so that the first episode's sum to minus this."""
    model: AgentConfig = field(default_factory=AgentConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune:
            raise RobotstackError("ROT's rewards compare frozen features. Leave out finetune.")
        if self.imitate_best and self.attempts < 2:
            raise RobotstackError(
                "imitate_best chooses among the attempts from one start. "
                "Give --attempts 2 or more, or --imitate-best 0 --warped-starts 0."
            )
        if self.warped_starts and not self.imitate_best and "warped_starts" not in self.unused_settings():
            raise RobotstackError(
                "Warps teach by being imitated. Give --imitate-best 1 or more, or --warped-starts 0."
            )
        require_at_least(1e-6, noise=min(self.noise))  # the likelihood of an action divides by it

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings()
        if self.reward != "transport":
            unused["epsilon"] = "with --reward transport"
        if self.encoder == STATE:
            unused["close_up"] = "with a vision encoder"
        if self.encoder == STATE or not self.close_up:
            unused |= dict.fromkeys(["close_up_cost", "warped_starts"], "with a vision encoder and close-ups")
        return unused


# Table D.2. Hu's 1,100,000 steps include 20,000 for the cloning, in which no step is taken.
_HU_ROT = RotTrainConfig(
    steps=1_080_000, buffer=150_000, seed_steps=12_000, uniform_decisions=0, batch_size=256, noise=(0.1, 0.1)
)
_SMALL_ROT = dataclasses.replace(
    _HU_ROT, steps=40_000, seed_steps=4000, eval_every=10_000, update_every=1, model=AgentConfig(hidden=256)
)
_UNWARPED_ROT = dataclasses.replace(
    _SMALL_ROT,
    select_episodes=20,
    blur=1.5,
    close_up=True,
    attempts=4,
    noise=(0.2, 0.1),
    noise_decisions=12_000,
    noise_correlation=0.9,
    imitate_best=32,
    imitation_noise=0.2,
    critic_warm_up=700,
    bc_updates=2000,
    seed_steps=2000,
    update_every=2,
    batch_size=128,
    demo_batch_size=16,
    discount=0.95,
    lr=3e-4,
    tau=0.02,
    model=AgentConfig(hidden=128, standardise=True, critic_norm=True),
)
_RECOMMENDED_ROT = dataclasses.replace(
    _UNWARPED_ROT,
    steps=20_000,
    eval_every=20_000,
    seed_steps=500,
    close_up_cost="changes",
    warped_starts=80,
    attempts=2,
)
ROT_PRESETS = {
    "recommended": _RECOMMENDED_ROT,
    "long_episodes": dataclasses.replace(_RECOMMENDED_ROT, steps=80_000, eval_every=80_000),
    "unwarped": _UNWARPED_ROT,
    "hu": _HU_ROT,
    "small": _SMALL_ROT,
}
_LONG_EPISODE = 250  # simulator steps


def choose_preset(settings: Mapping[str, Any]) -> str:
    """Warps need frames, a hand that the actions displace, and enough steps for their episodes."""
    from robotstack.data.source import open_source

    task = str(settings.get("robot") or "")  # all that a study knows before it has recorded
    warps, steps = not task, 0
    if task.startswith("metaworld/"):
        offered = protocols(task.removeprefix("metaworld/"))
        protocol = offered.get(str(settings.get("protocol"))) or next(iter(offered.values()))
        warps, steps = True, protocol.episode_steps * protocol.action_repeat
    with suppress(RobotstackError, TypeError, IndexError):  # which the training, or the config, then explains
        if spec := open_source(settings.get("data", ())[0]).first().info.spec:
            warps, steps = bool(hand_moves(spec)), spec.episode_steps * spec.action_repeat
    if settings.get("encoder") == STATE or not warps:
        return "unwarped"
    return "long_episodes" if steps > _LONG_EPISODE else "recommended"
