"""Single keys from standard input. It needs no display, so SSH and a foot pedal that types keys both work."""

import os
import select
import signal
import termios
import tty
from collections.abc import Mapping
from typing import Self, TypeVar

from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify

Meaning = TypeVar("Meaning")


class Terminal:
    """Use it as a context manager. Piped input answers questions, a key each, and is not read otherwise."""

    def __init__(self, descriptor: int = 0) -> None:
        self._descriptor = descriptor
        self.interactive = os.isatty(descriptor)

    def __enter__(self) -> Self:
        if self.interactive:
            self._settings = termios.tcgetattr(self._descriptor)
            tty.setcbreak(self._descriptor)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.interactive:
            termios.tcsetattr(self._descriptor, termios.TCSAFLUSH, self._settings)

    def pressed(self) -> str:
        """The keys typed since the last call. Never waits."""
        ready = self.interactive and select.select([self._descriptor], [], [], 0)[0]
        return os.read(self._descriptor, 1024).decode(errors="replace").lower() if ready else ""

    def choose(
        self, question: str, meanings: Mapping[str, Meaning], unattended: Meaning | None = None
    ) -> Meaning:
        """Wait for one of these keys. `unattended` is the answer once the input has ended."""
        self.pressed()  # what was typed before the question does not answer it
        notify(question)
        while key := os.read(self._descriptor, 1).decode(errors="replace").lower():
            if key in meanings and (self.interactive or not key.isspace() or len(meanings) == 1):
                return meanings[key]
        if unattended is None:
            raise RobotstackError(f"The input ended with no answer to: {question} Run this in a terminal.")
        return unattended

    def wait(self, instruction: str) -> None:
        self.choose(instruction, {"\n": True})


def stop_on_sigterm() -> None:
    """Have SIGTERM and a lost terminal unwind as Ctrl-C does, so that what is open is closed in order."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has its way
            signal.signal(number, signal.default_int_handler)
