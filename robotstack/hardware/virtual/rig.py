"""This module runs the real driver on the emulator, which also does what a person does at a real rig."""

from typing import Any

import numpy as np

from robotstack.core.robot import Observation
from robotstack.core.takeover import Operator
from robotstack.hardware.leaders import LeaderOperator, Leaders
from robotstack.hardware.rig import Rig
from robotstack.hardware.virtual.client import ask_scene


class EmulatedRig(Rig):
    def outcome(self) -> tuple[bool, bool]:
        told = self.ask("outcome")
        return told["success"], told["strict_success"]

    def set_goal(self, sentence: str) -> bool:
        return self.ask("goal", sentence=sentence)["taken"]

    def deed(self) -> str | None:
        return self.ask("deed")["deed"]

    def operator(self) -> Operator:
        return _ScriptedOperator(self, self.leaders())

    def ask(self, command: str, **arguments: Any) -> dict[str, Any]:
        return ask_scene(str(self.config.scene), command=command, **arguments)

    def _set_scene(self, seed: int | None) -> None:
        self.ask("reset", seed=seed)


class _ScriptedOperator(LeaderOperator):
    """The emulator's teleoperator has the pedal. Its actions arrive through the leaders, as a person's do."""

    needs_key = False

    def __init__(self, rig: EmulatedRig, leaders: Leaders) -> None:
        super().__init__(rig, leaders, rig.hold)
        self._ask = rig.ask

    def reset(self) -> None:
        super().reset()
        self._ask("stand_by")
        self._ticks, self._had_control, self._wish = 0, False, "policy"

    def wants_control(self, observation: Observation, step: int, has_control: bool) -> bool:
        if self._ticks % 5 == 0 or has_control != self._had_control:
            self._wish = self._ask("wish", has_control=has_control)["wish"]
        self._ticks, self._had_control = self._ticks + 1, has_control
        return self._wish != "policy"

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        return None if self._wish == "stop" else super().act(observation, step)
