"""This is what the reinforcement-learning loop asks of a method's update rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from robotstack.data.episode import Episode
from robotstack.policies.acceleration import Batch, LossMeter
from robotstack.policies.base import Policy
from robotstack.training.rl.config import RlConfig
from robotstack.training.rl.replay import ReplayBuffer


class RlLearner(ABC):
    needs_frames = False
    """Whether `observe` and `rewards` get the frames even where the replay buffer keeps only features."""

    def __init__(
        self, agent: Policy, config: RlConfig, buffer: ReplayBuffer, demonstrations: Sequence[Episode] = ()
    ) -> None:
        self.agent, self.config, self.buffer, self.demonstrations = agent, config, buffer, demonstrations
        self.losses = LossMeter()
        """Their means go to metrics.jsonl."""

    def prepare(self, starts: Callable[[int], Batch]) -> None:  # noqa: B027
        """Get ready, in a resumed run too. `starts(n)` gives the first `images.CAMERA` of n scenes."""

    def pretrain(self, run: Path) -> None:  # noqa: B027
        """The loop calls this once, before a new run takes its first step. `run` is the run's folder."""

    def script(self, number: int, start: Batch) -> np.ndarray | None:
        """Return the normalised actions of this episode, or None to let the actor explore it.

        `start` is the episode's first row of each observed column.
        """
        return None

    def observe(self, episodes: Batch) -> None:  # noqa: B027
        """Take note of a batch of new episodes, before they enter the buffer."""

    def rewards(self, episodes: Batch, earned: Tensor) -> Tensor:
        """Return what to learn from, episodes x decisions. `earned` is what the task gave."""
        return earned

    @abstractmethod
    def update(self, noise: float) -> None:
        """Take a gradient step on a sample of the buffer. `noise` is the exploration's standard deviation."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """Return all that a checkpoint needs beside the agent, such as the critic and the optimisers."""

    @abstractmethod
    def load_state(self, tensors: dict[str, Tensor], updated: bool) -> None:
        """The optimisers have a state only once there has been an update."""
