"""This module sends a run's log to TensorBoard, Weights & Biases or Trackio. It needs no torch.

A tracker runs in a process of its own, so that it cannot stop the training by failing, hanging or crashing.
"""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from robotstack.core.environment import no_telemetry
from robotstack.core.files import write_text
from robotstack.core.messages import warn
from robotstack.core.process import Child, Outbox
from robotstack.policies.runs import METRICS_FILE
from robotstack.reporting.run_history import RunHistory, flattened

PROJECT = "robotstack"
ID_FILE = "tracking_id"
_FINISH_SECONDS, _HURRIED_SECONDS = 60.0, 3.0

Rows = Iterator[Mapping[str, Any]]


class Tracker:
    """`history` is the run as it stands when this training starts."""

    def __init__(self, name: str, history: RunHistory) -> None:
        self._name, self._failed = name, False
        self._child = Child(f"{name} tracker's", _serve, plugins=False)
        self._outbox = Outbox(self._child)
        self._outbox.post((name, history))

    def log(self, row: Mapping[str, Any]) -> None:
        if not self._failed:
            self._outbox.post(dict(row))
            self._hear(0)

    def close(self, hurried: bool = False) -> None:
        patience = _HURRIED_SECONDS if hurried else _FINISH_SECONDS
        try:
            self._outbox.post(None)
            if not (self._failed or self._hear(patience)):
                self._give_up(f"it had not finished after {patience:g} s")
        finally:
            self._outbox.close()

    def _hear(self, seconds: float) -> bool:
        """Tell whether the tracker has ended, well or badly."""
        if not self._child.ready(seconds):
            return False
        try:
            self._child.receive()
        except Exception as error:
            self._give_up(str(error).strip().rpartition("\n")[2].rstrip(".")[:300])
        return True

    def _give_up(self, reason: str) -> None:
        self._failed = True
        warn(f"{self._name} gets no more of this run ({reason}). {METRICS_FILE} and the page have all of it.")


@no_telemetry()
def _serve(parent: Connection) -> None:
    def rows() -> Rows:
        with suppress(EOFError):  # the training was killed, and what has arrived is still worth keeping
            yield from iter(parent.recv, None)

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # trackers chat, and standard output is for results
    name, history = parent.recv()
    {"tensorboard": _to_tensorboard, "wandb": _to_wandb, "trackio": _to_trackio}[name](history, rows())
    parent.send(None)


def _to_tensorboard(history: RunHistory, rows: Rows) -> None:
    """The events are written anew from the log, so those of a continued run have no step twice."""
    from tensorboard.summary import Writer

    folder = history.folder / "tensorboard"
    for events in folder.glob("events.out.tfevents.*"):
        events.unlink()
    with closing(Writer(str(folder))) as writer:
        for part in (history.rows, rows):
            for row in part:
                for name, value in _scalars(row).items():
                    writer.add_scalar(name, value, row["step"])
                writer.flush()


def _to_wandb(history: RunHistory, rows: Rows) -> None:
    """wandb drops a row whose own step it has passed, as a continued run's may be. So ours is a metric."""
    run = import_module("wandb").init(
        project=os.environ.get("WANDB_PROJECT", PROJECT),
        name=history.folder.resolve().name,
        id=_identity(history.folder),
        dir=str(history.folder),
        config=history.settings,
        resume="allow",
    )
    run.define_metric("*", step_metric="step")
    for row in rows:
        run.log({"step": row["step"], **_scalars(row)})
    run.finish()


def _to_trackio(history: RunHistory, rows: Rows) -> None:
    """Trackio finds a run by its name, and not by an id."""
    name = f"{history.folder.resolve().name}-{_identity(history.folder)}"
    run = import_module("trackio").init(project=PROJECT, name=name, config=history.settings, resume="allow")
    for row in rows:
        run.log(_scalars(row), step=row["step"])
    run.finish()


def _identity(folder: Path) -> str:
    """Return an id that stays when a run is continued, and is new for a later run in its folder."""
    if not (path := folder / ID_FILE).exists():
        write_text(path, secrets.token_hex(4))
    return path.read_text().strip()


def _scalars(row: Mapping[str, Any]) -> dict[str, float]:
    named = flattened(row, "/")
    return {name: float(value) for name, value in named if name != "step" and isinstance(value, int | float)}
