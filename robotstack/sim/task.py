"""What is known about a simulated task without loading its simulator."""

from collections.abc import Mapping
from dataclasses import dataclass

from robotstack.sim.shifts import Shift


@dataclass(frozen=True)
class Task:
    name: str
    """`suite/task`."""
    robot: str
    """`module:Class`, a SimRobot made as `Class(task, options)`, with `options.protocol` filled in."""
    package: str
    """The importable package that holds its scene."""
    protocols: tuple[str, ...]
    """The first is the default."""
    shifts: Mapping[str, Shift]
    has_expert: bool = True
