"""A rig file becomes a connected rig. Only here does it matter whether a person or an emulator is at it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from robotstack.core.errors import RobotstackError
from robotstack.hardware.config import RigConfig, read_rig
from robotstack.hardware.rig import Rig
from robotstack.hardware.virtual.client import is_running
from robotstack.hardware.virtual.rig import EmulatedRig, push_emulated_gripper


def read_live_rig(path: str | Path) -> RigConfig:
    """The file of a rig that is about to be used."""
    config = read_rig(path)
    if config.scene and not is_running(config.scene):
        raise RobotstackError(
            f"{path} describes a virtual rig that has stopped, and each start of `robotstack rig virtual` "
            "has new ports. Use the file that a running one has written, such as virtual.toml. Or delete "
            f"{path}, and run `robotstack rig init --kit KIT --like virtual.toml --out {path}`."
        )
    return config


def open_rig(path: str | Path, *, cameras: bool = True) -> Rig:
    """Check and connect the followers and, unless `cameras` is false, the cameras."""
    config = read_live_rig(path)
    if not cameras:
        config = replace(config, cameras={})
    return EmulatedRig(config) if config.scene else Rig(config)


def have_gripper_pushed(config: RigConfig, arm: str, end: str, wait: Callable[[str], object]) -> None:
    """Returns once the limp gripper is at this end, `closed` or `open`. `wait` instructs a person."""
    if config.scene:
        push_emulated_gripper(config.scene, arm, end)
    else:
        which = f"{config.arms[arm].side} {config.arms[arm].role}"
        wait(f"Push the {which}'s gripper fully {end} by hand, and press Enter.")
