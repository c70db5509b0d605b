"""This module refuses data that does not agree, and gives the `data convert` command that reconciles it."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from robotstack.core.features import QPOS, Aspect, Mismatch, Signature, mismatches
from robotstack.core.messages import RobotstackError
from robotstack.data.formats.mapping import data_command
from robotstack.data.names import paired, paired_columns, same_columns

_APART = "Use them apart: `data select` splits a folder."
_WHICH_COLUMN = (
    "Their names do not settle which column is which. In `data convert`, --keep-joints NEW=OLD ... and "
    "--keep-actions choose, order and name the columns, and --joint-names and --action-names only name them."
)
_NO_COMMAND: dict[Aspect, str] = {
    "cameras": "Their names do not say which camera is which. If they show the same views, name them alike, "
    "with `--keep-cameras NEW=OLD` in `data convert`.",
    "joint_names": _WHICH_COLUMN,
    "action_names": _WHICH_COLUMN,
    "gripper_action": "One action would open the grippers differently in each. Train on them apart, and set "
    "gripper_action in the rig file to record more like the old ones.",
    "task": "A policy could not tell which of the two is wanted, unless `data label` gives each folder its "
    f"sentence. {_APART}",
}
"""What to say where only the user can know the cure."""


def require_alike(signatures: Sequence[Signature], ignoring: Collection[Aspect] = ()) -> None:
    """Refuse episodes that cannot be one dataset."""
    kinds: list[Signature] = []
    for signature in signatures:
        if problem := _admit(signature, kinds, ignoring):
            raise RobotstackError(problem)


def require_same_columns(signatures: Sequence[Signature]) -> None:
    """Refuse numbered columns beside named ones, which `require_alike` lets pass by their position."""
    for kind, owners in (
        ("joint", {_columns(each, "joints"): each.owner for each in signatures}),
        ("action", {_columns(each, "actions"): each.owner for each in signatures}),
    ):
        for (one, owner), (other, second) in itertools.combinations(owners.items(), 2):
            if not same_columns(one, other):
                raise RobotstackError(
                    f"{owner} has the {kind}s {', '.join(one)}, and {second} has {', '.join(other)}. "
                    f"{_WHICH_COLUMN}"
                )


def minority(signatures: Sequence[Signature]) -> dict[int, str]:
    """Return, by position, why each episode that disagrees with the commonest kind does."""
    distinct: list[Signature] = []
    for signature in signatures:
        if signature not in distinct:
            distinct.append(signature)
    kinds: list[Signature] = []
    for signature in sorted(distinct, key=signatures.count, reverse=True):
        _admit(signature, kinds)
    problems = {position: _admit(signature, kinds) for position, signature in enumerate(signatures)}
    return {position: problem for position, problem in problems.items() if problem}


def require_data_fits(
    needed: Signature,
    data: Signature,
    opening: str,
    otherwise: str,
    *,
    both_ways: bool = False,
    ignoring: Collection[Aspect] = (),
) -> None:
    """Refuse data that a run cannot take. `otherwise` is the advice where no conversion of it would help."""
    found = [each for each in mismatches(needed, data, both_ways=both_ways) if each.aspect not in ignoring]
    if found:
        advice = _reconciling(found, needed, data) or otherwise
        raise RobotstackError(f"{opening}: {'; '.join(each.reason for each in found)}. {advice}")


def _admit(signature: Signature, kinds: list[Signature], ignoring: Collection[Aspect] = ()) -> str | None:
    """Add it to the kinds of episode that agree with each other, or return why it cannot join them."""
    if signature in kinds:
        return None
    for other in kinds:
        if found := [
            each for each in mismatches(other, signature, both_ways=True) if each.aspect not in ignoring
        ]:
            advice = _reconciling(found, other, signature) or _APART
            return f"The episodes do not match: {'; '.join(each.reason for each in found)}. {advice}"
    kinds.append(signature)
    return None


def _reconciling(found: Sequence[Mismatch], first: Signature, second: Signature) -> str | None:
    """Return the advice that mends every mismatch. Only a signature with a `source` can be converted."""
    aspects = dict.fromkeys(each.aspect for each in found)
    if "cameras" in aspects:
        aspects["image_size"] = None  # which only shows once they are paired
    flags: dict[tuple[Path, tuple[str, ...]], dict[str, list[str]]] = defaultdict(dict)
    for aspect in aspects:
        fixes = list(_fixes(aspect, first, second))
        if not fixes and aspect != "image_size":
            return _NO_COMMAND.get(aspect) if first.source or aspect == "cameras" else None
        for converted, flag, values in fixes:
            if converted.source is None:
                return None
            # A conversion takes every episode of a folder, and the others lack the old name.
            if first.source == second.source and any("=" in value for value in values):
                return f"Split it with `data select`, and convert a part with {flag} {shlex.join(values)}."
            flags[converted.source, converted.flags][flag] = values
    commands = [
        data_command("convert", source, "matched", *reading, *(w for flag in own for w in (flag, *own[flag])))
        for (source, reading), own in flags.items()
    ]
    return f"To reconcile them, run `{'` and `'.join(commands)}`, and use the result."


def _fixes(aspect: Aspect, first: Signature, second: Signature) -> Iterator[tuple[Signature, str, list[str]]]:
    """Yield which of the two to convert, with which flag and values. Pixels and rows are never made up."""
    match aspect:
        case "cameras" | "joints" | "joint_names" | "actions" | "action_names":
            kind = aspect.replace("_names", "s")
            fewer, more = sorted((first, second), key=lambda signature: len(_columns(signature, kind)))
            pair = paired if kind == "cameras" else paired_columns
            if pairs := pair(_columns(fewer, kind), _columns(more, kind)):
                yield (
                    more,
                    f"--keep-{kind}",
                    [new if new == old else f"{new}={old}" for new, old in pairs.items()],
                )
        case "image_size":
            fewer, more = sorted((first, second), key=lambda signature: len(signature.cameras))
            shared = {name: name for name in fewer.cameras if name in more.cameras}
            pairs = paired(list(fewer.cameras), list(more.cameras)) or shared
            sizes = [fewer.cameras[name] for name in pairs], [more.cameras[name] for name in pairs.values()]
            smallest = tuple(min(sides) for sides in zip(*sizes[0], *sizes[1], strict=True))
            for signature, own in zip((fewer, more), sizes, strict=True):
                if sizes[0] != sizes[1] and set(own) != {smallest}:
                    yield signature, "--image-size", list(map(str, smallest))
        case "rate" if first.actions.kind == "absolute":
            slower, faster = sorted((first, second), key=lambda signature: signature.actions.rate_hz or 0)
            yield faster, "--resample", [f"{slower.actions.rate_hz:.10g}"]


def _columns(signature: Signature, kind: str) -> tuple[str, ...]:
    """Return the names of its `cameras`, `joints` or `actions`."""
    if kind == "joints":
        return (signature.features[QPOS].names or ()) if QPOS in signature.features else ()
    return tuple(signature.cameras) if kind == "cameras" else signature.actions.names
