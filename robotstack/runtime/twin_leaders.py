"""This module lets a rig's leader arms drive a simulated ALOHA. The followers' ports are never opened."""

import shlex
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from robotstack.core.aloha import joint_names
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.process import signals_deferred
from robotstack.core.robot import Observation, Robot
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import Limits
from robotstack.hardware.leaders import LeaderArms, Leaders
from robotstack.hardware.pacing import SupervisedTicker
from robotstack.hardware.virtual.client import ask_scene, read_live_rig
from robotstack.runtime.by_hand import ByHand
from robotstack.runtime.supervisor import Supervisor

GOAL_HELD = 1.0
"""Seconds for which the goal is met before an episode ends by itself, since both hands are busy."""
_SLOW = 0.9  # of the real rate


class TwinLeaders(ByHand):
    """The page only shows the scene: consent to motion is given at the terminal. A rig may have one arm."""

    def __init__(self, robot: Robot, supervisor: Supervisor, path: Path, recording: bool = True) -> None:
        self._rig = rig = read_live_rig(path)
        if not rig.named("leader"):
            raise RobotstackError(f"{path} lists no leader arms. Add them to it, or use --operator mouse.")
        supervisor.require_terminal_or_yes()
        self._clock, names = rig_clock(rig), joint_names(rig.sides)
        self._driven = np.isin(robot.spec.action_names, names)
        self._moves = SupervisedTicker(rig.rate_hz, self._clock)
        self._moves.check = supervisor.check
        with ExitStack() as stack:
            self._leaders = stack.enter_context(closing(Leaders(rig, self._clock, self._moves)))
            super().__init__(robot, supervisor, self._clock, recording)
            stack.callback(super().close)
            self._stack = stack.pop_all()
        self._arms: LeaderArms | None = None
        self._steps, self._path = 0, path

    def announce(self, seed: int | None, title: str) -> None:
        super().announce(seed, title)
        self._supervisor.ask_to_move("Stand clear, and press Enter: the leaders move to the start; q quits.")
        if self._rig.scene:  # a virtual rig's scripted person has to see the same scene
            ask_scene(self._rig.scene, command="reset", seed=seed)

    def reset(self) -> None:
        super().reset()
        self._action, self._steps, self._met = self._robot.observe().qpos, 0, 0
        self._say("Once the leaders have stopped, take them, and squeeze their grippers.")
        self._arms = LeaderArms(self._leaders, self._action[self._driven], self._moves.stand_by)
        self._arms.reset()
        self._ticker.restart()
        self._began = self._ended = self._clock.now()

    def finish(self) -> None:
        if self._arms:
            self._arms.finish()
        super().finish()
        if self._steps and (pace := self._steps * self._ticker.period / (self._ended - self._began)) < _SLOW:
            warn(
                f"The simulator ran at {pace:.0%} of real time, so this episode is faster than your hands "
                "were. Free the machine of other work."
            )

    def abort(self) -> None:
        self._leaders.catch()

    def close(self) -> None:
        with signals_deferred():
            self._leaders.catch()  # before the page, which takes a moment to close
            self._stack.close()
        if self._arms:
            park = shlex.join(["robotstack", "rig", "park", "--robot", str(self._path), "--leaders-only"])
            notify(f"The leaders hold their pose. To lay them down, run `{park}`.")

    def _decide(self, observation: Observation, step: int) -> np.ndarray | None:
        self._steps, self._ended = step + 1, self._clock.now()
        self._met = self._met + 1 if self._goal_met else 0
        if self._recording and self._met * self._ticker.period > GOAL_HELD:
            return None
        self._say("The goal is met." if self._met else "The arms follow the leaders.")
        # A real follower is no faster, and a leader may have gone anywhere while this process stood still.
        reach, last = Limits.speed * self._ticker.period, self._action[self._driven]
        self._action = self._action.copy()
        self._action[self._driven] = self._leaders.read().clip(last - reach, last + reach)
        return self._action
