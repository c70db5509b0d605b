"""People as controllers: through the leader arms, or the keyboard."""

import enum

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.controller import Controller
from robotstack.core.progress import notify
from robotstack.core.robot import Observation, RobotSpec
from robotstack.core.terminal import Terminal
from robotstack.hardware.ticker import Ticker

_NUDGE = 0.03  # radians, or a share of a gripper's travel, for each key
_PUSH_SECONDS = 0.15  # for which a key holds a relative action


class Verdict(enum.Enum):
    KEEP = enum.auto()
    SUCCESS = enum.auto()
    FAILURE = enum.auto()
    DISCARD = enum.auto()
    REDO = enum.auto()
    QUIT = enum.auto()


# Foot pedals type a, b and c as they are sold.
VERDICT_KEYS = {
    **dict.fromkeys(" \nb", Verdict.KEEP),
    **dict.fromkeys("sc", Verdict.SUCCESS),
    **dict.fromkeys("ra", Verdict.REDO),
    "f": Verdict.FAILURE,
    "d": Verdict.DISCARD,
    "q": Verdict.QUIT,
}
MARKS: dict[Verdict | None, bool] = {Verdict.SUCCESS: True, Verdict.FAILURE: False}
VERDICT_HELP = "Enter keeps it, s keeps it as a success, f as a failure; r redoes it, d discards it, q quits."


class Quit(Exception):
    """The operator has had enough, between episodes."""


class Keyboard(Controller):
    """j and l choose one of the actions, and i and k move it. It holds a simulator to its real rate."""

    def __init__(self, spec: RobotSpec) -> None:
        self._spec, self._ticker = spec, Ticker(spec.rate_hz, SystemClock())
        self._chosen, self._keys = 0, ""

    def reset(self) -> None:
        notify(
            f"j and l choose an action, and i and k move it. Chosen: {self._spec.action_names[self._chosen]}"
        )
        self._ticker.restart()

    def press(self, keys: str) -> None:
        self._keys += keys

    def act(self, observation: Observation, step: int) -> np.ndarray:
        spec = self._spec
        if step == 0:
            self._action = (
                observation.qpos.copy() if spec.absolute_actions else np.zeros(len(spec.action_names))
            )
            self._until = np.zeros(len(self._action))
        keys, self._keys = self._keys, ""
        for key in keys:
            if key in "jl":
                self._chosen = (self._chosen + (1 if key == "l" else -1)) % len(self._action)
                notify(f"Chosen: {spec.action_names[self._chosen]}")
            elif key in "ik":
                self._move(1 if key == "i" else -1, step)
        self._action = self._action.clip(spec.action_low, spec.action_high)
        if spec.simulated:
            self._ticker.wait()
        return self._action if spec.absolute_actions else self._action * (step < self._until)

    def _move(self, sign: int, step: int) -> None:
        spec, chosen = self._spec, self._chosen
        self._action[chosen] = self._action[chosen] + sign * _NUDGE if spec.absolute_actions else sign
        grips = spec.action_names[chosen].startswith(("grip", "finger"))
        self._until[chosen] = np.inf if grips else step + max(1, _PUSH_SECONDS * spec.rate_hz)


class Attended(Controller):
    """Any controller, with a person at the terminal who can end its episode by giving a verdict."""

    def __init__(self, controller: Controller, terminal: Terminal) -> None:
        self.controller, self._terminal = controller, terminal
        self.verdict: Verdict | None = None

    def reset(self) -> None:
        self.verdict = None
        self.controller.reset()
        self._terminal.pressed()

    def cameras(self, step: int) -> tuple[str, ...]:
        return tuple(self.controller.cameras(step))

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        keys = self._terminal.pressed()
        if isinstance(self.controller, Keyboard):
            self.controller.press(keys)
        self.verdict = next((VERDICT_KEYS[key] for key in keys if key in VERDICT_KEYS), None)
        return None if self.verdict else self.controller.act(observation, step)

    def finish(self) -> None:
        self.controller.finish()
