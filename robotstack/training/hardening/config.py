"""The settings of `harden`. This module needs no torch, so that help is quick."""

from dataclasses import dataclass
from pathlib import Path

from robotstack.core.errors import RobotstackError, require_between
from robotstack.core.seeds import check_seed
from robotstack.policies.runs import Which
from robotstack.training.config import MAX_STEPS


@dataclass(frozen=True, kw_only=True)
class HardenConfig:
    empty_scene: tuple[str, ...] = ()
    """CAMERA=FILE: that camera's own picture of the scene without the objects, and with the arms out of
    the way. By default, it is worked out from the frames."""
    backgrounds: Path | None = None
    """A folder of photographs, to learn from beside the generated textures."""
    demos: int | None = None
    """Use only the first so many episodes."""
    fixed: tuple[str, ...] = ()
    """Cameras to treat as fixed, whatever the frames suggest."""
    moving: tuple[str, ...] = ()
    """Cameras to treat as moving, whatever the frames suggest."""
    steps: int = 2000
    """Updates of each fixed camera's filter."""
    tune_steps: int = 1500
    """Updates of the policy on augmented frames, if a camera moves. 0 leaves the policy as it is."""
    correct_steps: int | None = None
    """Updates of the networks that correct a filtered frame's features. 0 leaves them out. By default 1500,
    or 250 for a method that takes a grid of tokens, as ACT does."""
    checkpoint: Which = "auto"
    """Which of the run's checkpoints to harden."""
    seed: int = 0
    """For the filter's initial weights, and for the changes that are made to the frames."""
    device: str = "auto"
    """Where the encoder and the policy run: auto (a GPU where there is one), cpu, cuda or cuda:N."""

    def __post_init__(self) -> None:
        require_between(10, MAX_STEPS, steps=self.steps)
        require_between(0, MAX_STEPS, tune_steps=self.tune_steps, correct_steps=self.correct_steps)
        require_between(1, MAX_STEPS, demos=self.demos)
        check_seed(self.seed)
        if both := set(self.fixed) & set(self.moving):
            raise RobotstackError(f"{min(both)} is given to both --fixed and --moving. Choose one.")
