"""This module works out every number of a study's report, as the rows of one table."""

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
from robotstack.evaluation.statistics import mean_interval
from robotstack.reporting.measurements import ALL, AREA, IN_DOMAIN, SHIFTED, UNTREATED, Measurement, group_by
from robotstack.sim.shifts import split_strength, with_strength
from robotstack.studies.jobs import headline, with_most_demos
from robotstack.studies.results import PolicyScores, StudyScores, samples

_DRAWS = 2000  # for curves and pairs, which have many points
_THRESHOLDS = np.linspace(0, 0.95, 20).round(2).tolist()
_DISTRACTORS = {IN_DOMAIN: 0, "distractor_easy": 1, "distractor_medium": 3, "distractor_hard": 9}
_BURNS_MEASURES = ("burns_shifted", "burns_jaccard", "burns_in_domain", "burns_imagenet", "burns_shape_bias")
_BASELINES = ("whole_image", "loss_of_the_mean", "diagonal_by_chance")  # the same for every encoder


def analyse(results: StudyScores) -> list[Measurement]:
    probes = list(_probes(results))
    numbers = [cell for policy in results.policies for cell in _cells(policy)]
    for (variant, encoder), left in results.eliminated.items():
        keys: dict[str, Any] = {"variant": variant, "encoder": encoder, "at": left.by, "count": left.played}
        numbers.append(Measurement(table="race", value=left.played / left.planned, **keys))
    numbers += [*probes, *_held_out(results), *_published(results)]
    for variant, policies in group_by(results.policies, "variant").items():
        final = with_most_demos(policies)
        suites = group_by(final, "suite")
        ranked_by = headline(final)
        for scope, own in {ALL: final, **(suites if len(suites) > 1 else {})}.items():
            numbers += _ranks(own, variant=variant, scope=scope)
            numbers += _by_shift(own, variant=variant, scope=scope)
        numbers += _by_strength(final, variant=variant)
        for suite, own in group_by(policies, "suite").items():
            numbers += _by_demos(own, variant=variant, scope=suite, measure=IN_DOMAIN)
        scores = samples(final, ranked_by)
        eliminated = {encoder for name, encoder in results.eliminated if name == variant}
        numbers += _comparisons(scores, eliminated, variant=variant, scope=ALL, measure=ranked_by)
        for measure in (AREA, SHIFTED) if ranked_by == AREA else (ranked_by,):
            found = samples(final, measure)
            in_order = {name: found[name] for name in sorted(scores, key=lambda name: -scores[name].value)}
            numbers += _differences(in_order, variant=variant, scope=ALL, measure=measure)
        predictors = _predictors(probes)
        if ranked_by != IN_DOMAIN:
            predictors["unshifted success"] = _means(samples(final, IN_DOMAIN))
        numbers += _correlations(predictors, _means(scores), results.families, variant, ranked_by)
    for variant, policies in group_by(with_most_demos(results.policies), "plain_variant").items():
        numbers += _treatments(policies, variant=variant)
    return numbers


def _means(by_encoder: Mapping[str, Sample]) -> dict[str, float]:
    return {name: own.value for name, own in by_encoder.items()}


def _row(table: str, found: Estimate, scores: Sample, **keys: Any) -> Measurement:
    lowest = -1.0 if table in ("leads", "differences", "gains") else 0.0  # those are differences of scores
    if found.interval:
        keys |= {"low": max(found.interval[0], lowest), "high": min(found.interval[1], 1.0)}
    return Measurement(table=table, value=found.value, count=len(scores), **keys)


def _cells(policy: PolicyScores) -> Iterator[Measurement]:
    scope = policy.task + (f", {policy.demos} demos" if policy.demos else "")
    for name in policy.evaluations:
        keys: dict[str, Any] = {"variant": policy.variant, "scope": scope, "measure": name}
        keys |= {"encoder": policy.encoder, "at": policy.seed}
        if not (result := policy.results.get(name)):
            yield Measurement(table="cells", value=None, note="incomplete", **keys)
            continue
        score = result["score"]
        low, high = score["ci95"] or (None, None)
        keys |= {"statistic": result["checkpoint"], "count": score["episodes"], "note": f"runs/{policy.job}"}
        yield Measurement(table="cells", value=policy.scores.get(name), low=low, high=high, **keys)
        if score.get("unstable"):
            yield Measurement(table="unstable", value=score["unstable"], **keys)


