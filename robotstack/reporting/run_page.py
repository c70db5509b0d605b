"""This module writes the page of one run's curves, or of several runs' side by side."""

import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from robotstack.core.files import read_jsonl
from robotstack.core.messages import RobotstackError
from robotstack.core.paths import HERE
from robotstack.policies.runs import METRICS_FILE
from robotstack.reporting.charts import COLOURS, GREY, Chart, Line, line_chart
from robotstack.reporting.pages import REPORT_FILE, require_own_page, write_page
from robotstack.reporting.run_history import HeldOutActions, RunHistory, read_history

COMPARISON_FILE = "comparison.html"
MAX_RUNS = len(COLOURS)
_MAX_ACTIONS = 32  # whose predictions a page draws

_SUCCESS = {
    "selection_rate": "Success in rollouts",
    "selection_return": "Return in rollouts",
    "exploring_rate": "Success while exploring",
    "exploring_return": "Return while exploring",
}
_NOISE = {"noise": "Noise while exploring"}
_SPEED = {
    "update_seconds": "Seconds an update",
    "data_wait_seconds": "Seconds an update waits for data",
    "steps_a_second": "Steps a second",
    "updating_share": "Share of the time in updates",
    "encoding_share": "Share of the time in the encoder",
}
_ERRORS = {
    "validation_l1": "Held-out error",
    "training_l1": "Training error",
    "holding_still_l1": "Error of holding still",
}
_ERROR_TITLE = "Mean error, in standard deviations of an action"
_HEADLINES = {"loss": "Loss"} | _ERRORS | _SUCCESS
_NOT_LOSSES = {*_SUCCESS, *_SPEED, *_ERRORS, *_NOISE, "updates"}


def report_runs(
    addresses: Sequence[str | Path], out: str | Path | None = None
) -> tuple[Path, list[RunHistory]]:
    """Write the page of one run, or of several. Return its path, and what was read."""
    if not 1 <= len(addresses) <= MAX_RUNS:
        raise RobotstackError(f"That is {len(addresses)} runs. A page compares up to {MAX_RUNS}.")
    histories = list(map(read_history, addresses))
    first = histories[0].folder.resolve()
    default = first.parent / COMPARISON_FILE if addresses[1:] else first / REPORT_FILE
    page = Path(out).expanduser() if out else default
    require_own_page(page)
    write_run_page(page, histories)
    return page, histories


def write_run_page(path: Path, histories: Sequence[RunHistory], *, live: bool = False) -> None:
    """A `live` page loads itself again every few seconds."""
    alone, names = len(histories) == 1, run_names(histories)
    measures = dict.fromkeys(name for history in histories for name in history.measures())
    losses = {name: name for name in measures if name not in _NOT_LOSSES}
    validated = [history.held_out for history in histories if history.latest("validation_l1") is not None]
    errors = _lines(histories, "validation_l1") + _lines(histories, "training_l1", dashed=True)
    errors = [replace(line, colour=GREY) for line in _lines(histories, "holding_still_l1")] + errors
    write_page(
        path,
        "run.html",
        runs=list(zip(names, COLOURS, histories, strict=False)),
        live=live,
        written=f"{datetime.now():%Y-%m-%d %H:%M:%S}",
        figures=headline_figures(histories),
        settings=setting_rows(histories),
        losses=_charts(histories, losses, may_be_logarithmic=True),
        error=line_chart(_ERROR_TITLE, errors, size=(500, 300), may_be_logarithmic=True),
        unlike_held_out=any(each != validated[0] for each in validated),
        verdicts=list(map(_verdict, histories)),
        joints=_latest_pairs(histories, "validation_by_joint", "training_by_joint"),
        folders=_by_part(histories),
        actions=_action_charts(histories[0].actions) if alone and histories[0].actions else [],
        success=_charts(histories, _SUCCESS | _NOISE),
        speed=_charts(histories, _SPEED),
    )


def learning_curves(run: Path) -> list[Chart]:
    """Return a run's main curves for another page, or none if its log has gone."""
    histories = [RunHistory(run, read_jsonl(run / METRICS_FILE))]
    losses = {"loss": "Loss", "l1": "Training L1", "validation_l1": "Held-out error"}
    return _charts(histories, losses, may_be_logarithmic=True) + _charts(histories, _SUCCESS)


