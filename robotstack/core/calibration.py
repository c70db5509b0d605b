"""This module holds the calibration that travels from a rig into its datasets and checkpoints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GripperRange:
    """These are the motor horn's angles, in radians, at the two ends of a gripper's travel."""

    closed: float
    open: float


@dataclass(frozen=True)
class Calibration:
    grippers: dict[str, GripperRange]
    """The range of each arm's gripper, by the arm's name."""
