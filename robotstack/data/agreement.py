"""This module refuses data that does not agree, and gives the `data convert` command that reconciles it."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from robotstack.core.features import QPOS, Aspect, Mismatch, Signature, mismatches
from robotstack.core.messages import RobotstackError
from robotstack.data.episode import UNKNOWN_ROBOT


def require_alike(signatures: Sequence[Signature]) -> None:
    """Refuse episodes that cannot be one dataset."""
    kinds: list[Signature] = []
    for signature in signatures:
        if problem := _admit(signature, kinds):
            raise RobotstackError(problem)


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


def _admit(signature: Signature, kinds: list[Signature]) -> str | None:
    """Add it to the kinds of episode that agree with each other, or return why it cannot join them."""
    if signature in kinds:
        return None
    for other in kinds:
        if found := mismatches(other, signature, both_ways=True):
            advice = "No conversion reconciles that. Use them apart: `data select` splits a folder."
            if any(each.aspect == "gripper_action" for each in found):
                advice += " Record the new ones again, with the other gripper_action in the rig file."
            reasons = "; ".join(each.reason for each in found)
            return f"The episodes do not match: {reasons}. {_reconciling(found, other, signature) or advice}"
    kinds.append(signature)
    return None


def _reconciling(found: Sequence[Mismatch], first: Signature, second: Signature) -> str | None:
    """Return the advice that mends every mismatch. Only a signature with a `source` can be converted."""
    aspects = dict.fromkeys(each.aspect for each in found)
    flags: dict[Path, list[str]] = defaultdict(list)
    if "cameras" in aspects:
        if (pairs := _paired_cameras(first, second)) is None:
            return (
                "Their names do not say which camera is which. Name them alike, with "
                "`--keep-cameras NEW=OLD` in `data convert`."
            )
        if any(first.cameras[one] != second.cameras[other] for one, other in pairs.items()):
            aspects["image_size"] = None
    for aspect in aspects:
        fixes = list(_fixes(aspect, first, second))
        if not fixes:
            return None
        for converted, words in fixes:
            if converted.source is None:
                return None
            flags[converted.source] += words
    commands = []
    for source, words in flags.items():
        matched = source.resolve().with_name(f"{source.resolve().stem}_matched")
        commands.append(shlex.join(["robotstack", "data", "convert", str(source), str(matched), *words]))
    return f"To reconcile them, run `{'` and `'.join(commands)}`, and use the result."


def _fixes(aspect: Aspect, first: Signature, second: Signature) -> Iterator[tuple[Signature, list[str]]]:
    """Yield which of the two to convert, and with which flag. Pixels and rows are never made up."""
    rates = first.actions.rate_hz or 0, second.actions.rate_hz or 0
    match aspect:
        case "cameras":
            fewer, more = sorted((first, second), key=lambda signature: len(signature.cameras))
            if pairs := _paired_cameras(fewer, more):
                yield more, ["--keep-cameras", *(f"{new}={old}" for new, old in pairs.items())]
        case "image_size":
            sizes = [*first.cameras.values(), *second.cameras.values()]
            smallest = [min(sides) for sides in zip(*sizes, strict=True)]
            for signature in first, second:
                if set(signature.cameras.values()) != {tuple(smallest)}:
                    yield signature, ["--image-size", *map(str, smallest)]
        case "rate" if first.actions.kind == "absolute":
            yield first if rates[0] > rates[1] else second, ["--resample", f"{min(rates):g}"]
        case "joint_names":
            yield second, ["--joint-names", *(first.features[QPOS].names or ())]
        case "action_names":
            yield second, ["--action-names", *first.actions.names]
        case "task" | "protocol":
            yield second, ["--robot", UNKNOWN_ROBOT]


def _paired_cameras(first: Signature, second: Signature) -> dict[str, str] | None:
    """Return the second's name for each camera that both have, or None if the names leave that in doubt."""
    theirs = {_view(camera): camera for camera in second.cameras}
    pairs = {camera: theirs[_view(camera)] for camera in first.cameras if _view(camera) in theirs}
    if len(first.cameras) == len(second.cameras) == 1:
        return dict(zip(first.cameras, second.cameras, strict=True))
    # Where each has a camera left over, those may be one view under two names, or two views.
    return pairs if len(pairs) == min(len(first.cameras), len(second.cameras)) else None


def _view(camera: str) -> str:
    """Return our name for a camera, which ALOHA's recorder calls cam_high or cam_left_wrist, for example."""
    return "top" if camera == "cam_high" else camera.removeprefix("cam_")