def _treatments(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    """Compare each treatment with the plain policies, on the tasks that it was given."""
    arms = group_by(policies, "treatment")
    tasks = set.intersection(*({policy.task for policy in own} for own in arms.values()))
    arms = {name: [policy for policy in own if policy.task in tasks] for name, own in arms.items()}
    if len(arms) < 2 or not tasks:
        return
    measures = AREA, SHIFTED, IN_DOMAIN
    for measure in measures[measures.index(headline(arms[""])) :]:
        plain = samples(arms[""], measure)
        for name, own in arms.items():
            keys |= {"scope": own[0].variant, "measure": measure, "statistic": name or UNTREATED}
            for encoder, scores in samples(own, measure).items():
                yield _row("treatments", mean_estimate(scores), scores, encoder=encoder, **keys)
                for other, theirs in plain.items() if name else ():
                    pair = {"encoder": encoder, "at": other, **keys}
                    yield _row("gains", mean_estimate(scores - theirs), scores, **pair)
                    yield _row("gain_tests", Estimate(p_value(scores, theirs)), scores, **pair)


def _ranks(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    for measure, (name, statistic) in itertools.product((IN_DOMAIN, SHIFTED, AREA), AGGREGATES.items()):
        for encoder, scores in samples(policies, measure).items():
            found = estimate(statistic, scores)
            yield _row("ranks", found, scores, measure=measure, encoder=encoder, statistic=name, **keys)


def _by_shift(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    """Yield each kind of shift's mean, with Student's interval and with Burns's over the seeds' means."""
    kinds = dict.fromkeys(kind for policy in policies for kind in policy.kinds.values())
    levels = list(_DISTRACTORS) if "distractor" in kinds else []
    for table, measures in ("shifts", [IN_DOMAIN, SHIFTED, *kinds] if kinds else []), ("distractors", levels):
        for measure in measures:
            for encoder, scores in samples(policies, measure).items():
                student = mean_estimate(scores)
                burns = Estimate(student.value, aggregates.burns_interval(scores.scores.mean(1).tolist()))
                at = _DISTRACTORS[measure] if table == "distractors" else None
                keys |= {"measure": measure, "encoder": encoder, "at": at}
                for name, found in ("Student", student), ("Burns", burns):
                    yield _row(table, found, scores, statistic=name, **keys)


def _by_strength(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    """Yield each kind's curve of success against strength, and the area under it."""
    for kind in dict.fromkeys(kind for policy in policies for kind in policy.kinds.values()):
        graded = [policy for policy in policies if policy.weights(f"{kind} {AREA}")]
        for encoder, scores in samples(graded, f"{kind} {AREA}").items():
            yield _row(
                "areas", mean_estimate(scores), scores, scope=ALL, measure=kind, encoder=encoder, **keys
            )
        played = [{split_strength(name)[1] for name in policy.kinds} for policy in graded]
        for strength in (0.0, *sorted(set.intersection(*played))) if graded else ():
            for encoder, scores in samples(
                graded, with_strength(kind, strength) if strength else IN_DOMAIN
            ).items():
                place = {"scope": ALL, "measure": kind, "encoder": encoder, "at": strength}
                yield _row("strengths", mean_estimate(scores), scores, **place, **keys)


def _differences(by_encoder: dict[str, Sample], **keys: Any) -> Iterator[Measurement]:
    """Yield every pair's difference, and its p-value with Holm's correction for the number of pairs."""
    pairs = {(a, b): (by_encoder[a], by_encoder[b]) for a, b in itertools.combinations(by_encoder, 2)}
    raw, corrected, so_far = {pair: p_value(*own) for pair, own in pairs.items()}, {}, 0.0
    for rank, pair in enumerate(sorted(raw, key=raw.__getitem__)):
        corrected[pair] = so_far = min(1.0, max(so_far, (len(raw) - rank) * raw[pair]))
    for (one, other), (ours, theirs) in pairs.items():
        yield _row("differences", mean_estimate(ours - theirs), ours, encoder=one, at=other, **keys)
        yield _row("pair_tests", Estimate(corrected[one, other]), ours, encoder=one, at=other, **keys)


def _by_demos(policies: Sequence[PolicyScores], **keys: Any) -> Iterator[Measurement]:
    counts = group_by(policies, "demos")
    for demos in sorted(filter(None, counts)) if len(counts) > 1 else ():
        for encoder, scores in samples(counts[demos], IN_DOMAIN).items():
            found = estimate(aggregates.iqm, scores, draws=_DRAWS)
            yield _row("demos", found, scores, encoder=encoder, statistic="IQM", at=demos, **keys)


def _comparisons(by_encoder: dict[str, Sample], eliminated: set[str], **keys: Any) -> Iterator[Measurement]:
    """Compare the encoders with each other. One that was eliminated cannot lead."""
    order = sorted(by_encoder, key=lambda name: (name in eliminated, -by_encoder[name].value))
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
    if not best or len(best[0]) <= aggregates.MIN_RUNS:
        return
    for runs in np.unique(np.geomspace(aggregates.MIN_RUNS, len(best[0]), 8).round().astype(int)).tolist():
        for name, statistic in AGGREGATES.items():
            found = estimate(statistic, best[0][:runs], draws=_DRAWS)
            yield _row("runs", found, best[0][:runs], encoder=order[0], statistic=name, at=runs, **keys)
        if len(best) > 1:
            found = estimate(aggregates.improvement, *(scores[:runs] for scores in best), draws=_DRAWS)
            name = f"chance of beating {order[1]}"
            yield _row("runs", found, best[0][:runs], encoder=order[0], statistic=name, at=runs, **keys)


def _probes(results: StudyScores) -> Iterator[Measurement]:
    for entry in results.manifest.probes:
        keys: dict[str, Any] = {"table": "probes", "variant": entry.name, "scope": entry.source}
        result = results.by_job.get(entry.job)
        if result is None or result["not_applicable"]:
            note = f"not applicable: {result['not_applicable']}" if result else "incomplete"
            yield Measurement(encoder=entry.encoder, value=None, note=note, **keys)
        for measure, value in result["values"].items() if result else ():
            yield Measurement(encoder=entry.encoder, measure=measure, value=value, **keys)


def _held_out(results: StudyScores) -> Iterator[Measurement]:
    """Yield the mean error over the seeds of the policies that no simulator can score."""
    errors: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for entry in with_most_demos([entry for entry in results.manifest.policies if not entry.evaluations]):
        if (
            entry.job in results.by_job
            and (error := results.history(entry).latest("validation_l1")) is not None
        ):
            errors[entry.variant, entry.task, entry.encoder].append(error)
    for (variant, data, encoder), own in errors.items():
        low, high = (len(own) >= aggregates.MIN_RUNS and mean_interval(own)) or (None, None)
        keys: dict[str, Any] = {
            "variant": variant,
            "scope": data,
            "measure": "held-out error",
            "encoder": encoder,
        }
        yield Measurement(table="held_out", value=fmean(own), low=low, high=high, count=len(own), **keys)


def _predictors(probes: Sequence[Measurement]) -> dict[str, dict[str, float]]:
    """Return each probe's measures by encoder, averaged over the probe's data."""
    incomplete = {(row.variant, row.encoder) for row in probes if row.note == "incomplete"}
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in (row for row in probes if (row.variant, row.encoder) not in incomplete):
        if row.value is not None and row.measure not in _BASELINES:
            values[f"{row.variant}: {row.measure}"][row.encoder].append(row.value)
    return {name: {encoder: fmean(own) for encoder, own in found.items()} for name, found in values.items()}


def _correlations(
    predictors: Mapping[str, Mapping[str, float]],
    outcomes: Mapping[str, float],
    families: Mapping[str, str],
    variant: str,
    measure: str,
) -> Iterator[Measurement]:
    keys: dict[str, Any] = {"variant": variant, "measure": measure}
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
    """Yield the papers' own scores, and the correlations among those of Burns's 15 encoders."""
    scores = {encoder: row.scores for encoder, row in catalogue().items()}
    for encoder in results.manifest.encoders:
        for measure, percent in scores.get(encoder, {}).items():
            keys: dict[str, Any] = {"encoder": encoder, "measure": measure, "note": "published"}
            yield Measurement(table="published", value=round(percent / 100, 6), **keys)
    if results.manifest.paper == "burns":
        columns = {
            measure: {encoder: own[measure] / 100 for encoder, own in scores.items() if measure in own}
            for measure in _BURNS_MEASURES
        }
        shifted = columns.pop("burns_shifted")
        yield from _correlations(columns, shifted, results.families, "published", SHIFTED)
