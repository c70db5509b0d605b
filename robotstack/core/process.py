"""This module starts and stops processes: children end with their parent, and a signal stops one once.

multiprocessing's spawn imports the parent's main script again, which needs a `__main__` guard and can
pull torch into a worker. These children import only the module of the function that they run.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from types import FrameType
from typing import Any

from robotstack.core.messages import RobotstackError
from robotstack.core.plugins import load_plugins, plugin_environment

_ENTRY = "import sys; sys.path[:] = sys.argv[2:]; from robotstack.core.process import _serve; _serve()"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_REPEAT_WITHIN = 1.0
"""Seconds in which another signal is the same request: a bouncing pedal, or an impatient hand."""

_interrupted_at = -float("inf")

Handler = Callable[[int, FrameType | None], None]


def physical_memory() -> int:
    """Return the size of the machine's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class _Failure:
    error: Exception


class Child(AbstractContextManager["Child"]):
    """A child runs `target(connection, *arguments)`, a module-level function, in a process of its own.

    The child ignores Ctrl-C, so that the parent decides how things stop. It should return, or let the
    error through, when its connection closes: that is how it learns that the parent has gone.
    It loads this process's plug-ins, unless `plugins` is false: one may take seconds to import torch.
    """

    def __init__(
        self,
        name: str,
        target: Callable[..., None],
        *arguments: Any,
        env: Mapping[str, str] | None = None,
        plugins: bool = True,
    ) -> None:
        self.name = name
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _ENTRY, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **plugin_environment(), **(env or {})},
                process_group=0,  # out of reach of the terminal's Ctrl-C, even while it starts
            )
        self.connection = Connection(ours.detach())
        self.send(plugins)
        self.send((target, arguments))

    def send(self, message: Any) -> None:
        try:
            self.connection.send(message)
        except ConnectionError:
            while True:  # its last words, or else its exit status, say more than a broken pipe
                self.receive()

    def ready(self, timeout: float = 0.0) -> bool:
        """Return whether `receive` has something to return or to raise."""
        return self.connection.poll(timeout)

    def receive(self) -> Any:
        """Return the next message. An error in the child, or its death, is raised here."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError) as error:
            raise RobotstackError(
                f"The {self.name} process died with status {self.process.wait()}. "
                "Status -9 usually means that the machine ran out of memory."
            ) from error
        if isinstance(message, _Failure):
            raise message.error
        return message

    def close(self, grace: float = 2.0) -> None:
        """Hang up, and kill the child if it is still running `grace` seconds later."""
        self.connection.close()
        try:
            self.process.wait(grace)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def __exit__(self, *exception: object) -> None:
        self.close()


class Outbox:
    """An outbox sends to a child from a thread, so the sender never waits, even if the child has stalled."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._messages: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._forward, daemon=True)
        self._thread.start()

    def post(self, message: Any) -> None:
        self._messages.put(message)

    def close(self, grace: float = 2.0) -> None:
        """Close the child too."""
        self._messages.put(self)
        self._thread.join(grace)
        if self._thread.is_alive():
            self._child.process.kill()
            self._thread.join()
        self._child.close(grace)

    def _forward(self) -> None:
        with suppress(OSError):  # the child has gone, as its next `receive` will say
            while (message := self._messages.get()) is not self:
                self._child.connection.send(message)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with Connection(int(sys.argv[1])) as connection:
        try:
            if connection.recv():
                load_plugins()  # first, since the arguments may be of their classes
            target, arguments = connection.recv()
            target(connection, *arguments)
        except Exception as error:
            expected = isinstance(error, RobotstackError | OSError)
            report = error if expected else RuntimeError(f"In a child process:\n{traceback.format_exc()}")
            with suppress(ConnectionError):  # the parent has gone, and nobody is left to tell
                connection.send(_Failure(report))


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Handler) -> Iterator[None]:
    """Python runs handlers in the main thread alone, so in any other there is nothing to do."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def interrupt_on_signals() -> AbstractContextManager[None]:
    """Have each stop signal raise KeyboardInterrupt, but not again while the first is still unwinding."""
    return handling(_not_ignored(), _interrupt)


def stop_on_sigterm() -> None:
    """Do as `interrupt_on_signals` does, for the rest of this process's life."""
    for number in _not_ignored():
        signal.signal(number, _interrupt)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold signals back until the block ends, for work that makes a robot safe and must not be cut short."""
    received: list[int] = []
    with handling(_not_ignored(), lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


def _interrupt(number: int, frame: FrameType | None) -> None:
    global _interrupted_at
    if time.monotonic() - _interrupted_at > _REPEAT_WITHIN:
        _interrupted_at = time.monotonic()
        raise KeyboardInterrupt


def _not_ignored() -> list[signal.Signals]:
    """Return the stop signals that are not ignored, as `nohup` ignores one."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
