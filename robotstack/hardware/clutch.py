"""Couples a robot to leaders that are not quite where it is, without a jump."""

import numpy as np


class Clutch:
    """Each joint moves as its leader does, but waits while the leader comes nearer to it than it has been.

    The gap between the two never grows, and closes once the leader reaches the pose that the robot was
    taken over in. Only that nearest approach shortens it. If every approach did, a trembling hand would pass
    on half of each swing, and pull the robot along like a ratchet.
    """

    def __init__(self, action: np.ndarray, leaders: np.ndarray) -> None:
        self._taken_at, self._gap = action, action - leaders

    def action(self, leaders: np.ndarray) -> np.ndarray:
        self._gap = (self._taken_at - leaders).clip(np.minimum(self._gap, 0), np.maximum(self._gap, 0))
        return leaders + self._gap
