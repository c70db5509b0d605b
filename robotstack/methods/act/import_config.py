"""This module holds the settings of `import-act`. It needs no torch, so that help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from robotstack.core.config import Between, Bounded
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import ImageSize
from robotstack.data.formats.mapping import Units


@dataclass(frozen=True)
class ImportConfig(Bounded):
    """Turn a checkpoint of ACT, ACT++ or LeRobot's ACT into a run that predicts the same actions.

    Args:
        source: The checkpoint's folder or file. FILE#PREFIX picks one of several policies in a file.
        cameras: The cameras, in the order of the original's camera_names.
        image_size: The height and width of the frames that it was trained on.
        out: The run's folder.
        heads: The number of attention heads. By default that of a config file beside the weights, or 8.
        stats: The file of means and standard deviations. By default the one beside the weights.
        rate: The episodes' rate in Hz. By default ALOHA's 50, or LeRobot's 30 for an SO-101 and its like.
        decoder_output: The decoder layer that gives the actions. Needed if a fork has trained the last.
        drop_base: Leave out Mobile ALOHA's last two actions, which drive its base.
        ignore: Parts that a fork added and that only its training uses, such as an extra head.
        units: The joints' units. `normalised` is LeRobot's -100 to 100; `other` leaves the numbers alone.
        joint_names: The robot's names. By default ALOHA's, or an SO-101's for LeRobot's 6 or 12 joints.
        gripper_range: The readings that become a gripper's 0 and 1. By default 0 and 100 on an SO-101.
        gripper_action: What an ALOHA gripper's action was a fraction of. By default horn, as in ALOHA's code.
    """

    source: Path
    cameras: tuple[str, ...]
    image_size: ImageSize
    out: Path
    heads: int | None = None
    stats: Path | None = None
    rate: Annotated[float, Between(0.1, 1000)] | None = None
    decoder_output: Literal["first", "last"] | None = None
    drop_base: bool = False
    ignore: tuple[str, ...] = ()
    units: Units | None = None
    joint_names: tuple[str, ...] = ()
    gripper_range: tuple[float, float] | None = None
    gripper_action: Literal["horn", "opening", "trossen"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cameras or len(set(self.cameras)) < len(self.cameras):
            raise RobotstackError("Name each camera once, in the order of the original's camera_names.")
