"""This module reports on a study: it stores the numbers, draws conclusions, and writes the page."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib

from robotstack.core.files import write_json, write_text
from robotstack.evaluation.aggregates import MIN_RUNS
from robotstack.reporting import measurements
from robotstack.reporting.measurements import (
    ALL,
    AREA,
    IN_DOMAIN,
    SHIFTED,
    UNTREATED,
    Measurement,
    Rows,
    group_by,
    select,
)
from robotstack.reporting.pages import REPORT_FILE, data_uri, write_page
from robotstack.reporting.study_figures import Figures
from robotstack.reporting.study_tables import (
    Table,
    correlation_table,
    learner_table,
    probe_table,
    published_table,
    score_tables,
    table_cells,
)
from robotstack.reporting.tables import require_names, write_tables
from robotstack.studies.analysis import analyse
from robotstack.studies.jobs import FORMAT_VERSION, Manifest, PolicyEntry, StudyFolder
from robotstack.studies.results import StudyScores
from robotstack.training.config import STATE

_SIGNIFICANCE = 0.05
_WHERE = {IN_DOMAIN: "", SHIFTED: " under shifts", AREA: " over the strengths of its shifts"}


def write_study_report(folder: str | Path, names: Sequence[str] | Mapping[str, str] = ()) -> list[str]:
    """Write report.html, the numbers and the tables, and return the page's opening conclusions.

    `names` are what the tables call the encoders, in the study's order or by encoder.
    """
    study = StudyFolder(Path(folder).expanduser())
    encoders = study.manifest().encoders  # read first, so that a folder with no study gets no lock file
    if not isinstance(names, Mapping):
        require_names(names, len(encoders), "encoder")
        names = dict(zip(encoders, names, strict=False))
    with study.locked():
        results = StudyScores(study)
        manifest, numbers = results.manifest, analyse(results)
        found = conclusions(numbers, manifest.encoders)
        stored = {"answers": found, "numbers": [dataclasses.asdict(row) for row in numbers]}
        write_json(study.path / "numbers.json", "numbers", FORMAT_VERSION, stored)
        write_text(study.path / "numbers.csv", measurements.to_csv(numbers))
        trained = (entry for entry in manifest.policies if entry.job in results.by_job)
        write_page(
            study.path / REPORT_FILE,
            "study.html",
            learners=learner_table(_comparable_means(numbers)),
            sections=_sections(manifest, numbers),
            probes=list(_probe_sections(study, manifest, numbers)),
            published=published_table(numbers),
            published_fits=correlation_table(select(numbers, "correlations", variant="published")),
            manifest=manifest,
            conclusions=found,
            seeds=len(group_by(manifest.policies, "seed")),
            fewest_seeds=MIN_RUNS,
            finished=len(results.by_job),
            jobs=len(manifest.labels) - len(results.skipped),
            in_rounds=any(entry.rounds for entry in manifest.policies),
            failures=results.failures(),
            unevaluated=_unevaluated_table(results, [entry for entry in trained if not entry.evaluations]),
        )
        write_tables(study.path, list(table_cells(numbers)), names)
    return found


@matplotlib.rc_context({"text.parse_math": False})  # a name may hold dollar signs
def _sections(manifest: Manifest, numbers: Rows) -> list[tuple[Any, ...]]:
    """Return each variant's name, plots and tables. A treatment is drawn beside its plain policies."""
    figures, variants, sections = Figures(manifest.encoders), group_by(numbers, "variant"), []
    treated = {entry.variant for entry in manifest.policies if entry.treatment}
    for name in group_by(select(numbers, "cells"), "variant"):
        drawn = [] if name in treated else variants[name]
        plots = ([plot for plot in draw(drawn) if plot[-1]] for draw in (figures.questions, figures.further))
        sections.append((name, *plots, list(score_tables(variants[name]))))
    return sections


def _probe_sections(folder: StudyFolder, manifest: Manifest, numbers: Rows) -> Iterator[Any]:
    """Yield each probe's name, table and pictures. Those are of its first data, to keep the page small."""
    for name, entries in group_by(manifest.probes, "name").items():
        captions: dict[str, str] = {}
        for entry in entries:
            path = folder.place("probes", entry.job).with_suffix(".png")
            if entry.source == entries[0].source and path.exists():
                uri = data_uri(path.read_bytes(), "image/png")  # one that all encoders share is shown once
                captions[uri] = entry.source if uri in captions else f"{entry.encoder} on {entry.source}"
        yield name, probe_table(select(numbers, "probes", variant=name)), captions


