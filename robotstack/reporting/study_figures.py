"""The pictures of a study's report, drawn from its numbers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from robotstack.reporting.measurements import (
    ALL,
    IN_DOMAIN,
    SHIFTED,
    UNTREATED,
    Measurement,
    group_by,
    select,
)
from robotstack.reporting.pages import figure_uri, new_figure

Rows = Sequence[Measurement]
_COLUMNS = 3
_SHARE = (-0.03, 1.03)
_DETAILS = ("r2_light", "r2_colour", "r2_clutter", "spearman")  # these are left to the tables
_BARS = "Bars are 95% intervals, given three seeds or more."
_MARKERS = "oDs^"  # of the plain policies, and then of each treatment


class Plot(NamedTuple):
    question: str
    caption: str
    source: str
    """A data URI."""


def _drawn(*plots: tuple[str, str, Rows, Callable[[Rows], str]]) -> Iterator[Plot]:
    """Those that have any numbers."""
    return (Plot(question, caption, draw(own)) for question, caption, own, draw in plots if own)


class Figures:
    def __init__(self, encoders: Sequence[str]) -> None:
        palette = colormaps["tab10" if len(encoders) <= 10 else "tab20"]
        self._colours = {name: palette(index % palette.N) for index, name in enumerate(encoders)}

    def questions(self, numbers: Rows) -> Iterator[Plot]:
        """One plot for each question that a variant's numbers answer."""
        means = select(numbers, "ranks", scope=ALL, statistic="mean")
        kinds = select(numbers, "shifts", scope=ALL, statistic="Student")
        yield from _drawn(
            (
                "Which encoder is best?",
                f"Each encoder's mean score. {_BARS} Further right is better.",
                sorted(means, key=lambda row: row.measure != SHIFTED),
                lambda own: self._ranks(group_by(own, "measure")),
            ),
            (
                "Could the lead be chance?",
                f"The leader's score minus each other's, on the same starts. {_BARS} Further right is a "
                "larger lead, and a bar that crosses zero may be none.",
                select(numbers, "leads"),
                self._leads,
            ),
            (
                "A better encoder, or a treatment?",
                f"Each encoder's mean score, plain and treated. {_BARS} Further right is better.",
                select(numbers, "treatments"),
                self._treatments,
            ),
            (
                "Which kind of shift costs most?",
                f"The mean score under each kind. {_BARS} Further right is better.",
                [row for row in kinds if row.measure != SHIFTED],
                lambda own: self._ranks(group_by(own, "measure")),
            ),
            (
                "Do more demonstrations help?",
                "The unshifted IQM, or mean of the middle half of the scores. Higher is better.",
                select(numbers, "demos"),
                lambda own: self._curves(group_by(own, "scope"), "demonstrations", "IQM"),
            ),
            (
                "Does a probe predict success?",
                "Each encoder's score against each probe. Higher is better, and points on a sloping line "
                "mean that the probe predicts. Squares are ViTs.",
                [row for row in select(numbers, "points") if not row.scope.endswith(_DETAILS)],
                self._points,
            ),
        )

    def further(self, numbers: Rows) -> Iterator[Plot]:
        """The views of rliable and of Burns et al."""
        for scope, own in group_by(select(numbers, "ranks"), "scope").items():
            for measure, ranks in group_by(own, "measure").items():
                yield Plot(
                    f"Does the {measure} order on {scope} tasks depend on the kind of average?",
                    f"{_BARS} Further right is better.",
                    self._ranks(group_by(ranks, "statistic")),
                )
        yield from _drawn(
            (
                "How much of its score does each encoder keep under shifts?",
                "Higher is better. Below the line, shifts cost success.",
                select(numbers, "shifts", statistic="Burns"),
                self._against,
            ),
            (
                "How much do more distractors cost?",
                "Means, with Burns's bands of 1.96 standard errors over seeds. Higher is better.",
                select(numbers, "distractors", statistic="Burns"),
                lambda own: self._curves(group_by(own, "scope"), "distractors", "score"),
            ),
            (
                "How often does a run of one encoder beat a run of another?",
                "The probability of improvement. Right of the line is better for the encoder in the title.",
                select(numbers, "improvement"),
                self._improvement,
            ),
            (
                "How many runs reach a given score?",
                "Performance profiles: the share of runs above each threshold. Higher is better.",
                select(numbers, "profiles"),
                lambda own: self._curves(group_by(own, "measure"), "threshold", "share of runs"),
            ),
            (
                "Do other seeds give the same order?",
                "The IQM of two sets of seeds. Further right is better. A change of order is noise.",
                select(numbers, "seed_sets"),
                lambda own: self._ranks(group_by(own, "statistic")),
            ),
            (
                "Would more seeds help?",
                "The leader's intervals against the number of runs. Narrower is better.",
                select(numbers, "runs"),
                lambda own: self._curves(group_by(own, "statistic"), "runs on each task", ""),
            ),
        )

    def _panels(self, titles: Iterable[str], height: float = 2.9, **shared: Any) -> tuple[Figure, list[Axes]]:
        names = list(titles)
        widest = 5 if shared else _COLUMNS  # panels that share an axis need less room
        if len(names) <= widest:
            columns = len(names)
        elif len(names) == 4:
            columns = 2
        else:
            columns = _COLUMNS
        lines = -(-len(names) // columns)
        figure = new_figure(9.5 if columns > 1 else 5.8, height * lines)
        grid = figure.subplots(lines, columns, squeeze=False, **shared).ravel()
        for axes in grid[len(names) :]:
            axes.remove()
        for axes, name in zip(grid, names, strict=False):
            axes.set_title(name, fontsize=10)
        return figure, list(grid[: len(names)])

    def _ranks(self, panels: dict[str, list[Measurement]]) -> str:
        first = sorted(next(iter(panels.values())), key=lambda row: row.value or 0)
        order = list(dict.fromkeys(row.encoder for own in [first, *panels.values()] for row in own))
        figure, grid = self._panels(panels, 0.9 + 0.27 * len(order), sharey=True)
        for axes, own in zip(grid, panels.values(), strict=True):
            for row in own:
                _mark(axes, row, order.index(row.encoder), self._colours[row.encoder])
            _label_rows(axes, order)
        return figure_uri(figure)

    def _leads(self, numbers: Rows) -> str:
        figure, (axes,) = self._panels([f"{numbers[0].encoder} leads by"], 1.2 + 0.27 * len(numbers))
        axes.axvline(0, color="0.5", linewidth=1)
        for place, row in enumerate(reversed(numbers)):
            _mark(axes, row, place, self._colours[row.at])
        reach = axes.get_xlim()
        _label_rows(axes, [row.at for row in reversed(numbers)])
        axes.set(
            xlim=(max(-1, reach[0]) - 0.03, min(1, reach[1]) + 0.03), xlabel=f"points, {numbers[0].measure}"
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0, ""))
        return figure_uri(figure)

    def _treatments(self, numbers: Rows) -> str:
        panels, treatments = group_by(numbers, "measure"), list(group_by(numbers, "statistic"))
        rows = [(name, row.statistic) for name, own in group_by(numbers, "encoder").items() for row in own]
        order = list(dict.fromkeys(rows))[::-1]
        figure, grid = self._panels(panels, 0.9 + 0.27 * len(order), sharey=True)
        for axes, own in zip(grid, panels.values(), strict=True):
            for row in own:
                marker = _MARKERS[treatments.index(row.statistic)]
                _mark(
                    axes, row, order.index((row.encoder, row.statistic)), self._colours[row.encoder], marker
                )
            _label_rows(axes, [name if how == UNTREATED else f"{name}, {how}" for name, how in order])
        return figure_uri(figure)

    def _improvement(self, numbers: Rows) -> str:
        """For the three leading encoders. The table of numbers has every pair."""
        panels = dict(list(group_by(numbers, "encoder").items())[:_COLUMNS])
        figure, grid = self._panels((f"{name} beats" for name in panels), 1 + 0.27 * len(self._colours))
        for axes, own in zip(grid, panels.values(), strict=True):
            axes.axvline(0.5, color="0.7", linewidth=1)
            for place, row in enumerate(own):
                _mark(axes, row, place, self._colours[row.at])
            _label_rows(axes, [row.at for row in own])
        return figure_uri(figure)

    def _curves(self, panels: dict[str, list[Measurement]], across: str, up: str) -> str:
        figure, grid = self._panels(panels)
        for axes, own in zip(grid, panels.values(), strict=True):
            for encoder, curve in group_by(own, "encoder").items():
                x, y, low, high = np.array([(r.at, r.value, r.low, r.high) for r in curve], float).T
                axes.plot(x, y, marker=".", color=self._colours[encoder])
                axes.fill_between(x, low, high, color=self._colours[encoder], alpha=0.15, linewidth=0)
            axes.set(xlabel=across, ylabel=up, ylim=_SHARE)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=isinstance(own[0].at, int)))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return self._with_legend(figure)

    def _against(self, numbers: Rows) -> str:
        panels = group_by(numbers, "scope")
        figure, grid = self._panels(panels)
        for axes, own in zip(grid, panels.values(), strict=True):
            plain = {row.encoder: row.value for row in own if row.measure == IN_DOMAIN}
            axes.plot((0, 1), (0, 1), color="0.7", linewidth=1)
            for row in (row for row in own if row.measure == SHIFTED and row.encoder in plain):
                axes.plot(plain[row.encoder] or 0, row.value or 0, "o", color=self._colours[row.encoder])
            axes.set(xlabel=IN_DOMAIN, ylabel=SHIFTED, xlim=_SHARE, ylim=_SHARE)
            for axis in axes.xaxis, axes.yaxis:
                axis.set_major_formatter(PercentFormatter(1))
        return self._with_legend(figure)

    def _points(self, numbers: Rows) -> str:
        panels = group_by(numbers, "scope")
        figure, grid = self._panels(panels, 2.5)
        for axes, own in zip(grid, panels.values(), strict=True):
            for row in own:
                axes.plot(
                    row.at,
                    row.value or 0,
                    "s" if row.note == "ViT" else "o",
                    color=self._colours[row.encoder],
                )
            axes.set(ylabel=own[0].measure, ylim=_SHARE)
            axes.xaxis.set_major_locator(MaxNLocator(2))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return self._with_legend(figure)

    def _with_legend(self, figure: Figure) -> str:
        handles = [
            Line2D([], [], marker="o", linestyle="", color=colour) for colour in self._colours.values()
        ]
        columns = -(-len(handles) // 10)
        figure.legend(
            handles, list(self._colours), loc="outside right upper", frameon=False, fontsize=8, ncols=columns
        )
        return figure_uri(figure)


def _mark(axes: Axes, row: Measurement, place: int, colour: Any, marker: str = "o") -> None:
    if row.low is not None and row.high is not None:
        axes.barh(place, row.high - row.low, 0.6, row.low, color=colour, alpha=0.35)
    axes.plot(row.value or 0, place, marker, color=colour)


def _label_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlim=_SHARE, ylim=(-0.6, len(names) - 0.4))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="0.93")
    axes.set_axisbelow(True)
