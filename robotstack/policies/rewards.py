"""These rewards say how much an episode looks like a demonstration. Features are observations x values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from robotstack.core.messages import RobotstackError

_SAFE_EXPONENT = 250  # past this, products of exp(-cost / epsilon) can leave float64's range


class VisualReward(ABC):
    def __init__(self, demonstrations: Sequence[np.ndarray]) -> None:
        self._demonstrations = demonstrations

    def __call__(self, episode: np.ndarray) -> np.ndarray:
        """Return a reward of at most 0 for each observation, from the demonstration that gives the most."""
        if not np.isfinite(episode).all():
            raise RobotstackError("The encoder gave features that are not finite. Check its weights.")
        return max((self.against(episode, shown) for shown in self._demonstrations), key=np.sum)

    @abstractmethod
    def against(self, episode: np.ndarray, demonstration: np.ndarray) -> np.ndarray: ...


class TransportReward(VisualReward):
    """The reward is minus each observation's part in the cost of carrying the episode onto the other."""

    def __init__(self, demonstrations: Sequence[np.ndarray], epsilon: float = 0.01, iterations: int = 100):
        super().__init__(demonstrations)
        self._epsilon, self._iterations = epsilon, iterations

    def against(self, episode: np.ndarray, demonstration: np.ndarray) -> np.ndarray:
        cost = cosine_cost(episode, demonstration)
        return -(transport_plan(cost, self._epsilon, self._iterations) * cost).sum(1)


class GoalReward(VisualReward):
    """The reward is minus the distance to the demonstration's last observation."""

    def against(self, episode: np.ndarray, demonstration: np.ndarray) -> np.ndarray:
        return -np.linalg.norm(episode.astype(np.float64) - demonstration[-1], axis=1)


def cosine_cost(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return 1 minus the cosine of each pair of rows."""
    one, other = (rows.astype(np.float64) for rows in (one, other))
    one, other = (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12) for rows in (one, other))
    return (1 - one @ other.T).clip(min=0)


def transport_plan(cost: np.ndarray, epsilon: float = 0.01, iterations: int = 100) -> np.ndarray:
    """Return Sinkhorn's plan between uniform marginals. The log domain is slower, but cannot underflow."""
    import ot

    method = "sinkhorn" if cost.max() / epsilon < _SAFE_EXPONENT else "sinkhorn_log"
    marginals = (np.full(count, 1 / count) for count in cost.shape)
    with np.errstate(over="ignore"):  # in the scalings that POT works out beside the plan
        plan = ot.sinkhorn(*marginals, cost, epsilon, method, numItermax=iterations, warn=False)
    if not np.allclose(plan.sum(1), 1 / len(cost)):
        raise RobotstackError(
            f"The transport failed with an epsilon of {epsilon:g}. Give a larger --epsilon."
        )
    return plan
