"""A controller decides actions. It may be an expert, leader arms, the keyboard, a replay or a policy."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np

from robotstack.core.robot import Observation


class Controller(ABC):
    held_steps = 0
    """Steps of this episode at which it had no new action, and held the robot where it was."""
    intervening: bool | None = None
    """Whether its last action was an operator's in a policy's place. None where nobody can take over."""
    awaiting_operator = False
    """Whether its last action only holds the robot until a person is ready, and is no step of the episode."""

    def reset(self) -> None:  # noqa: B027 (a stateless controller needs none)
        """Get ready for an episode. The robot has just been reset."""

    def cameras(self, step: int) -> Collection[str]:
        """Return the cameras whose images `act` needs at this step."""
        return ()

    @abstractmethod
    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        """Return the action for this step, counted from 0, or None to end the episode."""

    def note_applied(self, action: np.ndarray) -> None:  # noqa: B027 (most do not hold)
        """The robot has applied this action, which is the last one asked for within the robot's limits."""

    def take_control(self, action: np.ndarray | None) -> None:
        """Control comes to it in the midst of an episode, so whatever it had planned is void.

        `action` is the one that was last asked for, if any.
        """
        self.reset()

    def finish(self) -> None:  # noqa: B027 (most have nothing to put away)
        """The episode has ended, without an error."""

    def abort(self) -> None:  # noqa: B027 (most move nothing themselves)
        """An error or a signal has cut the episode short. Make safe what it moves, and raise nothing."""


class Replay(Controller):
    """This plays fixed actions (steps x actions), and then ends the episode."""

    def __init__(self, actions: np.ndarray) -> None:
        self._actions = actions

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        return self._actions[step] if step < len(self._actions) else None
