"""This module writes the page of `data generate`: the yield, and maps of where generation fails."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.reporting.charts import COLOURS
from robotstack.reporting.pages import REPORT_FILE, figure_uri, new_figure, write_page

Rows = Sequence[Mapping[str, Any]]
_KINDS = (
    ("first attempt", "o", COLOURS[0]),
    ("a later attempt", "^", COLOURS[1]),
    ("never", "x", COLOURS[3]),
)
_TURNED, _BINS = 5.0, 9  # degrees over which starts must spread to be charted by their turn, in so many bars


def write_generation_page(folder: Path, task: str, sources: Rows, rows: Rows) -> None:
    """`rows` are the log's. A source has a name, its steps in words, its places, `used` and `margin`."""
    attempts = [each for row in rows for each in row["attempts"]]
    tried = Counter(each["source"] for each in attempts)
    kept = Counter(each["source"] for each in attempts if not each["failure"])
    kinds = np.array([2 if row["attempts"][-1]["failure"] else len(row["attempts"]) > 1 for row in rows], int)
    write_page(
        folder / REPORT_FILE,
        "generation.html",
        task=task,
        sources=sources,
        tried=tried,
        kept=kept,
        starts=len(rows),
        failures=Counter(each["failure"] for each in attempts if each["failure"]).most_common(),
        maps={name: _map(name, sources, rows, kinds) for name in rows[0]["places"]},
    )


def _map(name: str, sources: Rows, rows: Rows, kinds: np.ndarray) -> str:
    """`kinds` says, for each start, which of `_KINDS` succeeded."""
    x, y, turns = np.transpose([row["places"][name] for row in rows])
    turned = np.ptp(turns) > _TURNED
    figure = new_figure(9, 3.5)
    table, *others = figure.subplots(1, 1 + turned, squeeze=False)[0]
    for kind, (label, marker, colour) in enumerate(_KINDS):
        own = kinds == kind
        table.scatter(x[own], y[own], 14 + 12 * kind, colour, marker=marker, label=f"{label} ({own.sum()})")
    shown = [each["places"][name][:2] for each in sources if name in each["places"]]
    table.scatter(*np.reshape(shown, (-1, 2)).T, 130, "black", marker="*", label="a source")
    table.set(xlabel="x (m)", ylabel="y (m)", aspect="equal", adjustable="datalim")
    figure.legend(loc="outside upper left", ncols=4, frameon=False)
    for bars in others:
        by_kind, colours = [turns[kinds == kind] for kind in range(3)], [each[2] for each in _KINDS]
        bars.hist(by_kind, _BINS, stacked=True, color=colours, rwidth=0.9)
        bars.set(xlabel="turn (degrees)", ylabel="starts")
    return figure_uri(figure)
