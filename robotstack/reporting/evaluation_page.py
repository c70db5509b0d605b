"""An evaluation's report.html."""

import os
import zlib
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from robotstack.core.files import read_jsonl
from robotstack.core.registry import METHODS
from robotstack.policies.runs import METRICS_FILE
from robotstack.reporting.pages import REPORT_FILE, data_uri, figure_uri, new_figure, write_page
from robotstack.sim.shifts import UNSHIFTED

if TYPE_CHECKING:
    from robotstack.evaluation.results import Summary

EPISODES_FILE = "episodes.jsonl"
_LEAST_SPREAD = 0.01  # metres, within which a task has only one start
# Each panel's title, whether its scale is logarithmic, and the label of each metric that it shows.
_PANELS = (
    ("Loss", True, {"loss": "training loss", "l1": "training L1", "validation_l1": "held-out L1"}),
    (
        "Success in rollouts during training",
        False,
        {"selection_rate": "success rate", "exploring_rate": "with noise"},
    ),
    (
        "Return in rollouts during training",
        False,
        {"selection_return": "mean return", "exploring_return": "with noise"},
    ),
)


def file_stem(condition: str) -> str:
    """A condition's name, unless that holds a path."""
    kind, colon, _ = condition.partition(":")
    return f"{kind}_{zlib.crc32(os.fsencode(condition)):08x}" if colon else condition


def frame_path(folder: Path, condition: str) -> Path:
    return folder / "frames" / f"{file_stem(condition)}.jpg"


def write_report(folder: Path, summary: "Summary") -> None:
    write_page(
        folder / REPORT_FILE,
        "evaluation.html",
        summary=summary,
        method_titles={name: method.title for name, method in METHODS.items()},
        start_map=start_map(read_jsonl(folder / EPISODES_FILE)),
        frames={
            name: data_uri(path.read_bytes(), "image/jpeg")
            for name in summary.conditions
            if (path := frame_path(folder, name)).exists()
        },
        videos=[(video, data_uri(video.path(folder).read_bytes(), "video/mp4")) for video in summary.videos],
        curves=learning_curves(read_jsonl(Path(summary.policy.run) / METRICS_FILE))
        if summary.policy
        else None,
    )


def start_map(episodes: list[dict[str, Any]]) -> str | None:
    """A picture of how often each start failed, as a data URI; None with no failure, or only one start."""
    rows = [
        row for row in episodes if row.get("start") and row["success"] is not None and not row["unstable"]
    ]
    if all(row["success"] for row in rows) or np.ptp([row["start"] for row in rows], 0).max() < _LEAST_SPREAD:
        return None
    panels: dict[str, dict[tuple[float, ...], list[bool]]] = {}
    for row in rows:
        title = "Unshifted" if row["condition"] == UNSHIFTED else "Under shifts"
        panels.setdefault(title, {}).setdefault(tuple(row["start"]), []).append(not row["success"])
    figure = new_figure(1.2 + 3.4 * len(panels), 3.3)
    grid = figure.subplots(1, len(panels), squeeze=False, sharex=True, sharey=True)[0]
    for axes, (title, failures) in zip(grid, panels.items(), strict=True):
        shares = [100 * fmean(own) for own in failures.values()]
        x, y = 100 * np.array(list(failures)).T
        dots = axes.scatter(x, y, 60, shares, cmap="Reds", vmin=0, vmax=100, edgecolors="0.3")
        axes.set(title=title, xlabel="x, cm", ylabel="y, cm", aspect="equal")
    figure.colorbar(dots, label="episodes that failed, %")
    return figure_uri(figure)


def learning_curves(metrics: list[dict[str, Any]]) -> str | None:
    """A picture of a run's log, as a data URI; None if there is nothing to draw."""
    logged = {name for row in metrics for name, value in row.items() if value is not None}
    panels = [panel for panel in _PANELS if logged & panel[2].keys()]
    if not panels:
        return None
    figure = new_figure()
    for axes, (title, logarithmic, labels) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for name in (name for name in labels if name in logged):
            points = [(row["step"], row[name]) for row in metrics if row.get(name) is not None]
            axes.plot(*zip(*points, strict=True), label=labels[name], marker="." if len(points) < 40 else "")
        axes.set(title=title, xlabel="step", yscale="log" if logarithmic else "linear")
        axes.legend(frameon=False)
    return figure_uri(figure)
