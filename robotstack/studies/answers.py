"""What a study found, in plain words."""

from collections.abc import Sequence
from statistics import fmean

from robotstack.studies.numbers import ALL, Number
from robotstack.studies.results import PLAIN, SHIFTED

_LEVEL = 0.05


def rows(numbers: Sequence[Number], table: str, **keys: object) -> list[Number]:
    return [
        row
        for row in numbers
        if row.table == table and all(getattr(row, key) == value for key, value in keys.items())
    ]


def answers(numbers: Sequence[Number], encoders: Sequence[str]) -> list[str]:
    variants = dict.fromkeys(row.variant for row in rows(numbers, "cells"))
    found = [_by_success(numbers, variant, encoders) for variant in variants] or _by_drift(numbers)
    return found or ["No policy is evaluated in this study, so it names no leader."]


def _by_success(numbers: Sequence[Number], variant: str, encoders: Sequence[str]) -> str:
    shifted = any(row.measure != "none" for row in rows(numbers, "cells", variant=variant))
    means = rows(
        numbers, "ranks", variant=variant, scope=ALL, statistic="mean", measure=SHIFTED if shifted else PLAIN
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
    tests = rows(numbers, "tests", variant=variant)
    close = [row for row in tests if (row.value or 0) >= _LEVEL]
    p = max(row.value or 0 for row in tests)  # against its closest rival
    verdict = (
        f"The data cannot tell it from {', '.join(row.at for row in close)} (p = {p:.2g}). Add seeds."
        if close
        else f"The data can tell: it beats every other encoder here (p = {p:.2g})."
    )
    lead = f"{first.encoder} leads with {what}, against {others[0].value:.0%} for {others[0].encoder}"
    return f"{variant}: {lead}. {verdict}{left_out}"


def _by_drift(numbers: Sequence[Number]) -> list[str]:
    found = rows(numbers, "probes", measure="r2_changed")
    means = {
        name: fmean(row.value or 0 for row in found if row.encoder == name)
        for name in dict.fromkeys(row.encoder for row in found)
    }
    return [
        f"{name} predicts the held-out actions best from changed frames (R² {means[name]:.2f}). "
        "No policy was rolled out, so the data cannot tell which succeeds more: `robotstack trial` can."
        for name in sorted(means, key=lambda name: -means[name])[:1]
    ]
