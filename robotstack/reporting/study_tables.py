"""This module makes the tables of a study's report from its numbers."""

import dataclasses
from collections.abc import Callable, Iterator
from statistics import fmean

from robotstack.reporting.measurements import ALL, AREA, IN_DOMAIN, SHIFTED, Rows, group_by, select
from robotstack.reporting.tables import Cell

Table = list[list[str]]
"""The first row is the header."""
_PUBLISHED = {
    "burns_in_domain": "Burns: unshifted",
    "burns_shifted": "Burns: shifted",
    "burns_jaccard": "Burns: Jaccard",
    "burns_shape_bias": "Burns: shape bias",
    "burns_imagenet": "Burns: ImageNet",
    "imagenet_knn": "ImageNet k-NN",
    "imagenet_linear": "ImageNet linear",
}
# These say which way a probe's measure is better. Baselines and shape bias have no better side.
_LOWER_IS_BETTER = ("loss",)
_HIGHER_IS_BETTER = ("accuracy", "diagonal", "heads_averaged", "best_head", "pearson", "spearman")


def _pivot(numbers: Rows, down: str, across: str, cell: Callable[[Rows], str]) -> Table:
    """Arrange numbers by two of their attributes. `cell` gives the text for those that share both."""
    columns = list(group_by(numbers, across))
    table = [["", *map(str, columns)]]
    for name, own in group_by(numbers, down).items():
        found = group_by(own, across)
        table.append([name, *(cell(found[column]) if column in found else "" for column in columns)])
    return table if numbers else []


def _with_interval(found: Rows) -> str:
    """Write a score as a percentage, and a gain in points."""
    row = found[0]
    form = "{:+.0f}" if row.table in ("gains", "differences") else "{:.0f}%"
    value, low, high = (form.format(100 * (number or 0)) for number in (row.value, row.low, row.high))
    return value if row.low is None else f"{value} ({low} to {high})"


def _over_seeds(found: Rows) -> str:
    values = [row.value for row in found if row.value is not None]
    if len(values) < len(found):
        return f"incomplete ({len(values)} of {len(found)})"
    return f"{fmean(values):.0%}"


def score_tables(numbers: Rows) -> Iterator[tuple[str, Table, bool]]:
    """Yield each table's caption and content, and whether it starts folded."""
    for measure, own in group_by(select(numbers, "ranks", scope=ALL), "measure").items():
        yield f"Scores, {measure}", _pivot(own, "encoder", "statistic", _with_interval), True
    for measure, own in group_by(select(numbers, "differences"), "measure").items():
        caption = f"Points by which each row leads each column, {measure}"
        yield caption, _pivot(own, "encoder", "at", _with_interval), True
    gains = [row for row in select(numbers, "gains") if row.at == row.encoder]
    for measure, own in group_by(gains, "measure").items():
        table = _pivot(own, "encoder", "statistic", _with_interval)
        yield f"Points gained by each treatment, {measure}", table, False
    if left := [[row.encoder, row.at, f"{row.count} ({row.value:.0%})"] for row in select(numbers, "race")]:
        yield "Encoders eliminated early", [["", "Beaten by", "Episodes in each condition"], *left], False
    kinds = select(numbers, "shifts", scope=ALL, statistic="Student")
    table = _pivot(kinds, "encoder", "measure", _with_interval)
    yield "Means by kind of shift, with Student's intervals", table, True
    yield (
        "Areas by kind of shift",
        _pivot(select(numbers, "areas"), "encoder", "measure", _with_interval),
        True,
    )
    unstable = select(numbers, "unstable")
    table = _pivot(unstable, "scope", "encoder", lambda own: f"{sum(row.value or 0 for row in own):.0f}")
    yield "Episodes whose physics went unstable, which no score counts", table, False
    yield "Correlations with success", correlation_table(numbers), True
    for task, own in group_by(select(numbers, "cells"), "scope").items():
        incomplete = any(row.value is None for row in own)
        yield f"{task}: the mean of the seeds", _pivot(own, "measure", "encoder", _over_seeds), not incomplete


def learner_table(means: Rows) -> Table:
    return _pivot(means, "encoder", "variant", _with_interval)


def table_cells(numbers: Rows) -> Iterator[Cell]:
    """Yield what the CSV and LaTeX tables hold: means over all tasks, their differences, and the probes."""
    several = len(group_by(select(numbers, "ranks"), "variant")) > 1
    means = select(numbers, "ranks", scope=ALL, statistic="mean")
    kinds = select(numbers, "shifts", scope=ALL, statistic="Student")
    kinds = [row for row in kinds if row.measure not in (IN_DOMAIN, SHIFTED)]
    areas = [dataclasses.replace(row, measure=f"{row.measure} {AREA}") for row in select(numbers, "areas")]
    tests = {
        (row.variant, row.measure, row.encoder, row.at): row.value for row in select(numbers, "pair_tests")
    }
    for row in (*means, *kinds, *areas, *select(numbers, "differences")):
        measure = (row.variant, row.measure) if several else (row.measure,)
        p = tests.get((row.variant, row.measure, row.encoder, row.at))
        yield Cell(row.encoder, measure, row.value, row.interval, row.count, against=row.at or "", p_value=p)
    for row in select(numbers, "held_out"):
        yield Cell(
            row.encoder, (row.variant, row.scope, row.measure), row.value, row.interval, row.count, False
        )
    for probe, rows in group_by(select(numbers, "probes"), "variant").items():
        for encoder, own in group_by(rows, "encoder").items():
            if all(row.note != "incomplete" for row in own):
                for name, found in group_by([row for row in own if row.measure], "measure").items():
                    yield Cell(encoder, (probe, name), fmean(row.value or 0 for row in found), is_rate=False)


def correlation_table(numbers: Rows) -> Table:
    def cell(found: Rows) -> str:
        fit = {row.statistic: row.value or 0.0 for row in found}
        return "r {pearson:.2f}, R² {r2:.2f}, rho {spearman:.2f} (n = {n})".format(**fit, n=found[0].count)

    return _pivot(select(numbers, "correlations"), "scope", "encoder", cell)


def probe_table(numbers: Rows) -> Table:
    def heading(measure: str) -> str:
        if measure in _HIGHER_IS_BETTER:
            return f"{measure} ↑"
        return f"{measure} ↓" if measure in _LOWER_IS_BETTER else measure

    def cell(found: Rows) -> str:
        if found[0].measure:
            return f"{fmean(row.value or 0 for row in found):.3g}"
        return " ".join(dict.fromkeys(row.note for row in found))  # why there is no measure

    header, *rows = _pivot(numbers, "encoder", "measure", cell)
    return [list(map(heading, header)), *rows]


def published_table(numbers: Rows) -> Table:
    theirs = [
        dataclasses.replace(row, measure=f"{label} (published)")
        for measure, label in _PUBLISHED.items()
        for row in select(numbers, "published", measure=measure)
    ]
    ours = [
        dataclasses.replace(row, measure=f"{row.variant}: {row.measure} (ours)")
        for row in select(numbers, "ranks", scope=ALL, statistic="mean")
    ]
    return _pivot(ours + theirs, "encoder", "measure", lambda own: f"{own[0].value:.1%}") if theirs else []
