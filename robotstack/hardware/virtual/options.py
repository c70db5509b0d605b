"""This module says what kind of virtual rig to start, and needs no simulator."""

from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from robotstack.core.config import Between, Bounded
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.robot import ImageSize
from robotstack.hardware.virtual.camera import VIEWS
from robotstack.sim.aloha.tasks import EMPTY_TABLE
from robotstack.sim.catalogue import find_task


@dataclass(frozen=True)
class VirtualOptions(Bounded):
    cameras: tuple[str, ...] = VIEWS
    """The rig's cameras, among top, front, left_wrist, right_wrist and those that a task file adds."""
    image_size: ImageSize = (240, 320)
    """The frames' height and width."""
    fps: Annotated[int, Between(1, 120)] = 30
    """Frames a second, on the rig's clock."""
    rendered: bool = True
    """Show the scene. Otherwise cameras send a test pattern, which costs nearly nothing."""
    speed: Annotated[float | None, Between(0.01, 1)] = None
    """Seconds on the rig's clock for each real one. By default, as many as this machine can render."""
    task: Annotated[str, tyro.conf.arg(aliases=["--robot"])] = "aloha/screwdriver"
    """The ALOHA task or the task file whose objects and views it has, so that its runs can drive it."""
    shifts: tuple[str, ...] = ()
    """Shifts of the task, such as sensor_noise, blue-woodtable or forearm. All apply together."""
    sides: tuple[Literal["left", "right"], ...] = ("left", "right")
    """The pairs of arms that are connected."""
    leaders: bool = True
    """Whether it has leader arms."""
    operator: Literal["expert", "untidy"] = "expert"
    """Who moves the leaders: the task's expert, or that with a person's pace, waits and wander."""
    quirks: Literal["harsh", "lenient"] = "harsh"
    """Which way its motors behave where their manual is silent."""
    kit: Literal["aloha1", "aloha2"] = "aloha1"
    """Whose arms, grippers and wrist cameras it has."""
    lockstep: bool = False
    """Stop the rig's clock whenever its arms or cameras wait for the CPU, so that a busy machine causes no
    timeouts. Rates that are measured on that clock then say nothing about the machine."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (task := find_task(self.task)).package != EMPTY_TABLE.package:
            raise RobotstackError(
                f"The virtual rig is an ALOHA, and {task.name} is not. Give an ALOHA's task."
            )
        object.__setattr__(self, "task", task.name)  # every process then has the task file as it is now
        if self.cameras == VIEWS:
            object.__setattr__(self, "cameras", self.views)
        for camera in self.cameras:
            if camera not in self.views:
                raise unknown_name("virtual camera", camera, self.views)

    @property
    def views(self) -> tuple[str, ...]:
        definition = find_task(self.task).definition
        return tuple(dict.fromkeys((*VIEWS, *(definition.cameras if definition else ()))))
