"""The pictures of a study's report, drawn from its numbers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from robotstack.reporting.measurements import ALL, IN_DOMAIN, SHIFTED, Measurement, group_by, select
from robotstack.reporting.pages import figure_uri, new_figure

Rows = Sequence[Measurement]
_COLUMNS = 3
_SHARE = (-0.03, 1.03)
_DETAILS = ("r2_light", "r2_colour", "r2_clutter", "spearman")  # these are left to the tables


class Figures:
    def __init__(self, encoders: Sequence[str]) -> None:
        palette = colormaps["tab10" if len(encoders) <= 10 else "tab20"]
        self._colours = {name: palette(index % palette.N) for index, name in enumerate(encoders)}

    def of_variant(self, numbers: Rows) -> Iterator[tuple[str, str]]:
        """A caption and a data URI for each picture that these numbers allow."""
        for scope, own in group_by(select(numbers, "ranks"), "scope").items():
            for measure, ranks in group_by(own, "measure").items():
                yield f"Scores, {measure}, on {scope} tasks.", self._ranks(group_by(ranks, "statistic"))
        by_shift = select(numbers, "shifts", statistic="Burns")
        pictures: list[tuple[Rows, str, Callable[[Rows], str]]] = [
            (
                select(numbers, "demos"),
                "IQM against the number of demonstrations.",
                lambda own: self._curves(group_by(own, "scope"), "demonstrations", "IQM"),
            ),
            (by_shift, "Shifted against unshifted. Below the line, a shift costs success.", self._against),
            (
                select(by_shift, "shifts", scope=ALL),
                "Means by kind of shift, with Burns's bars of 1.96 standard errors over seeds.",
                lambda own: self._ranks(group_by(own, "measure")),
            ),
            (
                select(numbers, "distractors", statistic="Burns"),
                "Means by the number of distractors, with Burns's bars.",
                lambda own: self._curves(group_by(own, "scope"), "distractors", "score"),
            ),
            (
                select(numbers, "improvement"),
                "Probability of improvement: the chance that a run of the first beats one of the second.",
                self._improvement,
            ),
            (
                select(numbers, "profiles"),
                "Performance profiles: the share of runs that score above each threshold.",
                lambda own: self._curves(group_by(own, "measure"), "threshold", "share of runs"),
            ),
            (
                select(numbers, "seed_sets"),
                "The IQM of two sets of seeds. A ranking that differs between them is noise.",
                lambda own: self._ranks(group_by(own, "statistic")),
            ),
            (
                select(numbers, "runs"),
                "The leader's intervals against the number of runs.",
                lambda own: self._curves(group_by(own, "statistic"), "runs on each task", ""),
            ),
            (
                [row for row in select(numbers, "points") if not row.scope.endswith(_DETAILS)],
                "Success against each probe. Squares are ViTs.",
                self._points,
            ),
        ]
        yield from ((caption, draw(own)) for own, caption, draw in pictures if own)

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


def _mark(axes: Axes, row: Measurement, place: int, colour: Any) -> None:
    if row.low is not None and row.high is not None:
        axes.barh(place, row.high - row.low, 0.6, row.low, color=colour, alpha=0.35)
    axes.plot(row.value or 0, place, "o", color=colour)


def _label_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlim=_SHARE, ylim=(-0.6, len(names) - 0.4))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="0.93")
    axes.set_axisbelow(True)
