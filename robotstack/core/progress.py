"""This module shows progress and notices on standard error. Standard output is kept for results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

_LOG_PERIOD = 15.0  # seconds between lines where no terminal can redraw a bar


class Advance(Protocol):
    def __call__(self, count: int = 1, status: str | None = None) -> None:
        """Count work as done, and optionally change the text beside the bar."""


def notify(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not interrupt the work, or its clean-up
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    notify(f"warning: {message}")


@contextmanager
def progress(title: str, total: int, done: int = 0, *, silent: bool = False) -> Iterator[Advance]:
    """Show a bar on a terminal, or an occasional line in a log, and yield the function that advances it."""
    if silent:
        yield lambda count=1, status=None: None
        return
    shown = ""
    with (_bar if sys.stderr.isatty() else _lines)(title, total, done) as show:

        def advance(count: int = 1, status: str | None = None) -> None:
            nonlocal done, shown
            done += count
            shown = shown if status is None else status
            show(done, shown)

        yield advance


@contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    from rich import console
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[status]}", markup=False),
    )
    with bars.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total, completed=done, status="")
        yield lambda count, status: bar.update(task, completed=count, status=status)


@contextmanager
def _lines(title: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    started = last_line = time.monotonic()

    def show(count: int, status: str) -> None:
        nonlocal last_line
        now = time.monotonic()
        if count >= total or now - last_line >= _LOG_PERIOD:
            last_line = now
            notify(f"{title}: {count}/{total} in {now - started:.0f} s  {status}".rstrip())

    yield show
