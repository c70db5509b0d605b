"""Couples a robot to leaders that are not quite where it is, without a jump."""

import numpy as np


class Clutch:
    """Each joint moves only as its leader does, and waits while the leader comes towards it.

    So the gap between the two never grows, and ordinary motion closes it.
    """

    def __init__(self, action: np.ndarray, leaders: np.ndarray) -> None:
        self._action, self._gap = action, action - leaders

    def action(self, leaders: np.ndarray) -> np.ndarray:
        low, high = leaders + np.minimum(self._gap, 0), leaders + np.maximum(self._gap, 0)
        self._action = self._action.clip(low, high)
        self._gap = self._action - leaders
        return self._action
