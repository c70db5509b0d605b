"""This module warns of the faults that let reinforcement learning run to its end and learn nothing."""

from collections.abc import Mapping

from robotstack.core.progress import warn
from robotstack.training.rl.config import RlConfig
from robotstack.training.rl.replay import ReplayBuffer

_EPISODES_TO_JUDGE = 10
_ROUNDING = 1e-6  # as a share of the reward
_UNTRAINED_VALUE = 10.0  # more than a new critic's estimates are, whatever the rewards


class Diagnostics:
    """Each warning is given once."""

    def __init__(self, config: RlConfig, buffer: ReplayBuffer, episode_length: int) -> None:
        self._config, self._buffer = config, buffer
        self._horizon = 1 / (1 - config.discount) if config.discount < 1 else episode_length
        self._largest_reward = 0.0
        self._warned_of_reward = self._warned_of_critic = False

    def check(self, step: int, losses: Mapping[str, float]) -> None:
        """`q`, among the losses, is the mean of the critic's targets."""
        low, high = self._buffer.reward_range()
        self._largest_reward = max(self._largest_reward, abs(low), abs(high))
        constant = high - low <= _ROUNDING * self._largest_reward
        if constant and self._buffer.episodes >= _EPISODES_TO_JUDGE and not self._warned_of_reward:
            self._warned_of_reward = True
            warn(
                f"By step {step} the reward has never varied, so there is nothing to learn from. "
                + self._cause_of_constant_reward()
            )
        possible = self._largest_reward * self._horizon
        if abs(losses.get("q", 0.0)) > 2 * possible + _UNTRAINED_VALUE and not self._warned_of_critic:
            self._warned_of_critic = True
            warn(
                f"The critic is diverging: at step {step} it expects a return of {losses['q']:.3g}, and the "
                f"rewards so far allow none beyond ±{possible:.3g}. {self._cause_of_divergence()}"
            )

    def _cause_of_constant_reward(self) -> str:
        if "reward" in self._config.NEEDS:
            return (
                "Most likely the task rewards only what exploration has not yet reached. "
                "Choose a task with a shaped reward, or a method that learns from demonstrations."
            )
        return (
            "Most likely the features are the same for every frame. "
            "Check that the camera sees the robot, and run `robotstack encoder check`."
        )

    def _cause_of_divergence(self) -> str:
        if self._config.discount == 1:
            return (
                "Targets bootstrap past an episode's end, so they grow for ever. Give a --discount below 1."
            )
        return (
            "Most likely it learns from its own errors faster than from the rewards. "
            "Train again with a lower --lr or --tau, or with layer normalisation in the critic."
        )
