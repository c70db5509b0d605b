"""This module explains failures, for an evaluation and a trial alike: by stage, by alarm and by start."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median

import numpy as np

from robotstack.core.loop import Outcome
from robotstack.evaluation.episodes import STRICTLY, WHOLE_TASK, Point
from robotstack.evaluation.starts import Coverage
from robotstack.reporting.pages import figure_uri, new_figure

_LEAST_SPREAD = 0.01  # metres, within which a task has only one initial state
_TITLE = 26  # characters that fit over a panel
_FEWEST = 3  # failures, and successes, whose distances are worth comparing
_SIGNIFICANT = NormalDist().inv_cdf(0.95)


@dataclass(frozen=True)
class Case:
    """This is one scored rollout, as a report shows it."""

    name: str
    stage: str | None
    """The stage that it did not pass, or None for a success."""
    start: Point | None = None
    alarm: tuple[float, str] | None = None
    """The seconds at which the first alarm came, and its reason."""
    task: str | None = None
    video: str | None = None
    """What the page's video element plays."""
    beside: str | None = None
    """The demonstration that the video shows on its right."""


def first_alarm(outcome: Outcome) -> tuple[int, str] | None:
    """Return the step and the reason of the earliest alarm, whether the monitor's or a camera's."""
    alarms = [(each.step, each.reason) for each in outcome.monitor.alarms] if outcome.monitor else []
    if outcome.alarms and outcome.alarm_step is not None:
        alarms.append((outcome.alarm_step, outcome.alarms[0]))
    return min(alarms, default=None)


def timed_alarm(outcome: Outcome, rate_hz: float | None) -> tuple[float, str] | None:
    return (alarm[0] / rate_hz, alarm[1]) if rate_hz and (alarm := first_alarm(outcome)) else None


def by_stage(cases: Sequence[Case]) -> dict[str, list[Case]]:
    """Return the failures by their stage, the commonest first."""
    stages = Counter(case.stage for case in cases if case.stage)
    return {stage: [case for case in cases if case.stage == stage] for stage, _ in stages.most_common()}


def diagnose(cases: Sequence[Case], coverage: Coverage) -> tuple[str, bool | None]:
    """Say at which stage, and where, these rollouts failed. At least one must have.

    Also return whether the failures began farther from the demonstrations than the successes did, by Mann and
    Whitney's one-sided test, or None if there are too few to tell.
    """
    failures = by_stage(cases)
    stage, most = next(iter(failures.items()))
    count = sum(map(len, failures.values()))
    text = f"{count} of {len(cases)} failed"
    if len(failures) > 1:
        text += f', {len(most)} of them at "{stage}".'
    else:
        text += "." if stage == WHOLE_TASK else f', at "{stage}".'
    if any(name.endswith(STRICTLY) for name in failures):
        text += " Failures by the strict rule count too."
    gaps = [(case.stage, found[1]) for case in cases if (found := coverage.nearest(case.start, case.task))]
    failed, passed = ([gap for stage, gap in gaps if bool(stage) is side] for side in (True, False))
    if min(len(failed), len(passed)) < _FEWEST or not _spread_out(cases):
        return text, None
    share = fmean((one > other) + (one == other) / 2 for one in failed for other in passed)
    farther = (share - 0.5) / math.sqrt((len(gaps) + 1) / (12 * len(failed) * len(passed))) > _SIGNIFICANT
    distances = [coverage.in_words(median(own)) for own in (failed, passed)]
    text += " Failures began a median of {} from the nearest demonstration, and successes {}".format(
        *distances
    )
    return text + (", so it fails where it has none." if farther else ", which may be chance."), farther


def _spread_out(cases: Sequence[Case]) -> bool:
    starts = [case.start for case in cases if case.start]
    return bool(starts) and np.ptp(starts, 0).max() >= _LEAST_SPREAD


def start_map(
    panels: Mapping[str, tuple[Sequence[Case], Coverage]], background: np.ndarray | None = None
) -> str | None:
    """Draw how often each start failed, among the demonstrations' starts, in a panel for each title.

    Pixels are drawn over `background`, a camera's frame. There is no map without a failure and a spread.
    """
    everything = [case for cases, _ in panels.values() for case in cases]
    if not (any(case.stage and case.start for case in everything) and _spread_out(everything)):
        return None
    columns, scale = min(len(panels), 3), 100 if background is None else 1
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(1.2 + 3.4 * columns, 0.3 + 3.3 * rows)
    grid = figure.subplots(rows, columns, squeeze=False, sharex=True, sharey=True).ravel()
    for axes, (title, (cases, coverage)) in zip(grid, panels.items(), strict=False):
        failures: dict[Point, list[bool]] = {}
        for case in cases:
            if case.start:
                failures.setdefault(case.start, []).append(case.stage is not None)
        shares = [100 * fmean(own) for own in failures.values()]
        x, y = scale * np.reshape(list(failures), (-1, 2)).T
        dots = axes.scatter(
            x, y, 60, shares, cmap="Reds", vmin=0, vmax=100, edgecolors="0.3", label="rollout"
        )
        x, y = scale * np.reshape(list(coverage.starts.values()), (-1, 2)).T
        axes.scatter(x, y, 40, "#2f8fe0", marker="+", label="demonstration" if len(x) else None)
        axes.set_title(title if len(title) <= _TITLE else f"…{title[-_TITLE:]}", parse_math=False)
        unit = "cm" if background is None else "pixels"
        axes.set(xlabel=f"x, {unit}", ylabel=f"y, {unit}", aspect="equal")
    if background is not None:
        grid[0].margins(0.4)
        view = {"xlim": grid[0].get_xlim(), "ylim": grid[0].get_ylim()[::-1]}
        for axes in grid:
            axes.imshow(background, alpha=0.6, zorder=0)
            axes.set(**view)
    for axes in grid[len(panels) :]:
        axes.remove()
    figure.colorbar(dots, ax=figure.axes, label="rollouts that failed, %")
    legend = figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    legend.set_frame_on(False)
    return figure_uri(figure)
