"""A study's report.html, numbers.csv and numbers.json."""

import csv
import dataclasses
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib

from robotstack.core.files import write_json, write_text
from robotstack.evaluation.aggregates import MIN_RUNS
from robotstack.evaluation.results import REPORT_FILE
from robotstack.reporting.pages import data_uri, write_page
from robotstack.studies.answers import answers, rows
from robotstack.studies.figures import Figures
from robotstack.studies.jobs import FORMAT_VERSION, StudyFolder
from robotstack.studies.numbers import ALL, Number, all_numbers
from robotstack.studies.results import Results, grouped

Table = list[list[str]]
"""The first row is the header."""
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PUBLISHED = {
    "burns_in_domain": "Burns: unshifted",
    "burns_shifted": "Burns: shifted",
    "burns_jaccard": "Burns: Jaccard",
    "burns_shape_bias": "Burns: shape bias",
    "burns_imagenet": "Burns: ImageNet",
    "imagenet_knn": "ImageNet k-NN",
    "imagenet_linear": "ImageNet linear",
}


def write_study_report(folder: str | Path) -> list[str]:
    """Returns the answers with which the page opens."""
    results = Results(StudyFolder(Path(folder).expanduser()))
    outline, path, numbers = results.outline, results.folder.path, all_numbers(results)
    found, plain = answers(numbers, outline.encoders), [dataclasses.asdict(row) for row in numbers]
    write_json(path / "numbers.json", "numbers", FORMAT_VERSION, {"answers": found, "numbers": plain})
    write_text(path / "numbers.csv", _csv(plain))
    figures, variants = Figures(outline.encoders), grouped(numbers, "variant")
    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        sections = [
            (name, list(figures.of_variant(variants[name])), list(_tables(variants[name])))
            for name in grouped(rows(numbers, "cells"), "variant")
        ]
    write_page(
        path / REPORT_FILE,
        "study.html",
        outline=outline,
        answers=found,
        seeds=len({entry.seed for entry in outline.policies}),
        fewest_seeds=MIN_RUNS,
        finished=len(results.by_job),
        failures=results.failures(),
        sections=sections,
        probes=[
            (name, _probe_table(own), _probe_pictures(results, name))
            for name, own in grouped(rows(numbers, "probes"), "variant").items()
        ],
        published=_published_table(numbers),
        published_fits=_fits(rows(numbers, "correlations", variant="published")),
        unevaluated=[
            entry for entry in outline.policies if not entry.evaluations and entry.job in results.by_job
        ],
    )
    return found


def _csv(plain: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(field.name for field in dataclasses.fields(Number))
    writer.writerows(map(cell, row.values()) for row in plain)
    return text.getvalue()


def _pivot(numbers: Sequence[Number], down: str, across: str, cell: Callable[[list[Number]], str]) -> Table:
    columns = list(grouped(numbers, across))
    table = [["", *map(str, columns)]]
    for name, own in grouped(numbers, down).items():
        found = grouped(own, across)
        table.append([name, *(cell(found[column]) if column in found else "" for column in columns)])
    return table if numbers else []


def _with_interval(found: list[Number]) -> str:
    row = found[0]
    if row.low is None or row.high is None:
        return f"{row.value:.0%}"
    return f"{row.value:.0%} ({max(row.low, 0):.0%} to {min(row.high, 1):.0%})"


def _over_seeds(found: list[Number]) -> str:
    values = [row.value for row in found if row.value is not None]
    return (
        f"{fmean(values):.0%}" if len(values) == len(found) else f"incomplete ({len(values)} of {len(found)})"
    )


def _tables(numbers: Sequence[Number]) -> Iterator[tuple[str, Table, bool]]:
    """Each one's caption and content, and whether it starts folded."""
    for measure, own in grouped(rows(numbers, "ranks", scope=ALL), "measure").items():
        yield f"Scores, {measure}", _pivot(own, "encoder", "statistic", _with_interval), False
    by_shift = rows(numbers, "shifts", scope=ALL, statistic="Student")
    yield (
        "Means by kind of shift, with Student's intervals",
        _pivot(by_shift, "encoder", "measure", _with_interval),
        False,
    )
    yield "Correlations with success", _fits(rows(numbers, "correlations")), False
    for task, own in grouped(rows(numbers, "cells"), "scope").items():
        incomplete = any(row.value is None for row in own)
        yield f"{task}: the mean of the seeds", _pivot(own, "measure", "encoder", _over_seeds), not incomplete


def _fits(numbers: Sequence[Number]) -> Table:
    def cell(found: list[Number]) -> str:
        values = {row.statistic: row.value or 0.0 for row in found}
        return (
            "r {pearson:.2f}, R² {r2:.2f}, rho {spearman:.2f}".format(**values) + f" (n = {found[0].count})"
        )

    return _pivot(numbers, "scope", "encoder", cell)


def _probe_table(numbers: Sequence[Number]) -> Table:
    measures = [name for name in grouped(numbers, "measure") if name]
    table = [["", *measures, ""]]
    for encoder, own in grouped(numbers, "encoder").items():
        found, notes = grouped(own, "measure"), " ".join(dict.fromkeys(row.note for row in own if row.note))
        means = (
            f"{fmean(row.value or 0 for row in found[name]):.3g}" if name in found else ""
            for name in measures
        )
        table.append([encoder, *means, notes])
    return table


def _probe_pictures(results: Results, name: str) -> list[tuple[str, str]]:
    """Of the probe's first data only, which keeps the page small."""
    entries = [entry for entry in results.outline.probes if entry.name == name]
    paths = {
        f"{entry.encoder} on {entry.source}": results.folder.place("probes", entry.job).with_suffix(".png")
        for entry in entries
        if entry.source == entries[0].source
    }
    pictures = {path.read_bytes(): caption for caption, path in paths.items() if path.exists()}
    alike = len(pictures) == 1 and sum(path.exists() for path in paths.values()) > 1
    return [
        (entries[0].source if alike else caption, data_uri(png, "image/png"))
        for png, caption in pictures.items()
    ]


def _published_table(numbers: Sequence[Number]) -> Table:
    theirs = [
        dataclasses.replace(row, measure=f"{label} (published)")
        for measure, label in _PUBLISHED.items()
        for row in rows(numbers, "published", measure=measure)
    ]
    ours = [
        dataclasses.replace(row, measure=f"{row.variant}: {row.measure} (ours)")
        for row in rows(numbers, "ranks", scope=ALL, statistic="mean")
    ]
    return (
        _pivot(ours + theirs, "encoder", "measure", lambda found: f"{found[0].value:.1%}") if theirs else []
    )