def _unevaluated_table(results: StudyScores, entries: Sequence[PolicyEntry]) -> Table:
    """List the policies that no simulator can score, with their errors in standard deviations."""
    header = ["Encoder", "Policy", "Data", "Seed", "Held-out error", "Holding still", "Latency", "Run"]
    rows = []
    for entry in entries:
        errors = map(results.history(entry).latest, ("validation_l1", "holding_still_l1"))
        data = entry.task + (f", {entry.demos} demos" if entry.demos else "")
        figures = ("none held out" if error is None else f"{error:.3g}" for error in errors)
        seconds = results.by_job[entry.job].get("latency")
        cells = *figures, f"{seconds * 1e3:.0f} ms" if seconds else "not timed", f"runs/{entry.job}"
        rows.append([entry.encoder, entry.variant, data, str(entry.seed), *cells])
    return [header, *rows] if rows else []


def conclusions(numbers: Rows, encoders: Sequence[str]) -> list[str]:
    """Say in plain words what the study found."""
    treated, found = _treated_variants(numbers), []
    for variant, cells in group_by(select(numbers, "cells"), "variant").items():
        if variant not in treated:
            entered = group_by(cells, "encoder")
            found.append(_by_success(numbers, variant, [name for name in encoders if name in entered]))
            found += [*_by_pair(numbers, variant), *_by_treatment(numbers, variant)]
    found += _by_learner(numbers)
    for variant, own in group_by(select(numbers, "unstable"), "variant").items():
        found.append(
            f"{variant}: the physics went unstable in {sum(row.value or 0 for row in own):.0f} episodes, of "
            f"{', '.join(group_by(own, 'encoder'))}. No score counts them."
        )
    return found or [
        "No policy was rolled out, so this study names no leader. Neither a probe nor a held-out error has "
        "been shown to predict success: compare the runs with `robotstack trial`."
    ]


def _treated_variants(numbers: Rows) -> set[str]:
    return {row.scope for row in select(numbers, "treatments") if row.statistic != UNTREATED}


def _by_success(numbers: Rows, variant: str, encoders: Sequence[str]) -> str:
    shifted = any(row.measure != "none" for row in select(numbers, "cells", variant=variant))
    graded = select(
        numbers, "profiles", variant=variant, measure=AREA
    )  # which only the ranking's measure has
    measure = AREA if graded else SHIFTED if shifted else IN_DOMAIN
    means = select(numbers, "ranks", variant=variant, scope=ALL, statistic="mean", measure=measure)
    if not means:
        return f"{variant}: no encoder has all its results yet."
    eliminated = group_by(select(numbers, "race", variant=variant), "encoder")
    first, *others = sorted(means, key=lambda row: (row.encoder in eliminated, -(row.value or 0)))
    what = f"a mean score of {first.value:.0%}{_WHERE[measure]}"
    missing = [name for name in encoders if name not in {row.encoder for row in means}]
    left_out = f" Incomplete, and so not ranked: {', '.join(missing)}." if missing else ""
    if eliminated:
        left_out += f" Eliminated early, with fewer episodes: {', '.join(eliminated)}."
    if not others:
        return f"{variant}: {first.encoder} has {what}, and there is no other to compare it with.{left_out}"
    if abs((first.value or 0) - (others[0].value or 0)) < 1e-9:
        return f"{variant}: {first.encoder} and {others[0].encoder} tie, with {what}.{left_out}"
    tests = select(numbers, "tests", variant=variant)
    close = [row for row in tests if (row.value or 0) >= _SIGNIFICANCE]
    p = max(row.value or 0 for row in tests)  # against its closest rival
    verdict = f"The data can tell: it beats every other encoder here (p = {p:.2g})."
    if close:
        rivals = ", ".join(row.at for row in close)
        verdict = f"The data cannot tell it from {rivals} (p = {p:.2g}). Add seeds."
        if len(close) < len(tests):
            verdict = f"It beats {', '.join(row.at for row in tests if row not in close)}. {verdict}"
    lead = f"{first.encoder} leads with {what}, against {others[0].value:.0%} for {others[0].encoder}"
    return f"{variant}: {lead}. {verdict}{left_out}"


def _by_pair(numbers: Rows, variant: str) -> Iterator[str]:
    """For a study with strengths, say which encoders differ, and what the papers' own conditions give."""
    if not (tests := select(numbers, "pair_tests", variant=variant, measure=AREA)):
        return
    clear = group_by([row for row in tests if (row.value or 0) < _SIGNIFICANCE], "encoder")
    wins = "; ".join(f"{name} beats {', '.join(row.at for row in own)}" for name, own in clear.items())
    text = f"{variant}: allowing for the number of pairs, {wins or 'no two encoders can be told apart'}."
    bounds = [row.interval for row in select(numbers, "differences", variant=variant, measure=AREA)]
    if halves := [50 * (high - low) for low, high in filter(None, bounds)]:
        text += f" A difference's 95% interval is at most {max(halves):.1f} points either way."
    means = select(numbers, "ranks", variant=variant, scope=ALL, statistic="mean", measure=SHIFTED)
    scores = (f"{row.encoder} {row.value:.0%}" for row in sorted(means, key=lambda row: -(row.value or 0)))
    yield f"{text} At full strength, as in the papers, the scores are {', '.join(scores)}."


