"""A rig file becomes a connected rig."""

from dataclasses import replace
from pathlib import Path

from robotstack.hardware.config import read_rig
from robotstack.hardware.rig import Rig
from robotstack.hardware.virtual.rig import EmulatedRig


def open_rig(path: str | Path, *, cameras: bool = True) -> Rig:
    """Check and connect the followers and, unless `cameras` is false, the cameras."""
    config = read_rig(path)
    if not cameras:
        config = replace(config, cameras={})
    return EmulatedRig(config) if config.scene else Rig(config)
