"""A real or virtual ALOHA as a Robot."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.clock import Clock
from robotstack.core.robot import Observation, Robot, Step
from robotstack.hardware.arm import Part
from robotstack.hardware.cameras.capture import Cameras
from robotstack.hardware.config import RigConfig


class Leaders:
    """Poses are actions of the followers: six joints and a gripper from 0 to 1, for each side."""

    def read(self) -> np.ndarray:
        """Where the leaders are. Straight after `Rig.observe`, which reads them too, it costs nothing."""
        raise NotImplementedError

    def move_to(self, action: ArrayLike) -> None:
        """Turn torque on, and go there slowly."""
        raise NotImplementedError

    def hold(self, part: Part = "all") -> None:
        """Turn torque on, where the leaders are."""
        raise NotImplementedError

    def release(self, part: Part = "all") -> None:
        """Turn torque off, for the operator who holds them."""
        raise NotImplementedError


class Rig(Robot):
    """Opening moves nothing. Torque comes on with the first motion, and stays on after an error."""

    config: RigConfig
    clock: Clock
    cameras: Cameras
    start_action: np.ndarray
    """Where `reset` ends: the start pose, with the grippers closed."""
    clamps: int
    """Actions that the guard has changed."""
    retries: int
    """Bus requests that had to be repeated."""

    def reset(self, seed: int | None = None) -> None:
        raise NotImplementedError

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        raise NotImplementedError

    def act(self, action: ArrayLike) -> Step:
        raise NotImplementedError

    def leaders(self) -> Leaders:
        """Connect to the leaders, once. Call it before `reset`, so that a fault shows before any motion."""
        raise NotImplementedError

    def hold(self) -> np.ndarray:
        """Have the followers hold where they are. Returns the action that keeps them there."""
        raise NotImplementedError

    def move_to(self, action: ArrayLike) -> None:
        """Take the followers there slowly, through the guard."""
        raise NotImplementedError

    def park(self) -> None:
        """Take the followers, and the leaders if they are open, slowly to rest, and release them."""
        raise NotImplementedError

    def close(self) -> None:
        """Every arm holds where it is, released leaders too."""
        raise NotImplementedError


def open_rig(path: str | Path, *, cameras: bool = True) -> Rig:
    """Check and connect the followers and, unless `cameras` is false, the cameras."""
    raise NotImplementedError
