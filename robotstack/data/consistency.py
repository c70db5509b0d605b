"""This module words the faults that episodes share, with their cures, and stops a training on the worst."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from robotstack.core.messages import RobotstackError, warn
from robotstack.data.episode import Episode
from robotstack.data.profiles import Profile, Survey
from robotstack.data.shared_faults import Fault, differences, shared_faults
from robotstack.data.source import Source, open_source

_BY_HAND = {
    "copy": "Check what the recorder stores as the action.",
    "lag": "Check that the recorder stores each action with the observation before it.",
    "order": "In `data convert`, --keep-actions or --keep-joints NEW=OLD moves columns to their places.",
    "scale": "Check --action and --qpos, and what the recorder stores.",
    "unrelated": "Check that motor, and which columns the recorder stores.",
    "sign": "Check the leader's calibration, and what the recorder stores.",
    "offset": "Check the leader's calibration.",
}


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    """An error means that the folder is not fit for training."""
    kind: str
    file: str
    """An episode's name, or the folder's."""
    message: str
    """A whole message, with the file's name or path in it."""
    episodes: tuple[str, ...] = ()
    """Those of a folder that have the fault, or that form the smaller of two groups."""


def require_consistent(episodes: Sequence[Episode], *, trusted: bool = False) -> None:
    """Warn of the faults that episodes share, and refuse any that contradict themselves, unless `trusted`.

    The episodes may come from several folders that agree. No frame is read.
    """
    folders: dict[Path, list[Episode]] = defaultdict(list)
    for episode in episodes:
        folders[episode.source].append(episode)
    surveys = {path: survey_of((each.name, each) for each in own) for path, own in folders.items()}
    errors = []
    for path, survey in surveys.items():
        faults = shared_faults(survey)
        found = [finding(fault, path, len(survey.profiles)) for fault in faults]
        if not trusted and any(fault.stops for fault in faults):
            errors += _with_cures(path) or [each.message for each in found if each.severity == "error"]
            continue
        for each in found:
            warn(f"{each.message} `data check` says more.")
    for each in compare_folders(surveys):
        if each.severity == "error" and not trusted:
            errors.append(each.message)
        else:
            warn(each.message)
    if errors:
        raise RobotstackError(f"{' '.join(errors)} If the data is right as it is, give --trust-data True.")


def survey_of(episodes: Iterable[tuple[str, Episode]]) -> Survey:
    profiles = {}
    for name, episode in episodes:
        profiles[name] = Profile.of(episode)
    return Survey(episode, profiles)


def _with_cures(path: Path) -> list[str]:
    """A cure is for the whole folder, and a training may have been given only a part of it."""
    source = open_source(path)
    survey = survey_of(source.open_all()[0].items())
    faults = (fault for fault in shared_faults(survey) if fault.stops)
    return [finding(fault, path, len(survey.profiles), source).message for fault in faults]


def finding(fault: Fault, path: Path, total: int, source: Source | None = None) -> Finding:
    """Word a fault of `total` episodes. With their source, give their numbers and a command to cure it."""
    numbers = {name: number for number, name in source.numbered().items()} if source else {}

    def spans(names: Sequence[str]) -> list[str]:
        return number_spans(numbers[name] for name in names)

    def listed(names: Sequence[str]) -> str:
        return f" ({' '.join(spans(names))})" if source else ""

    own, others = fault.episodes, fault.others
    whole = not others and len(own) >= 0.9 * total  # the rest may be too short to tell
    if others:
        text = f"{len(own)} episodes{listed(own)} differ from {len(others)}{listed(others)}: {fault.text}."
    else:
        text = f"in {len(own)} of {total} episodes{listed(own) if len(own) < total else ''}, {fault.text}."
    if source and fault.shift:
        given = source.first_mapped and source.first_mapped.resolved.mapping.action_offset
        command = cure(source, "convert", "shifted", "--action-offset", str(fault.shift + (given or 0)))
        text += f" To take each action from a later row, run `{command}`, and use the result."
    elif source and fault.kind == "wait":
        text += f" To cut the waits, run `{cure(source, 'trim', 'trimmed')}`."
    elif source and others:
        text += " Watch both groups in `data show`. If one is wrong, `data select` leaves it out."
    elif source and not whole:
        text += f" To leave them out, run `{cure(source, 'select', 'kept', '--drop', *spans(own))}`."
    elif not others and fault.kind in _BY_HAND:
        text += f" {_BY_HAND[fault.kind]}"
    marked = min(own, others or own, key=len)
    return Finding("error" if fault.stops else "warning", fault.kind, path.name, f"{path}: {text}", marked)


def cure(source: Source, verb: str, suffix: str, *flags: str) -> str:
    """Return a command that copies the colours and numbers as they were checked, even if no file states them.

    It is left to ask for what the data contradicts, and for a LeRobot driver's units, which move a robot.
    """
    first, reading = source.first_mapped, []
    for name in "colours", "units":
        doubted = name in source.contradictions or (name == "units" and first and first.from_driver)
        if first and name in first.unsettled and not doubted:
            reading += [f"--{name}", getattr(first.resolved.mapping, name)]
    return source.command(verb, suffix, *reading, *flags)


def compare_folders(surveys: Mapping[Path, Survey]) -> Iterator[Finding]:
    """Hold each folder against the first. They must have as many joints and actions, and one rate."""
    (path, survey), *rest = surveys.items()
    for other_path, other in rest:
        profiles = [*survey.profiles.values(), *other.profiles.values()]
        both = Survey(survey.first, {str(place): profile for place, profile in enumerate(profiles)})
        # A simulator rightly differs from its robot in lag, pace and sag.
        alike = is_simulated(survey.first) == is_simulated(other.first)
        for fault in differences(both, np.arange(len(profiles)) < len(survey.profiles)):
            if alike or fault.kind in ("units", "sign"):
                message = f"{path} differs from {other_path}: {fault.text}. Check how each was recorded."
                yield Finding("error" if fault.stops else "warning", fault.kind, other_path.name, message)


def is_simulated(episode: Episode) -> bool:
    spec = episode.info.spec
    return bool(episode.info.notes.get("sim") or (spec and spec.simulated))


def number_spans(numbers: Iterable[int]) -> list[str]:
    """Return the numbers as `--drop` takes them, such as 0 4 7-9."""
    runs = (list(run) for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return [f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs]
