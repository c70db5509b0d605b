"""This module holds the expert that tries its scripts in the simulator before it plays one."""

from collections.abc import Callable, Iterator
from itertools import repeat

import numpy as np

from robotstack.core.loop import Controller
from robotstack.core.robot import Observation
from robotstack.sim.robot import SimRobot

Actions = Iterator[np.ndarray]
"""A running script, which may read the simulator after each action that it yields."""


class RehearsedExpert(Controller):
    """This expert plays the first script that succeeds in a rehearsal, or else the last."""

    def __init__(self, robot: SimRobot, scripts: Callable[[], list[Actions]]) -> None:
        """`scripts` returns a new generator for each."""
        self._robot, self._scripts = robot, scripts

    def reset(self) -> None:
        passed = (index for index, script in enumerate(self._scripts()[:-1]) if self._succeeds(script))
        self._actions = _endless(self._scripts()[next(passed, -1)])

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return next(self._actions)

    def _succeeds(self, script: Actions) -> bool:
        robot, rule, flags = self._robot, self._robot.spec.success_rule, list[bool]()
        assert rule
        start, actions = robot.save(), _endless(script)
        while len(flags) < robot.spec.episode_steps and not rule.judge(flags):
            flags.append(bool(robot.act(next(actions)).success))
        robot.restore(start)
        return rule.judge(flags)


def _endless(script: Actions) -> Actions:
    for action in script:
        yield action
    yield from repeat(action)
