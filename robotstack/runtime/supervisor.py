"""This module listens to the person at the terminal, who consents to motion, and whose keys stop it."""

import enum
import math
from collections import deque
from collections.abc import Mapping

from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.terminal import REPEATS_WITHIN, Meaning, Terminal

STALLED_AFTER = 0.5
"""Seconds by which a goal is overdue when the control process counts as stalled."""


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
SWITCH_KEYS = " b"
"""Where an operator can take over, these pass control during an episode, and do not end it."""
SWITCH_HELP = "Space or the middle pedal takes control, and hands it back."


class Quit(Exception):
    """The operator has pressed q, which ends the whole command."""


class EndEpisode(Exception):
    """A key or a stall has ended the episode, before its next goal was sent."""


class Supervisor:
    """A supervisor reads every key, so that none that means stop is lost, whenever it is typed."""

    def __init__(self, terminal: Terminal, yes: bool = False) -> None:
        """`yes` is consent to motion where there is no terminal to ask in."""
        self.terminal, self._yes, self._warned = terminal, yes, False
        self.in_episode = False
        """While this is false, as during a reset, a key or a stall pauses the motion instead of ending it."""
        self.verdict: Verdict | None = None
        """What the last episode was ended with."""
        self.stalled = False
        """Whether the control process has stalled, and the operator has not yet asked to go on."""
        self._quit = False
        self._other_keys = ""
        self._clicked = deque[str]()
        self._switch_typed = False
        self._repeat_steps: float | None = None  # None where nobody can take over
        self._steps_since_switch = math.inf

    def ask_to_move(self, instruction: str) -> None:
        """Return only with consent. This is the gate before anything that can move a real robot."""
        self.require_terminal_or_yes()
        if self.terminal.interactive:
            self.confirm(instruction)
        elif not self._warned:
            self._warned = True
            warn("There is no terminal, so no key stops the robot. A signal, such as SIGTERM, does.")

    def require_terminal_or_yes(self) -> None:
        if not (self.terminal.interactive or self._yes):
            raise RobotstackError(
                "This can move a real robot, and there is no terminal in which to ask first. Run it in one. "
                "Or clear the robot's reach and give --yes; no key can stop it then."
            )

    def quit_typed(self) -> bool:
        self._read_keys()
        return self._quit

    def listen_for_switch(self, rate_hz: float) -> None:
        self._repeat_steps = REPEATS_WITHIN * rate_hz

    def switch_pressed(self) -> bool:
        """Call this once a step. A key that is held down counts once."""
        typed, self._switch_typed = self._switch_typed, False
        pressed = typed and self._steps_since_switch >= (self._repeat_steps or 0)
        self._steps_since_switch = 0 if typed else self._steps_since_switch + 1
        return pressed

    def check(self, overdue: float = 0.0) -> None:
        """Call this before each goal, with its lateness in seconds. It returns only if that may be sent."""
        keys = self._read_keys()
        if self.in_episode and self._repeat_steps and any(key in SWITCH_KEYS for key in keys):
            self._switch_typed, keys = True, "".join(key for key in keys if key not in SWITCH_KEYS)
        self._other_keys += keys
        if overdue > STALLED_AFTER or self.terminal.was_suspended:
            self.stalled = True
        verdict = next((VERDICT_KEYS[key] for key in keys if key in VERDICT_KEYS), None)
        if self.in_episode and (verdict or self.stalled):
            self.verdict = verdict
            raise EndEpisode
        if verdict and not self._quit:
            self.confirm("Paused, and the robot holds. Press Enter to go on; q quits.")
        self.require_consent()

    def poll(self) -> None:
        """Call this in place of `check` for a simulator, whose time stands still with the process."""
        self.terminal.was_suspended = False
        self.check()

    def press(self, key: str) -> None:
        """A button has been clicked that means this key. Any thread may call this. It answers no question."""
        self._clicked.append(key)

    def begin(self) -> None:
        """Call this before anything moves. Of the keys typed while the robot stood still, only q counts."""
        self._read_keys()
        self.verdict, self._other_keys = None, ""
        self._switch_typed, self._steps_since_switch = False, math.inf
        self.require_consent()

    def require_consent(self) -> None:
        """After q nothing moves again, and after a stall only on request."""
        if self._quit:
            raise Quit
        if not self.stalled:
            return
        stalled = "The control process stalled or was suspended, and the robot holds."
        if not self.terminal.interactive:
            raise RobotstackError(f"{stalled} Free the machine of other work, and repeat the command.")
        self.confirm(f"{stalled} Press Enter to go on slowly; q quits.")

    def confirm(self, instruction: str) -> None:
        self.choose(instruction, dict.fromkeys(" \nb", True))
        self.stalled = False

    def choose(self, question: str, meanings: Mapping[str, Meaning]) -> Meaning:
        answer = Quit if self._quit else self.terminal.choose(question, {**meanings, "q": Quit})
        if answer is Quit:
            self._quit = True
            raise Quit
        return answer  # type: ignore[return-value]

    def ask_verdict(self) -> Verdict | None:
        """Return the operator's verdict, or None if nobody is there to give one."""
        answer = self.terminal.choose(VERDICT_HELP, VERDICT_KEYS, unattended=False)
        self._quit = self._quit or answer is Verdict.QUIT
        return answer if isinstance(answer, Verdict) else None

    def explain_keys(self) -> None:
        if self.terminal.interactive:
            notify(f"{SWITCH_HELP} {VERDICT_HELP}" if self._repeat_steps else VERDICT_HELP)

    def take_keys(self) -> str:
        """Return what has been typed since the last call, for the keyboard operator."""
        keys, self._other_keys = self._other_keys, ""
        return keys

    def _read_keys(self) -> str:
        keys = self.terminal.pressed() + "".join(self._clicked.popleft() for _ in range(len(self._clicked)))
        self._quit = self._quit or "q" in keys
        return keys
