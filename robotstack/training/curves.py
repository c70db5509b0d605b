"""This module keeps a run's page and tracker current while it trains. Neither can stop the training."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from robotstack.core.messages import notify, warn
from robotstack.reporting.pages import REPORT_FILE
from robotstack.reporting.run_history import HeldOutActions, Stretch, read_history, write_actions
from robotstack.reporting.run_page import write_run_page
from robotstack.training.trackers import Tracker
from robotstack.training.validation import Predictions

_MIN_PERIOD = 5.0  # seconds between pages
_TIME_SHARE = 0.01
_SHOWN_SAMPLES = 16  # held-out episodes are drawn until they have this many predictions between them
_SHOWN_ROWS = 200  # of a stretch


class LiveCurves:
    """Make one once the run's file and its log are in place."""

    _open: ClassVar[int] = 0
    """Runs that train as one batched model share the time that pages may take."""

    def __init__(self, folder: Path, track: str | None) -> None:
        self._folder, self._warned = folder, False
        self._predictions: tuple[int, Predictions] | None = None
        self._tracker = Tracker(track, read_history(folder)) if track else None
        LiveCurves._open += 1
        self._write_page(live=True)
        self._next_page = 0.0  # the first row is shown at once
        notify(f"Curves: {(folder / REPORT_FILE).resolve()}")

    def show(self, step: int, held_out: Predictions) -> None:
        """Keep these predictions for the next page."""
        self._predictions = step, held_out

    def logged(self, row: Mapping[str, Any]) -> None:
        if self._tracker:
            self._tracker.log(row)
        if time.monotonic() >= self._next_page:
            self._write_page(live=True)

    def close(self, finished: bool) -> None:
        LiveCurves._open -= 1
        try:
            self._write_page(live=False)
        finally:
            if self._tracker:
                self._tracker.close(hurried=not finished)

    def _write_page(self, live: bool) -> None:
        started = time.monotonic()
        try:
            if self._predictions:
                write_actions(self._folder, held_out_actions(*self._predictions))
                self._predictions = None
            write_run_page(self._folder / REPORT_FILE, [read_history(self._folder)], live=live)
        except Exception as error:  # no picture is worth hours of training
            if not self._warned:
                warn(f"The run's page was not written ({error}). Training goes on.")
            self._warned = True
        now = time.monotonic()
        self._next_page = now + max(_MIN_PERIOD, (now - started) * LiveCurves._open / _TIME_SHARE)


def held_out_actions(step: int, held_out: Predictions) -> HeldOutActions:
    """Chunks are shown whole and one after another, as a robot would play them."""
    demonstrated, predicted, offset = [], [], 0
    for episode in np.unique(held_out.episodes[:_SHOWN_SAMPLES]):
        known: dict[int, np.ndarray] = {}
        played = 0
        for sample in np.flatnonzero(held_out.episodes == episode):
            steps = np.flatnonzero(held_out.valid[sample])
            rows = offset + held_out.rows[sample] + steps
            known |= zip(rows.tolist(), held_out.demonstrated[sample, steps], strict=True)
            if len(rows) and rows[0] >= played:
                predicted.append(_stretch(rows, held_out.predicted[sample, steps]))
                played = rows[-1] + 1
        rows = np.array(sorted(known))
        demonstrated.append(_stretch(rows, np.array([known[row] for row in rows])))
        offset = rows[-1] + 1
    return HeldOutActions(step, list(held_out.by_joint), demonstrated, predicted)


def _stretch(rows: np.ndarray, actions: np.ndarray) -> Stretch:
    kept = np.linspace(0, len(rows) - 1, min(len(rows), _SHOWN_ROWS)).round().astype(int)
    return Stretch(rows[kept].tolist(), actions[kept].astype(float).round(6).T.tolist())
