"""Every number of a study's report, as the rows of one table. The page is drawn from these alone."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from robotstack.encoders.catalogue import catalogue
from robotstack.evaluation import aggregates
from robotstack.evaluation.aggregates import AGGREGATES, Estimate
from robotstack.evaluation.shared_starts import Sample, estimate, mean_estimate, p_value
from robotstack.reporting.measurements import ALL, IN_DOMAIN, SHIFTED, UNTREATED, Measurement, group_by
from robotstack.studies.results import PolicyScores, StudyScores, samples, with_most_demos

_DRAWS = 2000  # for curves and pairs, which have many points
_THRESHOLDS = np.linspace(0, 0.95, 20).round(2).tolist()
_DISTRACTORS = {IN_DOMAIN: 0, "distractor_easy": 1, "distractor_medium": 3, "distractor_hard": 9}
_BURNS_PREDICTORS = ("burns_jaccard", "burns_in_domain", "burns_imagenet", "burns_shape_bias")
_BASELINES = ("whole_image", "loss_of_the_mean", "diagonal_by_chance")  # the same for every encoder


def analyse(results: StudyScores) -> list[Measurement]:
    probes = list(_probes(results))
    numbers = [*_cells(results), *_exits(results), *probes, *_published(results)]
    for variant, policies in group_by(results.policies, "entry.variant").items():
        final = with_most_demos(policies)
        suites = group_by(final, "entry.suite")
        headline = SHIFTED if any(policy.entry.kinds for policy in final) else IN_DOMAIN
        for scope, own in {ALL: final, **(suites if len(suites) > 1 else {})}.items():
            numbers += _ranks(own, variant=variant, scope=scope)
            numbers += _by_shift(own, variant=variant, scope=scope)
        for suite, own in group_by(policies, "entry.suite").items():
            numbers += _by_demos(own, variant=variant, scope=suite)
        scores = samples(final, headline)
        gone = {encoder for name, encoder in results.exits if name == variant}
        numbers += _comparisons(scores, gone, variant=variant, scope=ALL, measure=headline)
        predictors = _predictors(probes)
        if headline == SHIFTED:
            predictors["unshifted success"] = {
                name: own.value for name, own in samples(final, IN_DOMAIN).items()
            }
        outcomes = {name: own.value for name, own in scores.items()}
        numbers += _correlations(predictors, outcomes, results.families, variant=variant, measure=headline)
    for variant, policies in group_by(with_most_demos(results.policies), "entry.plain_variant").items():
        numbers += _treatments(policies, variant=variant)
    return numbers


def _bounds(interval: Sequence[float] | None) -> dict[str, Any]:
    return dict(zip(("low", "high"), interval or (None, None), strict=True))


def _row(table: str, found: Estimate, scores: Sample, **keys: Any) -> Measurement:
    lowest = -1.0 if table in ("leads", "gains") else 0.0  # those are differences of scores
    interval = found.interval and (max(found.interval[0], lowest), min(found.interval[1], 1.0))
    return Measurement(table=table, value=found.value, **_bounds(interval), count=len(scores), **keys)


def _cells(results: StudyScores) -> Iterator[Measurement]:
    for policy in results.policies:
        entry = policy.entry
        for name in entry.evaluations:
            result = policy.results.get(name)
            cell = Measurement(
                table="cells",
                variant=entry.variant,
                scope=entry.task + (f", {entry.demos} demos" if entry.demos else ""),
                measure=name,
                encoder=entry.encoder,
                statistic=result["checkpoint"] if result else "",
                at=entry.seed,
                value=policy.scores.get(name),
                **_bounds(result["score"]["ci95"] if result else None),
                count=result["score"]["episodes"] if result else None,
                note=f"runs/{entry.job}" if result else "incomplete",
            )
            yield cell
            if result and (count := result["score"].get("unstable")):
                yield dataclasses.replace(cell, table="unstable", value=count, low=None, high=None)


def _exits(results: StudyScores) -> Iterator[Measurement]:
    for (variant, encoder), left in results.exits.items():
        keys: dict[str, Any] = {"variant": variant, "encoder": encoder, "at": left.by, "count": left.played}
        yield Measurement(table="race", value=left.played / left.planned, **keys)


def _treatments(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    """Each treatment beside the plain policies, on the tasks that it was given."""
    arms = group_by(policies, "entry.treatment")
    tasks = set.intersection(*({policy.entry.task for policy in own} for own in arms.values()))
    arms = {name: [policy for policy in own if policy.entry.task in tasks] for name, own in arms.items()}
    if len(arms) < 2 or not tasks:
        return
    shifted = any(policy.entry.kinds for policy in arms[""])
    for measure in (SHIFTED, IN_DOMAIN) if shifted else (IN_DOMAIN,):
        plain = samples(arms[""], measure)
        for name, own in arms.items():
            place = {
                "scope": own[0].entry.variant,
                "measure": measure,
                "statistic": name or UNTREATED,
                **keys,
            }
            for encoder, scores in samples(own, measure).items():
                yield _row("treatments", mean_estimate(scores), scores, encoder=encoder, **place)
                for other, theirs in plain.items() if name else ():
                    pair = {"encoder": encoder, "at": other, **place}
                    yield _row("gains", mean_estimate(scores - theirs), scores, **pair)
                    yield _row("gain_tests", Estimate(p_value(scores, theirs)), scores, **pair)


def _ranks(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    for measure, (name, statistic) in itertools.product((IN_DOMAIN, SHIFTED), AGGREGATES.items()):
        for encoder, scores in samples(policies, measure).items():
            found = estimate(statistic, scores)
            yield _row("ranks", found, scores, measure=measure, encoder=encoder, statistic=name, **keys)


def _by_shift(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    """Burns's form: the mean of each seed's mean."""
    kinds = dict.fromkeys(kind for policy in policies for kind in policy.entry.kinds.values())
    levels = list(_DISTRACTORS) if "distractor" in kinds else []
    for table, measures in ("shifts", [IN_DOMAIN, SHIFTED, *kinds] if kinds else []), ("distractors", levels):
        for measure in measures:
            for encoder, scores in samples(policies, measure).items():
                student = mean_estimate(scores)
                burns = Estimate(student.value, aggregates.burns_interval(scores.scores.mean(1).tolist()))
                place = {
                    "measure": measure,
                    "encoder": encoder,
                    "at": _DISTRACTORS[measure] if table == "distractors" else None,
                }
                for name, found in ("Student", student), ("Burns", burns):
                    yield _row(table, found, scores, statistic=name, **place, **keys)


def _by_demos(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    counts = group_by(policies, "entry.demos")
    for demos in sorted(filter(None, counts)) if len(counts) > 1 else ():
        for encoder, scores in samples(counts[demos], IN_DOMAIN).items():
            found = estimate(aggregates.iqm, scores, draws=_DRAWS)
            yield _row(
                "demos", found, scores, measure=IN_DOMAIN, encoder=encoder, statistic="IQM", at=demos, **keys
            )


def _comparisons(by_encoder: Mapping[str, Sample], gone: set[str], **keys: Any) -> Iterator[Measurement]:
    """Those that are `gone` left a race, and cannot lead."""
    order = sorted(by_encoder, key=lambda name: (name in gone, -by_encoder[name].value))
    for one, other in itertools.combinations(order, 2):
        ours, theirs = by_encoder[one], by_encoder[other]
        found = estimate(aggregates.improvement, ours, theirs, draws=_DRAWS)
        yield _row("improvement", found, ours, encoder=one, at=other, **keys)
        if one == order[0]:
            yield _row("leads", mean_estimate(ours - theirs), ours, encoder=one, at=other, **keys)
            yield _row("tests", Estimate(p_value(ours, theirs)), ours, encoder=one, at=other, **keys)
    for encoder, scores in by_encoder.items():
        for threshold in _THRESHOLDS:
            found = estimate(aggregates.share_above(threshold), scores, draws=_DRAWS)
            yield _row("profiles", found, scores, encoder=encoder, at=threshold, **keys)
        middle = (len(scores) + 1) // 2
        halves = [scores[:middle], scores[middle:]] if len(scores) > 1 else []
        for name, half in zip(("first seeds", "other seeds"), halves, strict=False):
            found = estimate(aggregates.iqm, half, draws=_DRAWS)
            yield _row("seed_sets", found, half, encoder=encoder, statistic=name, **keys)
    best = [by_encoder[name] for name in order[:2]]
    for runs in _run_counts(len(best[0]) if best else 0):
        for name, statistic in AGGREGATES.items():
            found = estimate(statistic, best[0][:runs], draws=_DRAWS)
            yield _row("runs", found, best[0][:runs], encoder=order[0], statistic=name, at=runs, **keys)
        if len(best) > 1:
            found = estimate(aggregates.improvement, *(scores[:runs] for scores in best), draws=_DRAWS)
            name = f"chance of beating {order[1]}"
            yield _row("runs", found, best[0][:runs], encoder=order[0], statistic=name, at=runs, **keys)


def _run_counts(seeds: int) -> list[int]:
    if seeds <= aggregates.MIN_RUNS:
        return []
    return sorted(set(np.geomspace(aggregates.MIN_RUNS, seeds, 8).round().astype(int).tolist()))


def _probes(results: StudyScores) -> Iterator[Measurement]:
    for entry in results.manifest.probes:
        keys: dict[str, Any] = {"table": "probes", "variant": entry.name, "scope": entry.source}
        result = results.by_job.get(entry.job)
        if result is None or result["not_applicable"]:
            note = f"not applicable: {result['not_applicable']}" if result else "incomplete"
            yield Measurement(encoder=entry.encoder, value=None, note=note, **keys)
        for measure, value in result["values"].items() if result else ():
            yield Measurement(encoder=entry.encoder, measure=measure, value=value, **keys)


def _predictors(probes: Sequence[Measurement]) -> dict[str, dict[str, float]]:
    """Each probe's measures by encoder, averaged over the probe's data."""
    incomplete = {(row.variant, row.encoder) for row in probes if row.note == "incomplete"}
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in probes:
        if (
            row.value is not None
            and row.measure not in _BASELINES
            and (row.variant, row.encoder) not in incomplete
        ):
            values[f"{row.variant}: {row.measure}"][row.encoder].append(row.value)
    return {name: {encoder: fmean(own) for encoder, own in found.items()} for name, found in values.items()}


def _correlations(
    predictors: Mapping[str, Mapping[str, float]],
    outcomes: Mapping[str, float],
    families: Mapping[str, str],
    **keys: Any,
) -> Iterator[Measurement]:
    for name, values in predictors.items():
        both = [encoder for encoder in values if encoder in outcomes]
        for encoder in both:
            point = {"at": values[encoder], "value": outcomes[encoder], "note": families.get(encoder, "")}
            yield Measurement(table="points", scope=name, encoder=encoder, **point, **keys)  # type: ignore[arg-type]
        for family in (ALL, "ViT", "ResNet"):
            own = [encoder for encoder in both if family in (ALL, families.get(encoder))]
            fit = aggregates.correlation([values[e] for e in own], [outcomes[e] for e in own])
            for statistic in ("pearson", "r2", "spearman") if fit else ():
                place = {"scope": name, "encoder": family, "statistic": statistic, "count": len(own)}
                yield Measurement(table="correlations", value=getattr(fit, statistic), **place, **keys)  # type: ignore[arg-type]


def _published(results: StudyScores) -> Iterator[Measurement]:
    rows = catalogue()
    for encoder in filter(rows.__contains__, results.manifest.encoders):
        for measure, percent in rows[encoder].scores.items():
            value = round(percent / 100, 6)
            yield Measurement(
                table="published", encoder=encoder, measure=measure, value=value, note="published"
            )
    if results.manifest.paper == "burns":
        yield from burns_correlations(results.families)


def burns_correlations(families: Mapping[str, str]) -> Iterator[Measurement]:
    """Worked out from the published points of Burns's 15 encoders."""

    def published(measure: str) -> dict[str, float]:
        return {name: row.scores[measure] / 100 for name, row in catalogue().items() if measure in row.scores}

    predictors = {measure: published(measure) for measure in _BURNS_PREDICTORS}
    yield from _correlations(
        predictors, published("burns_shifted"), families, variant="published", measure=SHIFTED
    )
