"""This module writes an evaluation's report.html, from what its folder holds."""

from pathlib import Path
from statistics import fmean

import numpy as np

from robotstack.core.registry import METHODS
from robotstack.evaluation.results import Outcomes, Summary, frame_path, read_outcomes
from robotstack.reporting.pages import REPORT_FILE, data_uri, figure_uri, new_figure, write_page
from robotstack.reporting.run_page import learning_curves
from robotstack.sim.shifts import UNSHIFTED

_LEAST_SPREAD = 0.01  # metres, within which a task has only one initial state


def write_report(folder: Path, summary: Summary) -> None:
    write_page(
        folder / REPORT_FILE,
        "evaluation.html",
        summary=summary,
        method_titles={name: method.title for name, method in METHODS.items()},
        start_map=_start_map(read_outcomes(folder)),
        frames={
            name: data_uri(path.read_bytes(), "image/jpeg")
            for name in summary.conditions
            if (path := frame_path(folder, name)).exists()
        },
        videos=[(video, data_uri(video.path(folder).read_bytes(), "video/mp4")) for video in summary.videos],
        curves=learning_curves(Path(summary.policy.run)) if summary.policy else [],
    )


def _start_map(outcomes: Outcomes) -> str | None:
    """Draw how often each initial position failed. Return None with no failure, or only one position."""
    episodes = [
        (condition, outcome.start, not outcome.success)
        for (condition, _), outcome in outcomes.items()
        if outcome.start and outcome.success is not None and not outcome.unstable
    ]
    starts = [start for _, start, _ in episodes]
    if not any(failed for *_, failed in episodes) or np.ptp(starts, 0).max() < _LEAST_SPREAD:
        return None
    panels: dict[str, dict[tuple[float, float], list[bool]]] = {}
    for condition, start, failed in episodes:
        title = "Unshifted" if condition == UNSHIFTED else "Under shifts"
        panels.setdefault(title, {}).setdefault(start, []).append(failed)
    figure = new_figure(1.2 + 3.4 * len(panels), 3.3)
    grid = figure.subplots(1, len(panels), squeeze=False, sharex=True, sharey=True)[0]
    for axes, (title, failures) in zip(grid, panels.items(), strict=True):
        percentages = [100 * fmean(own) for own in failures.values()]
        x, y = 100 * np.array(list(failures)).T
        dots = axes.scatter(x, y, 60, percentages, cmap="Reds", vmin=0, vmax=100, edgecolors="0.3")
        axes.set(title=title, xlabel="x, cm", ylabel="y, cm", aspect="equal")
    figure.colorbar(dots, label="episodes that failed, %")
    return figure_uri(figure)
