"""The calibration record that travels from a rig into its datasets and checkpoints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GripperRange:
    """The motor horn's angle, in radians, at the two ends of a gripper's travel."""

    closed: float
    open: float


@dataclass(frozen=True)
class Calibration:
    grippers: dict[str, GripperRange]
    """By arm name."""
