"""A study's report.html, from its stored results and the table of their numbers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import matplotlib

from robotstack.reporting.measurements import ALL, Measurement, group_by, select
from robotstack.reporting.pages import REPORT_FILE, data_uri, write_page
from robotstack.reporting.study_figures import Figures

if TYPE_CHECKING:
    from robotstack.studies.results import StudyScores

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
_DIRECTIONS = {
    **dict.fromkeys(
        ("r2", "r2_changed", "r2_light", "r2_colour", "r2_clutter", "accuracy", "diagonal"), " ↑"
    ),
    **dict.fromkeys(("heads_averaged", "best_head", "pearson", "spearman"), " ↑"),
    **dict.fromkeys(("drift", "loss"), " ↓"),
}
"""Whether more of a probe's measure is better. Baselines and shape bias have no better side."""


def write_study_page(
    results: "StudyScores", numbers: Sequence[Measurement], conclusions: Sequence[str], fewest_seeds: int
) -> None:
    """`fewest_seeds` is how many an interval needs."""
    manifest = results.manifest
    figures, variants = Figures(manifest.encoders), group_by(numbers, "variant")
    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        treated = {entry.variant for entry in manifest.policies if entry.treatment}
        sections = [  # a treated variant's plot is the one beside its plain policies
            (
                name,
                [] if name in treated else list(figures.questions(variants[name])),
                [] if name in treated else list(figures.further(variants[name])),
                list(_tables(variants[name])),
            )
            for name in group_by(select(numbers, "cells"), "variant")
        ]
    write_page(
        results.folder.path / REPORT_FILE,
        "study.html",
        manifest=manifest,
        conclusions=conclusions,
        seeds=len({entry.seed for entry in manifest.policies}),
        fewest_seeds=fewest_seeds,
        finished=len(results.by_job),
        jobs=len(manifest.labels) - len(results.spared),
        raced=any(entry.rounds for entry in manifest.policies),
        failures=results.failures(),
        sections=sections,
        probes=[
            (name, _probe_table(own), _probe_pictures(results, name))
            for name, own in group_by(select(numbers, "probes"), "variant").items()
        ],
        published=_published_table(numbers),
        published_fits=_fits(select(numbers, "correlations", variant="published")),
        unevaluated=[
            entry for entry in manifest.policies if not entry.evaluations and entry.job in results.by_job
        ],
    )


def _pivot(
    numbers: Sequence[Measurement], down: str, across: str, cell: Callable[[list[Measurement]], str]
) -> Table:
    columns = list(group_by(numbers, across))
    table = [["", *map(str, columns)]]
    for name, own in group_by(numbers, down).items():
        found = group_by(own, across)
        table.append([name, *(cell(found[column]) if column in found else "" for column in columns)])
    return table if numbers else []


def _with_interval(found: list[Measurement]) -> str:
    row = found[0]
    if row.low is None or row.high is None:
        return f"{row.value:.0%}"
    return f"{row.value:.0%} ({max(row.low, 0):.0%} to {min(row.high, 1):.0%})"


def _points_gained(found: list[Measurement]) -> str:
    row = found[0]
    text = f"{100 * (row.value or 0):+.0f}"
    if row.low is None or row.high is None:
        return text
    return f"{text} ({100 * row.low:+.0f} to {100 * row.high:+.0f})"


def _over_seeds(found: list[Measurement]) -> str:
    values = [row.value for row in found if row.value is not None]
    return (
        f"{fmean(values):.0%}" if len(values) == len(found) else f"incomplete ({len(values)} of {len(found)})"
    )


def _tables(numbers: Sequence[Measurement]) -> Iterator[tuple[str, Table, bool]]:
    """Each one's caption and content, and whether it starts folded."""
    for measure, own in group_by(select(numbers, "ranks", scope=ALL), "measure").items():
        yield f"Scores, {measure}", _pivot(own, "encoder", "statistic", _with_interval), True
    gains = [row for row in select(numbers, "gains") if row.at == row.encoder]
    for measure, own in group_by(gains, "measure").items():
        yield (
            f"Points gained by each treatment, {measure}",
            _pivot(own, "encoder", "statistic", _points_gained),
            False,
        )
    exits = [[row.encoder, row.at, f"{row.count} ({row.value:.0%})"] for row in select(numbers, "race")]
    header = ["", "Beaten by", "Episodes played in each condition"]
    yield "Encoders that left the race", [header, *exits] if exits else [], False
    by_shift = select(numbers, "shifts", scope=ALL, statistic="Student")
    yield (
        "Means by kind of shift, with Student's intervals",
        _pivot(by_shift, "encoder", "measure", _with_interval),
        True,
    )
    unstable = _pivot(
        select(numbers, "unstable"),
        "scope",
        "encoder",
        lambda own: f"{sum(row.value or 0 for row in own):.0f}",
    )
    yield "Episodes whose physics went unstable, which no score counts", unstable, False
    yield "Correlations with success", _fits(select(numbers, "correlations")), True
    for task, own in group_by(select(numbers, "cells"), "scope").items():
        incomplete = any(row.value is None for row in own)
        yield f"{task}: the mean of the seeds", _pivot(own, "measure", "encoder", _over_seeds), not incomplete


def _fits(numbers: Sequence[Measurement]) -> Table:
    def cell(found: list[Measurement]) -> str:
        values = {row.statistic: row.value or 0.0 for row in found}
        return (
            "r {pearson:.2f}, R² {r2:.2f}, rho {spearman:.2f}".format(**values) + f" (n = {found[0].count})"
        )

    return _pivot(numbers, "scope", "encoder", cell)


def _probe_table(numbers: Sequence[Measurement]) -> Table:
    measures = [name for name in group_by(numbers, "measure") if name]
    table = [["", *(f"{name}{_DIRECTIONS.get(name, '')}" for name in measures), ""]]
    for encoder, own in group_by(numbers, "encoder").items():
        found, notes = group_by(own, "measure"), " ".join(dict.fromkeys(row.note for row in own if row.note))
        means = (
            f"{fmean(row.value or 0 for row in found[name]):.3g}" if name in found else ""
            for name in measures
        )
        table.append([encoder, *means, notes])
    return table


def _probe_pictures(results: "StudyScores", name: str) -> list[tuple[str, str]]:
    """Of the probe's first data only, which keeps the page small."""
    entries = [entry for entry in results.manifest.probes if entry.name == name]
    paths = {
        f"{entry.encoder} on {entry.source}": results.folder.place("probes", entry.job).with_suffix(".png")
        for entry in entries
        if entry.source == entries[0].source
    }
    pictures = {path.read_bytes(): caption for caption, path in paths.items() if path.exists()}
    alike = len(pictures) == 1 and len(list(filter(Path.exists, paths.values()))) > 1
    return [
        (entries[0].source if alike else caption, data_uri(png, "image/png"))
        for png, caption in pictures.items()
    ]


def _published_table(numbers: Sequence[Measurement]) -> Table:
    theirs = [
        dataclasses.replace(row, measure=f"{label} (published)")
        for measure, label in _PUBLISHED.items()
        for row in select(numbers, "published", measure=measure)
    ]
    ours = [
        dataclasses.replace(row, measure=f"{row.variant}: {row.measure} (ours)")
        for row in select(numbers, "ranks", scope=ALL, statistic="mean")
    ]
    return (
        _pivot(ours + theirs, "encoder", "measure", lambda found: f"{found[0].value:.1%}") if theirs else []
    )
