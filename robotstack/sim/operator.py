"""This module holds the base of the simulated operators, which step in as a person would."""

from abc import abstractmethod

import numpy as np

from robotstack.core.robot import Observation
from robotstack.core.takeover import Operator

_SOLVED_FOR = 0.5  # seconds for which the goal must hold before the rollout is ended


class SimulatedOperator(Operator):
    """This operator takes over when the rollout has gone wrong, and hands back once it has recovered.

    It ends a rollout whose task is done, since the rest would only teach a policy to stand still.
    """

    def __init__(self, rate_hz: float) -> None:
        self._rate_hz = rate_hz
        self._solved_steps, self._done = 0, False

    def reset(self) -> None:
        self._solved_steps, self._done = 0, False

    def wants_control(self, observation: Observation, step: int, has_control: bool) -> bool:
        self._look(step)
        self._solved_steps = self._solved_steps + 1 if self._solved() else 0
        if has_control:
            return not self._recovered(step)
        self._done = self._solved_steps > self._steps(_SOLVED_FOR)
        return self._done or self._gone_wrong(step)

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        return None if self._done else self._correct(observation, step)

    def _steps(self, seconds: float) -> int:
        return max(1, round(seconds * self._rate_hz))

    def _look(self, step: int) -> None:
        """Read the simulator. This comes first at every step."""

    @abstractmethod
    def _solved(self) -> bool: ...

    @abstractmethod
    def _gone_wrong(self, step: int) -> bool:
        """Return whether to take over. It is asked at every step at which the policy has control."""

    @abstractmethod
    def _recovered(self, step: int) -> bool:
        """Return whether to hand back. It is asked at every step at which the operator has control."""

    @abstractmethod
    def _correct(self, observation: Observation, step: int) -> np.ndarray | None:
        """Return the operator's action, or None to end the rollout."""
