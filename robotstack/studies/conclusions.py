"""What a study found, in plain words."""

from collections.abc import Sequence
from statistics import fmean

from robotstack.reporting.measurements import ALL, IN_DOMAIN, SHIFTED, Measurement, group_by, select

_SIGNIFICANCE = 0.05


def conclusions(numbers: Sequence[Measurement], encoders: Sequence[str]) -> list[str]:
    variants = dict.fromkeys(row.variant for row in select(numbers, "cells"))
    found = [_by_success(numbers, variant, encoders) for variant in variants] or _by_drift(numbers)
    for variant, own in group_by(select(numbers, "unstable"), "variant").items():
        found.append(
            f"{variant}: the physics went unstable in {sum(row.value or 0 for row in own):.0f} episodes, of "
            f"{', '.join(group_by(own, 'encoder'))}. No score counts them."
        )
    return found or ["No policy is evaluated in this study, so it names no leader."]


def _by_success(numbers: Sequence[Measurement], variant: str, encoders: Sequence[str]) -> str:
    shifted = any(row.measure != "none" for row in select(numbers, "cells", variant=variant))
    means = select(
        numbers,
        "ranks",
        variant=variant,
        scope=ALL,
        statistic="mean",
        measure=SHIFTED if shifted else IN_DOMAIN,
    )
    if not means:
        return f"{variant}: no encoder has all its results yet."
    first, *others = sorted(means, key=lambda row: -(row.value or 0))
    what = f"a mean score of {first.value:.0%}{' under shifts' if shifted else ''}"
    missing = [name for name in encoders if name not in {row.encoder for row in means}]
    left_out = f" Incomplete, and so not ranked: {', '.join(missing)}." if missing else ""
    if not others:
        return f"{variant}: {first.encoder} has {what}, and there is no other to compare it with.{left_out}"
    if abs((first.value or 0) - (others[0].value or 0)) < 1e-9:
        return f"{variant}: {first.encoder} and {others[0].encoder} tie, with {what}.{left_out}"
    tests = select(numbers, "tests", variant=variant)
    close = [row for row in tests if (row.value or 0) >= _SIGNIFICANCE]
    p = max(row.value or 0 for row in tests)  # against its closest rival
    verdict = (
        f"The data cannot tell it from {', '.join(row.at for row in close)} (p = {p:.2g}). Add seeds."
        if close
        else f"The data can tell: it beats every other encoder here (p = {p:.2g})."
    )
    lead = f"{first.encoder} leads with {what}, against {others[0].value:.0%} for {others[0].encoder}"
    return f"{variant}: {lead}. {verdict}{left_out}"


def _by_drift(numbers: Sequence[Measurement]) -> list[str]:
    by_encoder = group_by(select(numbers, "probes", measure="r2_changed"), "encoder")
    means = {name: fmean(row.value or 0 for row in own) for name, own in by_encoder.items()}
    return [
        f"{name} predicts the held-out actions best from changed frames (R² {means[name]:.2f}). "
        "No policy was rolled out, so the data cannot tell which succeeds more: `robotstack trial` can."
        for name in sorted(means, key=lambda name: -means[name])[:1]
    ]
