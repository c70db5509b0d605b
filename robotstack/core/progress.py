"""This module shows progress and notices on standard error. Standard output is kept for results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

_LOG_PERIOD = 15.0  # seconds between lines where no terminal can redraw a bar


def notify(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not interrupt the work, or its clean-up
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    notify(f"warning: {message}")


@contextmanager
def progress(title: str, total: int, done: int = 0, *, silent: bool = False) -> Iterator[Callable[..., None]]:
    """Show a bar on a terminal, or an occasional line in a log, and yield the function that advances it."""
    from rich import console
    from rich import progress as bars

    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[status]}", markup=False),
        console=console.Console(stderr=True),
        refresh_per_second=2,
    )
    task, on_terminal = bar.add_task(title, total=total, completed=done, status=""), sys.stderr.isatty()
    started = last_line = time.monotonic()
    shown = ""

    def advance(count: int = 1, status: str | None = None) -> None:
        """Count work as done, and optionally change the text beside the bar."""
        nonlocal done, shown, last_line
        done, shown, now = done + count, shown if status is None else status, time.monotonic()
        if on_terminal:
            bar.update(task, completed=done, status=shown)
        elif not silent and (done >= total or now - last_line >= _LOG_PERIOD):
            last_line = now
            notify(f"{title}: {done}/{total} in {now - started:.0f} s  {shown}".rstrip())

    with bar if on_terminal and not silent else nullcontext():
        yield advance