def _comparable_means(numbers: Rows) -> Rows:
    """Return the means that rank the encoders, if several grids do so on the same tasks by one measure."""
    treated = _treated_variants(numbers)
    ranked = {row.variant: row.measure for row in select(numbers, "leads") if row.variant not in treated}
    tasks = {
        frozenset(row.scope.split(", ")[0] for row in select(numbers, "cells", variant=variant))
        for variant in ranked
    }
    if len(ranked) < 2 or len(tasks) > 1 or len(set(ranked.values())) > 1:
        return []
    means = select(numbers, "ranks", scope=ALL, statistic="mean")
    return [row for row in means if ranked.get(row.variant) == row.measure]


def _by_learner(numbers: Rows) -> Iterator[str]:
    """Answer Hu's question. A ranking changes if two encoders each lead the other under some learner."""
    if not (means := _comparable_means(numbers)):
        return
    learners = group_by(means, "variant")
    orders = (
        f"{variant}: {', '.join(row.encoder for row in sorted(own, key=lambda row: -(row.value or 0)))}"
        for variant, own in learners.items()
    )
    leads = [
        row for row in select(numbers, "differences", measure=means[0].measure) if row.variant in learners
    ]
    leads += [_reversed(row) for row in leads]
    swaps = [
        (one, other)
        for one, other in itertools.combinations(leads, 2)
        if (one.encoder, one.at) == (other.at, other.encoder) and one.variant != other.variant
    ]
    clear = [
        f"{one.encoder} leads {other.encoder} under {one.variant}, and trails it under {other.variant}"
        for one, other in swaps
        if (one.low or 0) > 0 and (other.low or 0) > 0
    ]
    answer = "No two encoders change places."
    if clear:
        answer = f"Yes, by 95% intervals that do not allow for the number of pairs: {'; '.join(clear)}."
    elif any((one.value or 0) > 0 and (other.value or 0) > 0 for one, other in swaps):
        answer = "Some encoders change places, but the data cannot tell that from chance."
    if not clear:  # a lead without an interval could be of any size
        largest = max((min(1 if row.high is None else row.high for row in swap) for swap in swaps), default=0)
        if 0 < largest < 1:
            points = f"{largest * 100:.0f} points"
            answer += f" The 95% intervals rule out that two each lead the other by more than {points}."
    yield f"Does the ranking change with the learner? {answer} From the best down, {'; '.join(orders)}."


def _reversed(lead: Measurement) -> Measurement:
    """Return the other encoder's lead."""
    low, high = (-end for end in reversed(lead.interval)) if lead.interval else (None, None)
    return dataclasses.replace(
        lead, encoder=lead.at, at=lead.encoder, value=-(lead.value or 0), low=low, high=high
    )


def _by_treatment(numbers: Rows, variant: str) -> list[str]:
    """Say whether it is better to treat the first encoder that was treated, or to take another."""
    rows = select(numbers, "treatments", variant=variant)
    rows = [row for row in rows if row.measure == rows[0].measure]
    plain = {row.encoder: row.value or 0 for row in rows if row.statistic == UNTREATED}
    candidates = [row for row in rows if row.statistic != UNTREATED and row.encoder in plain]
    if not candidates:
        return []
    encoder, measure = candidates[0].encoder, rows[0].measure
    treated = {row.statistic: row.value or 0 for row in candidates if row.encoder == encoder}
    tests = select(numbers, "gain_tests", variant=variant, measure=measure, encoder=encoder)
    p = {(row.statistic, row.at): row.value or 0 for row in tests}
    scores = ", ".join(f"{value:.0%} {name}" for name, value in treated.items())
    text = f"{encoder} scores {plain[encoder]:.0%}{_WHERE[measure]} as it is, and {scores}."
    best = max(treated, key=treated.__getitem__)
    rivals = [name for name in plain if name not in (encoder, STATE)]
    if rivals:
        rival = max(rivals, key=plain.__getitem__)
        text += f" The best other encoder, {rival}, scores {plain[rival]:.0%}."
    leader = max([encoder, *rivals], key=plain.__getitem__)
    # Whichever side is ahead has to beat every entry of the other.
    if treated[best] > plain[leader]:
        chance = max(p[best, name] for name in [encoder, *rivals])
        answer = f"{best.capitalize()} {encoder} beats every plain encoder here"
    else:
        chance = max(p[name, leader] for name in treated)
        answer = f"Plain {leader} beats every treatment of {encoder}"
    if chance >= _SIGNIFICANCE:
        answer = f"The data cannot tell {'which helps more' if rivals else 'whether that helps'}"
    question = "a better encoder, or a treatment?" if rivals else "does a treatment help?"
    return [f"{variant}: {question} {answer} (p = {chance:.2g}). {text}"]
