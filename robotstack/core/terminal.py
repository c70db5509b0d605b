"""This module reads single keys from standard input, so SSH and a foot pedal that types keys both work."""

import math
import os
import select
import signal
import termios
import time
import tty
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Self, TypeVar

from robotstack.core.messages import RobotstackError, notify
from robotstack.core.process import handling

Meaning = TypeVar("Meaning")
REPEATS_WITHIN = 0.7
"""Seconds within which a key or a pedal that is held down types again."""
_PAUSE = 0.2  # seconds between calls of what is done while waiting
_LONGEST_LINE = 4096  # bytes, as in the terminal's own driver
_HELD_AFTER = 2.0  # seconds of typing, after which the person is told why no question comes


class Terminal:
    """Use it as a context manager. Piped input answers questions, a key each, and is not read otherwise."""

    def __init__(self, descriptor: int = 0) -> None:
        self._descriptor = descriptor
        self.interactive = os.isatty(descriptor)
        self.was_suspended = False
        """Whether this process has gone on after Ctrl-Z or SIGSTOP, with no question answered since."""
        self._stack = ExitStack()
        self._meanwhile: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        if self.interactive:
            self._stack.callback(self._restore, termios.tcgetattr(self._descriptor))
            tty.setcbreak(self._descriptor, termios.TCSANOW)  # keeps what has been typed already
        self._stack.enter_context(handling([signal.SIGCONT], self._continued))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def pressed(self, within: float = 0.0) -> str:
        """Return the keys typed since the last call. If there are none, wait this many seconds at most."""
        ready = self.interactive and select.select([self._descriptor], [], [], within)[0]
        return self._read(1024) if ready else ""

    def choose(
        self, question: str, meanings: Mapping[str, Meaning], unattended: Meaning | None = None
    ) -> Meaning:
        """Wait for a fresh press of one of these keys. `unattended` is the answer once the input has ended.

        A terminal does not say when a key is let go. So the question comes once the keyboard is silent, and
        an answer counts once it is silent again. Only q counts whenever it is typed.
        """
        quit_key = "q" if "q" in meanings else None
        key, later = "", self._keys_until_silence(quit_key)
        while quit_key not in (key, *later):
            if key and later in ("", key, "\n"):  # a pedal may bounce, and a hand may add Enter from habit
                return meanings[key]
            notify(f"Press one key, and let go of it. {question}" if key else question)
            if not (key := self._answer(meanings)):
                if unattended is not None:
                    return unattended
                raise RobotstackError(
                    f"The input ended with no answer to: {question} Run this in a terminal."
                )
            self.was_suspended = False
            later = "" if key == quit_key else self._keys_until_silence(quit_key)
        return meanings["q"]

    def read_line(self, question: str) -> str:
        """Ask for a line of text, in any script. Keys that were typed before count only if one is q."""
        if "q" in self._keys_until_silence("q"):
            return "q"
        single_keys = termios.tcgetattr(self._descriptor)
        whole_lines = [*single_keys[:3], single_keys[3] | termios.ICANON | termios.ECHO, *single_keys[4:]]
        termios.tcsetattr(self._descriptor, termios.TCSANOW, whole_lines)
        try:
            notify(question)
            line = os.read(self._descriptor, _LONGEST_LINE)
        finally:
            self._restore(single_keys)
        return line.decode(errors="replace").strip() if line else "q"

    def wait(self, instruction: str) -> None:
        self.choose(instruction, {"\n": True})

    @contextmanager
    def while_waiting(self, work: Callable[[], None]) -> Iterator[None]:
        """Call `work` a few times a second, for as long as a question has no answer."""
        self._meanwhile = work
        try:
            yield
        finally:
            self._meanwhile = None

    def _keys_until_silence(self, quit_key: str | None) -> str:
        keys, tell_at = "", time.monotonic() + _HELD_AFTER
        while quit_key not in set(keys) and (more := self.pressed(REPEATS_WITHIN)):
            keys += more
            if time.monotonic() > tell_at:
                notify("A key or a pedal is being held down. Let go of it.")
                tell_at = math.inf
        return keys

    def _answer(self, keys: Collection[str]) -> str:
        """Return the next of these keys, or nothing once the input has ended."""
        # In a pipe, a line break only parts the answers, unless it is the answer that is waited for.
        spaces_count = self.interactive or set(keys) <= {"q", *" \nb"}
        while key := self._next_key():
            if key in keys and (spaces_count or not key.isspace()):
                break
        return key

    def _next_key(self) -> str:
        while self._meanwhile and not select.select([self._descriptor], [], [], _PAUSE)[0]:
            self._meanwhile()
        return self._read(1)

    def _read(self, size: int) -> str:
        keys = b""
        with suppress(OSError):
            keys = os.read(self._descriptor, size)
        if self.interactive and not keys:  # it has been closed, so no key could stop the robot any more
            raise KeyboardInterrupt
        return keys.decode(errors="replace").lower()

    def _continued(self, *_: object) -> None:
        """The shell has had the terminal meanwhile, and leaves it reading whole lines."""
        self.was_suspended = True
        with suppress(OSError, termios.error):
            if os.tcgetpgrp(self._descriptor) == os.getpgrp():  # in the background, this would stop us again
                tty.setcbreak(self._descriptor, termios.TCSANOW)

    def _restore(self, settings: list) -> None:
        with suppress(termios.error):  # it has been closed
            termios.tcsetattr(self._descriptor, termios.TCSAFLUSH, settings)
