"""This module describes a simulated task, and how a paper runs it, without loading its simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from robotstack.core.robot import ImageSize, RobotSpec, SuccessRule
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import Shift

if TYPE_CHECKING:
    from robotstack.sim.taskfile.definition import Definition


@dataclass(frozen=True)
class Task:
    name: str
    """`suite/task`."""
    robot: str | type
    """A SimRobot's class, or `module:Class`. It is made as `Class(task, options)`."""
    package: str = "mujoco"
    """The importable package that holds its scene."""
    protocols: tuple[str, ...] = ("default",)
    """The first is the default, which `options.protocol` holds unless another was asked for."""
    shifts: Mapping[str, Shift] = field(default_factory=dict)
    """The task's benchmark: what `--shifts all` plays."""
    has_expert: bool = True
    editable_scene: bool = field(default=True, kw_only=True)
    """Whether its robot builds the model with `compile_scene`, through which shifts edit the scene."""
    objects: tuple[str, ...] = field(default=(), kw_only=True)
    """The bodies that the task is about, the chief one first. By default, all that move and are no arm."""
    definition: "Definition | None" = field(default=None, kw_only=True)
    """What a task file lays over `robot`."""

    @property
    def suite(self) -> str:
        return self.name.partition("/")[0]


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
        bounds: tuple[np.ndarray, np.ndarray] | None = None,
        absolute: bool = False,
    ) -> RobotSpec:
        """Return a task's spec. `step_seconds` excludes repeats, and actions are in -1..1 by default."""
        low, high = bounds or (-np.ones(len(action_names)), np.ones(len(action_names)))
        return RobotSpec(
            name=name,
            rate_hz=round(1 / (step_seconds * self.action_repeat), 6),
            joint_names=self.joint_names,
            action_names=tuple(action_names),
            action_low=tuple(low.tolist()),
            action_high=tuple(high.tolist()),
            absolute_actions=absolute,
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
