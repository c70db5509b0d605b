"""Ctrl-C and its kin stop a command once, in order, however often they come."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_REPEAT_WITHIN = 1.0
"""Seconds in which another signal is the same request: a bouncing pedal, or an impatient hand."""

_interrupted_at = -float("inf")

Handler = Callable[[int, FrameType | None], None]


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
