"""What is known about a simulated task without loading its simulator."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from robotstack.sim.shifts import Shift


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

    @property
    def suite(self) -> str:
        return self.name.partition("/")[0]
