"""How a paper runs a task, as data. Each suite's tasks.py holds its own values."""

from collections.abc import Sequence
from dataclasses import dataclass

from robotstack.core.robot import ImageSize, RobotSpec, SuccessRule
from robotstack.sim.options import SimOptions


@dataclass(frozen=True)
class Protocol:
    default_cameras: tuple[str, ...]
    image_size: ImageSize
    joint_names: tuple[str, ...]
    """The proprioception that a policy may use; empty for none."""
    action_repeat: int
    episode_steps: int
    """In decisions."""
    success_rule: SuccessRule | None

    def spec(
        self,
        name: str,
        options: SimOptions,
        cameras: Sequence[str],
        action_names: Sequence[str],
        step_seconds: float,
    ) -> RobotSpec:
        """The spec of a task whose actions are relative, in -1..1. `step_seconds` is before repeats."""
        return RobotSpec(
            name=name,
            rate_hz=round(1 / (step_seconds * self.action_repeat), 6),
            joint_names=self.joint_names,
            action_names=tuple(action_names),
            action_low=(-1.0,) * len(action_names),
            action_high=(1.0,) * len(action_names),
            absolute_actions=False,
            cameras=dict.fromkeys(cameras, options.image_size or self.image_size),
            default_cameras=self.default_cameras,
            episode_steps=self.episode_steps,
            success_rule=self.success_rule,
            has_reward=True,
            simulated=True,
            protocol=options.protocol,
            action_repeat=self.action_repeat,
            quality=options.quality,
        )
