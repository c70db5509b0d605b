"""This module says what kind of virtual rig to start, and needs no simulator."""

from dataclasses import dataclass
from typing import Annotated, Literal

from robotstack.core.config import Between, Bounded
from robotstack.core.messages import unknown_name
from robotstack.core.robot import ImageSize
from robotstack.hardware.virtual.camera import VIEWS


@dataclass(frozen=True)
class VirtualOptions(Bounded):
    cameras: tuple[str, ...] = VIEWS
    """The rig's cameras, among top, front, left_wrist and right_wrist."""
    image_size: ImageSize = (240, 320)
    """The frames' height and width."""
    fps: Annotated[int, Between(1, 120)] = 30
    """Frames a second, on the rig's clock."""
    rendered: bool = True
    """Show the scene. Otherwise cameras send a test pattern, which costs nearly nothing."""
    speed: Annotated[float | None, Between(0.01, 1)] = None
    """Seconds on the rig's clock for each real one. By default, as many as this machine can render."""
    task: Literal["aloha/screwdriver", "aloha/transfer_cube", "aloha/tabletop"] = "aloha/screwdriver"
    """The simulated task whose object and views it has, so that a run of that task can drive it."""
    shifts: tuple[str, ...] = ()
    """Shifts of the task, such as sensor_noise, blue-woodtable or forearm. All apply together."""
    sides: tuple[Literal["left", "right"], ...] = ("left", "right")
    """The pairs of arms that are connected."""
    leaders: bool = True
    """Whether it has leader arms."""
    quirks: Literal["harsh", "lenient"] = "harsh"
    """Which way its motors behave where their manual is silent."""
    kit: Literal["aloha1", "aloha2"] = "aloha1"
    """Whose arms, grippers and wrist cameras it has."""
    lockstep: bool = False
    """Stop the rig's clock whenever its arms or cameras wait for the CPU, so that a busy machine causes no
    timeouts. Rates that are measured on that clock then say nothing about the machine."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for camera in self.cameras:
            if camera not in VIEWS:
                raise unknown_name("virtual camera", camera, VIEWS)