def run_names(histories: Sequence[RunHistory]) -> list[str]:
    names = short_names([history.folder.resolve() for history in histories])
    return [
        f"{name}@{history.checkpoint}" if history.checkpoint else name
        for name, history in zip(names, histories, strict=True)
    ]


def short_names(paths: Sequence[Path]) -> list[str]:
    """Return these absolute paths, without the folders that they share."""
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def headline_figures(histories: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Return each run's step, and the latest value of each main measure that any of them has."""
    figures = {"Step": [f"{history.step:,}" for history in histories]}
    for name, title in _HEADLINES.items():
        latest = [history.series(name)[1][-1:] for history in histories]
        if any(latest):
            style = ".0%" if _is_fraction(name) else ".3g"
            figures[title] = [format(own[0], style) if own else "-" for own in latest]
    for folder, errors in _by_part(histories).items():
        figures[f"Held-out error of {folder}"] = ["-" if own is None else f"{own:.3g}" for own, _ in errors]
    if any(verdicts := [history.latest("holding_still_verdict") for history in histories]):
        figures["Against holding still"] = [verdict or "-" for verdict in verdicts]
    return figures


def _by_part(histories: Sequence[RunHistory]) -> dict[str, Any]:
    """Return each folder's and each task's held-out error, beside that of holding still."""
    folders, tasks = (
        _latest_pairs(histories, f"validation_by_{kind}", f"holding_still_by_{kind}")
        for kind in ("folder", "task")
    )
    return {name.removeprefix(f"{HERE}/"): errors for name, errors in folders.items()} | tasks


def setting_rows(histories: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Return all the settings of one run, or those in which several runs differ."""
    rows = {}
    for name in dict.fromkeys(name for history in histories for name in history.settings):
        own = [history.settings.get(name) for history in histories]
        # A setting that an older run lacks equals one that is unset, zero or off.
        differs = any(own) and own.count(own[0]) < len(own)
        if differs or (len(own) == 1 and own[0] not in (None, [])):
            rows[name] = list(map(_in_words, own))
    return rows


def _in_words(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "-"
    return "-" if value is None else str(value)


def _is_fraction(name: str) -> bool:
    return name.endswith(("_rate", "_share")) and name in _SUCCESS | _SPEED


def _charts(histories: Sequence[RunHistory], titles: dict[str, str], **options: Any) -> list[Chart]:
    charts = (
        line_chart(title, _lines(histories, name), percent=_is_fraction(name), **options)
        for name, title in titles.items()
    )
    return [chart for chart in charts if chart]


def _lines(histories: Sequence[RunHistory], name: str, dashed: bool = False) -> list[Line]:
    return [
        Line(label, *history.series(name), colour, dashed)
        for label, history, colour in zip(run_names(histories), histories, COLOURS, strict=False)
    ]


def _verdict(history: RunHistory) -> tuple[str, str, float, float] | None:
    """Return the latest verdict, the group of actions that it rests on, their error, and holding still's."""
    if not (verdict := history.latest("holding_still_verdict")):
        return None
    group, error = next(iter(history.latest("validation_by_group").items()))
    return verdict, group, error, history.latest("holding_still_by_group")[group]


def _latest_pairs(
    histories: Sequence[RunHistory], main: str, other: str
) -> dict[str, list[tuple[float | None, float | None]]]:
    """Return, for each key of the table that is logged as `main`, each run's latest value in both tables."""
    latest = [(history.latest(main) or {}, history.latest(other) or {}) for history in histories]
    names = dict.fromkeys(name for first, _ in latest for name in first)
    return {name: [(first.get(name), second.get(name)) for first, second in latest] for name in names}


def _action_charts(actions: HeldOutActions) -> list[Chart]:
    stretches = [("demonstrated", each, GREY) for each in actions.demonstrated]
    stretches += [("predicted", each, COLOURS[0]) for each in actions.predicted]
    charts = []
    for index, name in enumerate(actions.names[:_MAX_ACTIONS]):
        lines = [Line(label, each.rows, each.actions[index], colour) for label, each, colour in stretches]
        charts.append(line_chart(name, lines, size=(330, 130)))
    return [chart for chart in charts if chart]
