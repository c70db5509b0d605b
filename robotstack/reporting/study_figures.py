"""This module draws the plots of a study's report from its numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from robotstack.reporting.measurements import ALL, AREA, IN_DOMAIN, SHIFTED, Rows, group_by, select
from robotstack.reporting.pages import figure_uri, new_figure

Plot = tuple[str, str, str | None]
"""A question, a caption, and the picture as a data URI, or None if the study has no numbers for it."""
_COLUMNS = 3
_SCORE_LIMITS = (-0.03, 1.03)
_BARS = "Bars are 95% intervals, given three seeds or more."


class Figures:
    def __init__(self, encoders: Sequence[str]) -> None:
        palette = colormaps["tab10" if len(encoders) <= 10 else "tab20"]
        self._colours = {name: palette(index % palette.N) for index, name in enumerate(encoders)}

    def questions(self, numbers: Rows) -> Iterator[Plot]:
        """Yield a plot for each main question about one variant's numbers."""
        means = select(numbers, "ranks", scope=ALL, statistic="mean")
        yield (
            "Which encoder is best?",
            f"Each encoder's mean score. {_BARS} Further right is better.",
            self._intervals(
                sorted(means, key=lambda row: (AREA, SHIFTED, IN_DOMAIN).index(row.measure)), "measure"
            ),
        )
        yield (
            "Could the lead be chance?",
            f"The leader's score minus each other's, from the same initial states. {_BARS} Further right is "
            "a larger lead, and a bar that crosses zero may be none.",
            self._intervals(_by_rival(select(numbers, "leads"), "leads by"), "scope", even=0),
        )
        yield (
            "A better encoder, or a treatment?",
            f"Each encoder's mean score, plain and treated. {_BARS} Further right is better.",
            self._intervals(select(numbers, "treatments"), "measure"),
        )
        kinds = select(numbers, "shifts", scope=ALL, statistic="Student")
        yield (
            "Which kind of shift costs most?",
            f"The mean score under each kind. {_BARS} Further right is better.",
            self._intervals([row for row in kinds if row.measure != SHIFTED], "measure"),
        )
        yield (
            "How strong a shift does each encoder bear?",
            "The mean score, from no shift at 0 to the paper's at 1, with 95% intervals. Higher is better.",
            self._curves(select(numbers, "strengths"), "measure", "strength", "score"),
        )
        yield (
            "Do more demonstrations help?",
            "The unshifted IQM, or mean of the middle half of the scores. Higher is better.",
            self._curves(select(numbers, "demos"), "scope", "demonstrations", "IQM"),
        )
        yield (
            "Does a probe predict success?",
            "Each encoder's score against each probe. Higher is better, and points on a sloping line "
            "mean that the probe predicts. Squares are ViTs.",
            self._scatter([row for row in select(numbers, "points") if not row.scope.endswith("spearman")]),
        )

    def further(self, numbers: Rows) -> Iterator[Plot]:
        """Yield the plots of rliable and of Burns et al."""
        for scope, own in group_by(select(numbers, "ranks"), "scope").items():
            for measure, ranks in group_by(own, "measure").items():
                yield (
                    f"Does the {measure} order on {scope} tasks depend on the kind of average?",
                    f"{_BARS} Further right is better.",
                    self._intervals(ranks, "statistic"),
                )
        plain = {(row.scope, row.encoder): row.value for row in select(numbers, "shifts", measure=IN_DOMAIN)}
        shifted = select(numbers, "shifts", measure=SHIFTED, statistic="Burns")
        pairs = [replace(row, at=plain[key]) for row in shifted if (key := (row.scope, row.encoder)) in plain]
        yield (
            "How much of its score does each encoder keep under shifts?",
            "Higher is better. Below the line, shifts cost success.",
            self._scatter(pairs, against=IN_DOMAIN),
        )
        yield (
            "How much do more distractors cost?",
            "Means, with Burns's bands of 1.96 standard errors over seeds. Higher is better.",
            self._curves(select(numbers, "distractors", statistic="Burns"), "scope", "distractors", "score"),
        )
        # The leading encoders fill one line of panels, and the table of numbers has every pair.
        leading = list(group_by(select(numbers, "improvement"), "encoder").values())[:_COLUMNS]
        yield (
            "How often does a run of one encoder beat a run of another?",
            "The probability of improvement. Right of the line is better for the encoder in the title.",
            self._intervals(_by_rival([row for own in leading for row in own], "beats"), "scope", even=0.5),
        )
        yield (
            "How many runs reach a given score?",
            "Performance profiles: the fraction of runs above each threshold. Higher is better.",
            self._curves(select(numbers, "profiles"), "measure", "threshold", "fraction of runs"),
        )
        yield (
            "Do other seeds give the same order?",
            "The IQM of two sets of seeds. Further right is better. A change of order is noise.",
            self._intervals(select(numbers, "seed_sets"), "statistic"),
        )
        yield (
            "Would more seeds help?",
            "The leader's intervals against the number of runs. Narrower is better.",
            self._curves(select(numbers, "runs"), "statistic", "runs on each task", ""),
        )

    def _intervals(self, rows: Rows, by: str, even: float | None = None) -> str | None:
        """Draw a point and a bar for each encoder. A line marks `even`, the value at which two are equal."""
        if not rows:
            return None
        first = sorted(next(iter(group_by(rows, by).values())), key=lambda row: row.value or 0)
        order = list(dict.fromkeys(row.label for row in [*first, *rows]))
        figure, panels = _panels(rows, by, 1 + 0.27 * len(order), sharey=True)
        for axes, own in panels.items():
            for row in own:
                place, colour = order.index(row.label), self._colours[row.encoder]
                if row.low is not None and row.high is not None:
                    axes.barh(place, row.high - row.low, 0.6, row.low, color=colour, alpha=0.35)
                axes.plot(row.value or 0, place, "o", color=colour)
            if even is not None:
                axes.axvline(even, color="0.6", linewidth=1)
            if even == 0:  # these are differences of scores, which need only the range that they cover
                axes.use_sticky_edges = False
                axes.margins(x=0.05)
                axes.set(xlabel=f"points, {own[0].measure}")
            else:
                axes.set(xlim=_SCORE_LIMITS)
            axes.xaxis.set_major_formatter(PercentFormatter(1, 0, "" if even == 0 else "%"))
            axes.set_yticks(range(len(order)), order, fontsize=8)
            axes.set(ylim=(-0.6, len(order) - 0.4), axisbelow=True)
            axes.grid(axis="y", color="0.93")
        return figure_uri(figure)

    def _curves(self, rows: Rows, by: str, xlabel: str, ylabel: str) -> str | None:
        if not rows:
            return None
        figure, panels = _panels(rows, by, 2.9)
        for axes, own in panels.items():
            for encoder, curve in group_by(own, "encoder").items():
                x, y, low, high = np.array([(r.at, r.value, r.low, r.high) for r in curve], float).T
                axes.plot(x, y, marker=".", color=self._colours[encoder])
                axes.fill_between(x, low, high, color=self._colours[encoder], alpha=0.15, linewidth=0)
            axes.set(xlabel=xlabel, ylabel=ylabel)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=isinstance(own[0].at, int)))
        return self._with_legend(figure)

    def _scatter(self, rows: Rows, against: str | None = None) -> str | None:
        """Draw scores against a probe's values or, with a diagonal, `against` another score."""
        if not rows:
            return None
        figure, panels = _panels(rows, "scope", 2.7)
        for axes, own in panels.items():
            for row in own:
                marker = "s" if row.note == "ViT" else "o"
                axes.plot(row.at, row.value or 0, marker, color=self._colours[row.encoder])
            axes.set(ylabel=own[0].measure)
            if against:
                axes.plot((0, 1), (0, 1), color="0.7", linewidth=1, zorder=1)
                axes.set(xlabel=against, xlim=_SCORE_LIMITS)
                axes.xaxis.set_major_formatter(PercentFormatter(1))
            else:
                axes.xaxis.set_major_locator(MaxNLocator(2))
        return self._with_legend(figure)

    def _with_legend(self, figure: Figure) -> str:
        """Finish a figure whose vertical axes are scores, and whose colours are encoders."""
        for axes in figure.axes:
            axes.set(ylim=_SCORE_LIMITS)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        handles = [Line2D([], [], marker="o", linestyle="", color=own) for own in self._colours.values()]
        style = {"frameon": False, "fontsize": 8, "ncols": math.ceil(len(handles) / 10)}
        figure.legend(handles, list(self._colours), loc="outside right upper", **style)
        return figure_uri(figure)


def _panels(rows: Rows, by: str, height: float, sharey: bool = False) -> tuple[Figure, dict[Axes, Rows]]:
    """Make a figure with a titled panel for each value of the attribute `by`, and deal out the rows."""
    groups = group_by(rows, by)
    if len(groups) <= (5 if sharey else _COLUMNS):  # panels that share an axis need less room
        columns = len(groups)
    else:
        columns = 2 if len(groups) == 4 else _COLUMNS
    lines = math.ceil(len(groups) / columns)
    figure = new_figure(9.5 if columns > 1 else 5.8, height * lines)
    grid = figure.subplots(lines, columns, squeeze=False, sharey=sharey).ravel()
    for axes in grid[len(groups) :]:
        axes.remove()
    for axes, name in zip(grid, groups, strict=False):
        axes.set_title(name, fontsize=10)
    return figure, dict(zip(grid, groups.values(), strict=False))


def _by_rival(pairs: Rows, verb: str) -> Rows:
    """Give each comparison of two encoders to the second, in a scope that names the first."""
    return [replace(row, scope=f"{row.encoder} {verb}", encoder=row.at) for row in pairs]
