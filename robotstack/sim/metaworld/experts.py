"""This module holds Meta-World's experts, and the operator that takes over from a policy with one.

Each expert is a function of the package's observation, with no memory, so it can begin anywhere.
"""

import warnings
from collections import deque
from collections.abc import Callable

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from robotstack.core.loop import Controller
from robotstack.core.robot import Observation
from robotstack.sim.operator import SimulatedOperator
from robotstack.sim.robot import SimRobot

Script = Callable[[np.ndarray], np.ndarray]
"""From the package's 39 numbers to an action."""

_DOOR_OPEN_ENOUGH = 0.05  # metres from the goal along x, where the task allows 0.08
_HAMMER_LIFTED, _STRIKE_OFFSET = 0.07, np.array([-0.02, 0.0, 0.015])  # metres
_LEVER_RADIUS = 0.2
_UNDER_THE_KNOB = np.array([0.0, -0.065, -0.12])  # from the knob to a hand whose wrist passes beneath it
_AGAINST_THE_KNOB = np.array([0.0, -0.07, -0.055])  # the same, once the wrist bears on it

_REACTION = 0.1  # seconds for which the policy must be astray
_CORRECTION = 0.25  # seconds for which the operator then acts
_TOLERANCE = 0.5  # of the length of the expert's move
_SMALL_MOVE = 0.15  # of the largest move; a difference within this is never a fault
_GRIP_TOLERANCE = 0.5  # on a scale from -1 (open) to 1 (closed)
_STUCK_FOR, _STUCK_WITHIN = 0.5, 0.025  # seconds of the expert's, and metres that the hand moves in them
_BACK_OFF = np.array([0.0, 0.0, 1.0, -1.0])  # up, and open
_BACK_OFF_FOR = 0.15  # seconds


def _packaged(task: str) -> Script:
    return ENV_POLICY_MAP[f"{task}-v3"]().get_action


def _pull_lever(observation: np.ndarray) -> np.ndarray:
    """Lift the knob along its arc, and stop at the top. The package's policy pushes it on over."""
    hand, knob, top = observation[:3], observation[4:7], observation[-3:]
    pivot = top - (0, 0, _LEVER_RADIUS)
    angle = np.arctan2(knob[2] - pivot[2], pivot[1] - knob[1])
    if angle < np.radians(10) and np.linalg.norm((knob + _UNDER_THE_KNOB - hand)[:2]) > 0.03:
        target = knob + _UNDER_THE_KNOB
    else:
        ahead = min(angle + np.radians(20), np.pi / 2)
        target = pivot + _LEVER_RADIUS * np.array([0, -np.cos(ahead), np.sin(ahead)]) + _AGAINST_THE_KNOB
    return np.append(12 * (target - hand), 1.0)


def _open_door(observation: np.ndarray) -> np.ndarray:
    """Follow the package's policy until the handle nears its goal. Over 500 steps it would push on past."""
    if abs(observation[4] - observation[-3]) < _DOOR_OPEN_ENOUGH:
        return np.array([0.0, 0.0, 0.0, 1.0])
    return _packaged("door-open")(observation)


def _hammer(observation: np.ndarray) -> np.ndarray:
    """Aim the package's policy up and aside, so that the head clears a distractor next to the nail."""
    seen = observation.copy()
    if observation[6] > _HAMMER_LIFTED:
        seen[:3] -= _STRIKE_OFFSET  # the hand
        seen[4:7] -= _STRIKE_OFFSET  # the hammer
    return _packaged("hammer")(seen)


_SCRIPTS: dict[str, Script] = {"lever-pull": _pull_lever, "door-open": _open_door, "hammer": _hammer}


class ScriptedExpert(Controller):
    def __init__(self, task: str, state: Callable[[], np.ndarray]) -> None:
        self._script = _SCRIPTS.get(task) or _packaged(task)
        self._state = state

    def act(self, observation: Observation, step: int) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that an action will be clipped
            return np.clip(self._script(self._state()), -1.0, 1.0, dtype=np.float64)


class MetaWorldOperator(SimulatedOperator):
    """This operator steps in when the policy keeps differing from the expert, or has run out of time."""

    def __init__(self, robot: SimRobot, state: Callable[[], np.ndarray]) -> None:
        super().__init__(robot.spec.rate_hz)
        self._robot, self._expert, self._state = robot, robot.expert(), state
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._flags: list[bool] = []  # of success, for each step so far
        self._expected: np.ndarray | None = None  # what the expert would have done at the last step
        self._steps_astray = self._steps_corrected = self._steps_backing_off = 0
        self._path: deque[np.ndarray] = deque(maxlen=self._steps(_STUCK_FOR))  # of the hand, under the expert

    def watch(self, observation: Observation, step: int) -> None:
        self._expected = self._expert.act(observation, step)

    def take_control(self, action: np.ndarray | None) -> None:
        self._expected, self._steps_astray, self._steps_corrected = None, 0, 0

    def _look(self, step: int) -> None:
        if self._robot.last_step:
            self._flags.append(bool(self._robot.last_step.success))

    def _solved(self) -> bool:
        """A goal that has been met for as long as the protocol asks need not be met again."""
        rule = self._robot.spec.success_rule
        return any(self._flags[-1:]) or bool(rule and rule.judge(self._flags))

    def _gone_wrong(self, step: int) -> bool:
        taken = self._robot.last_step
        if taken is None or self._expected is None or self._solved():
            self._steps_astray = 0
            return False
        allowed = max(_TOLERANCE * float(np.linalg.norm(self._expected[:3])), _SMALL_MOVE)
        difference = taken.action - self._expected
        astray = np.linalg.norm(difference[:3]) > allowed or abs(difference[3]) > _GRIP_TOLERANCE
        self._steps_astray = self._steps_astray + 1 if astray else 0
        return self._steps_astray >= self._steps(_REACTION) or self._overdue(step)

    def _recovered(self, step: int) -> bool:
        if self._steps_backing_off or (self._overdue(step) and not self._solved()):
            return False
        return self._steps_corrected + 1 >= self._steps(_CORRECTION)  # this step is still the operator's

    def _correct(self, observation: Observation, step: int) -> np.ndarray | None:
        self._steps_corrected += 1
        self._path.append(self._state()[:3])
        if len(self._path) == self._path.maxlen and np.ptp(self._path, axis=0).max() < _STUCK_WITHIN:
            # The scripts never let go, so they would go on pressing a shut gripper on the object.
            self._steps_backing_off = 0 if self._solved() else self._steps(_BACK_OFF_FOR)
            self._path.clear()
        if self._steps_backing_off:
            self._steps_backing_off -= 1
            return _BACK_OFF.copy()
        return self._expert.act(observation, step)

    def _overdue(self, step: int) -> bool:
        return step >= self._robot.spec.episode_steps
