"""This module holds what it takes for a person to drive a simulated ALOHA, while a browser shows it."""

from abc import abstractmethod
from typing import TYPE_CHECKING, cast

import numpy as np

from robotstack.core.aloha import joint_names
from robotstack.core.clock import Clock
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError, notify
from robotstack.core.robot import Observation, Robot
from robotstack.hardware.pacing import Ticker
from robotstack.runtime.supervisor import Supervisor

if TYPE_CHECKING:
    from robotstack.sim.aloha.robot import AlohaRobot

_LONGEST = 120  # seconds of an episode, by default
_VIEW_HZ = 25


class ByHand(Controller):
    """It holds the simulator to its real rate. A person ends an episode, so that may be a long one."""

    def __init__(self, robot: Robot, supervisor: Supervisor, clock: Clock, recording: bool) -> None:
        """Without `recording`, nothing is kept, and the goal ends nothing."""
        from robotstack.sim.viewer import Viewer

        spec = robot.spec
        self._robot, self._supervisor, self._recording = cast("AlohaRobot", robot), supervisor, recording
        self.episode_steps = spec.lasting(round(_LONGEST * spec.rate_hz)).episode_steps
        self._ticker = Ticker(spec.rate_hz, clock)
        self._view_period = max(1, round(spec.rate_hz / _VIEW_HZ))
        self._viewer = Viewer(self._robot.model, self._robot.data)
        self._title = ""
        notify(f"Open {self._viewer.address} in a browser on this machine.")

    def announce(self, seed: int | None, title: str) -> None:
        """This is called before anything is reset. `title` says which episode comes."""
        self._title = title

    def reset(self) -> None:
        self._viewer.draw()
        self._task = self._robot.observe().task or ""

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        if step % self._view_period == 0:
            self._viewer.update()
        self._ticker.wait()
        return self._decide(observation, step)

    def finish(self) -> None:
        self._say("The episode has ended. The terminal says what comes next.")

    def close(self) -> None:
        self._viewer.say("The session has ended.")
        self._viewer.close()

    @property
    def _goal_met(self) -> bool:
        step = self._robot.last_step
        return bool(step and (step.success if step.strict_success is None else step.strict_success))

    def _say(self, line: str) -> None:
        self._viewer.say(self._title, "" if self._task in self._title else self._task, line)

    @abstractmethod
    def _decide(self, observation: Observation, step: int) -> np.ndarray | None: ...


def require_simulated_aloha(robot: Robot, operator: str) -> None:
    spec = robot.spec
    if spec.real_time or spec.action_names != joint_names() or not hasattr(robot, "model"):
        raise RobotstackError(
            f"--operator {operator} drives a simulated ALOHA, and {spec.name} is not one. Give --robot a "
            "task file or an aloha/ task, or use --operator leader or keyboard."
        )
