"""This module tells the user of errors, warnings and progress, all on standard error.

A command prints a `RobotstackError` as one message, and exits with status 2.
"""

import difflib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from importlib.util import find_spec

EXTRAS = {
    "sim": (
        "mujoco",
        "dm_control",
        "gym_aloha",
        "gymnasium",
        "gymnasium_robotics",
        "metaworld",
        "robosuite",
        "vhacdx",
    ),
    "hardware": ("dynamixel_sdk", "cv2", "pyrealsense2"),
    "hf": ("transformers",),
    "view": ("rerun",),
    "browser": ("trimesh", "viser"),
    "lerobot": ("pyarrow",),
    "zarr": ("imagecodecs", "numcodecs", "zarr"),
    "cluster": ("ray",),
    "serve": ("msgpack", "websockets"),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    **{tracker: (tracker,) for tracker in ("tensorboard", "wandb", "trackio")},
}
"""The modules that each optional part of the install brings."""
_LOG_PERIOD = 15.0  # seconds between lines where no terminal can redraw a bar
_muted = ContextVar("muted", default=False)


class RobotstackError(Exception):
    """Something is wrong with the input or the set-up; the message names the cause and the fix."""


def unknown_name(kind: str, name: str, choices: Iterable[str]) -> RobotstackError:
    """Return the error for a mistyped name, with the nearest valid one and the list of them all."""
    valid = list(choices)
    nearest = difflib.get_close_matches(name, valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return RobotstackError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(valid) or '(none)'}.")


def require_extra(module: str, extra: str) -> None:
    """Refuse, with the install command, unless an optional top-level module is installed."""
    if find_spec(module) is None:
        raise RobotstackError(
            f"This needs {module}, which is not installed. "
            f'In the robotstack checkout, run: pip install -c constraints.txt ".[{extra}]"'
        )


def require_at_least(minimum: float, **settings: float | None) -> None:
    require_between(minimum, math.inf, **settings)


def require_between(low: float, high: float, **settings: float | None) -> None:
    """Refuse any named setting that is outside these limits, or not finite. None means unset, and passes."""
    for name, value in settings.items():
        if value is not None and not (low <= value <= high and value < math.inf):
            allowed = f"of at least {low}" if high == math.inf else f"from {low:,} to {high:,}"
            raise RobotstackError(f"{name} is {value}; give a number {allowed}.")


@contextmanager
def only_progress() -> Iterator[None]:
    """Keep back this thread's notes and warnings, for a step whose files and advice the user never gets."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def notify(message: str) -> None:
    if not _muted.get():
        _print(message)


def _print(message: str) -> None:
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
            _print(f"{title}: {done}/{total} in {now - started:.0f} s  {shown}".rstrip())

    with bar if on_terminal and not silent else nullcontext():
        yield advance
