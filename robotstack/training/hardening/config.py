"""This module holds the settings of `harden`. It needs no torch, so that help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from robotstack.core.config import Between, Count
from robotstack.core.messages import RobotstackError
from robotstack.core.seeds import Seed
from robotstack.policies.runs import Which
from robotstack.training.config import MAX_STEPS, EpisodeChoice


@dataclass(frozen=True, kw_only=True)
class HardenConfig(EpisodeChoice):
    empty_scene: tuple[str, ...] = ()
    """CAMERA=FILE: that camera's own picture of the scene without the objects, and with the arms out of
    the way. By default, it is worked out from the frames."""
    backgrounds: Path | None = None
    """A folder of photographs, to learn from beside the generated textures."""
    demos: Count | None = None
    """Use only so many demonstrations, taken from the folders in turn."""
    fixed: tuple[str, ...] = ()
    """Cameras to treat as fixed, whatever the frames suggest."""
    moving: tuple[str, ...] = ()
    """Cameras to treat as moving, whatever the frames suggest."""
    steps: Annotated[int, Between(10, MAX_STEPS)] = 2000
    """Updates of each fixed camera's filter."""
    tune_steps: Annotated[int, Between(0, MAX_STEPS)] = 1500
    """Updates of the policy on augmented frames, which are kept if they help. 0 does not try them."""
    correct_steps: Annotated[int, Between(0, MAX_STEPS)] | None = None
    """Updates of the networks that correct a filtered frame's features. 0 leaves them out. By default 1500,
    or 250 for a method that takes a grid of tokens, as ACT does."""
    checkpoint: Which = "auto"
    """Which of the run's checkpoints to harden."""
    seed: Seed = 0
    """For the filter's initial weights, and for the changes that are made to the frames."""
    device: str = "auto"
    """Where the encoder and the policy run: auto (a GPU where there is one), cpu, cuda or cuda:N."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if both := set(self.fixed) & set(self.moving):
            raise RobotstackError(f"{min(both)} is given to both --fixed and --moving. Choose one.")
