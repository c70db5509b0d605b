"""This module plays a task's script as a person would: at an uneven pace, with waits, wander and tremor."""

from collections.abc import Callable
from dataclasses import replace

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter1d

from robotstack.sim.aloha.expert import Script, ScriptedExpert

# Times are in steps of 20 ms, and sizes are standard deviations.
_PACE, _PACE_SWING = 0.12, 0.25  # of the speed's logarithm: between episodes, and within one
_FIRST_WAIT, _WAIT, _WAITS = (5, 60), (10, 40), 2.0  # the least and the most steps, and waits an episode
_WANDER, _TREMOR = 0.04, 0.002  # radians, in each joint
_CARE = 0.08  # the share of the wander that is left where the person watches the fingers
_MEETING = 0.015  # metres along each axis, by which the arms' work in the air moves between episodes
_IN_THE_AIR = 0.12  # metres above the table
_SPARE = 10  # steps at the episode's end


class UntidyExpert(ScriptedExpert):
    """This expert is blind too, so a few of its attempts fail. It hurries if the episode is too short."""

    def __init__(
        self, model: mujoco.MjModel, script: Callable[[], Script], steps: int, seed: Callable[[], int]
    ) -> None:
        """`seed` returns that of the episode."""
        super().__init__(model, script, steps)
        self._seed = seed

    def _plan(self, script: Script, start: np.ndarray) -> np.ndarray:
        random = np.random.default_rng([self._seed(), 1])
        meeting = random.normal(0, _MEETING, 3)
        script = {
            side: [
                replace(point, position=place + meeting * (place[2] > _IN_THE_AIR))
                for point in points
                for place in [np.asarray(point.position)]
            ]
            for side, points in script.items()
        }
        length = max(points[-1].step for points in script.values())
        rows = np.arange(length + 1)
        tidy = gaussian_filter1d(self._join(script, start, rows), 3, axis=0, mode="nearest")
        for first, side in (0, "left"), (7, "right"):
            due = [0, *(point.step for point in script[side])]
            slack = np.interp(rows, due, [0, *(_CARE if point.careful else 1 for point in script[side])])
            tidy[:, first : first + 6] += _WANDER * slack[:, None] * _smooth_noise(random, (len(rows), 6), 25)
        clock = self._clock(random, length)
        actions = np.column_stack([np.interp(clock, rows, column) for column in tidy.T])
        return actions + _TREMOR * _smooth_noise(random, actions.shape, 1.5)

    def _clock(self, random: np.random.Generator, length: int) -> np.ndarray:
        """Return the step of the script that the person has reached, at each step of the episode."""
        costs = np.exp(random.normal(0, _PACE) + _PACE_SWING * _smooth_noise(random, (length,), 20))
        costs[0] += random.uniform(*_FIRST_WAIT)
        for row in random.integers(1, length, random.poisson(_WAITS)):
            costs[row] += random.uniform(*_WAIT)
        reached = np.append(0, costs.cumsum()) * min(1, (self._steps - _SPARE) / costs.sum())
        clock = np.interp(np.arange(self._steps), reached, np.arange(length + 1))
        return gaussian_filter1d(clock, 3, mode="nearest")  # a hand neither stops nor starts at once


def _smooth_noise(random: np.random.Generator, shape: tuple[int, ...], steps: float) -> np.ndarray:
    """Return noise of unit variance, blurred over this many steps along its first axis."""
    margin = int(4 * steps) + 1
    noise = gaussian_filter1d(random.standard_normal((shape[0] + 2 * margin, *shape[1:])), steps, axis=0)
    return noise[margin:-margin] * np.sqrt(2 * np.sqrt(np.pi) * steps)
