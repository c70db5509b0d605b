"""What episodes must have in common to be one dataset, and the command that reconciles those that differ."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robotstack.core.config import differences
from robotstack.core.errors import RobotstackError
from robotstack.data.episode import UNKNOWN_ROBOT, Episode

_PLACEHOLDER = re.compile(r"(joint|action)_\d+|arm\d+_\w+")
_TITLES = {
    "cameras": "the list of cameras",
    "sizes": "the image size",
    "joints": "the number of joints",
    "actions": "the number of actions",
    "joint_names": "the name of joint",
    "action_names": "the name of action",
    "rate": "the rate in Hz",
    "kind": "the kind of action",
    "gripper_action": "gripper_action",
    "device_units": "what the device reads at our 0 and 1",
    "task": "the task",
    "protocol": "the protocol",
}


@dataclass(frozen=True)
class Layout:
    label: str
    source: Path
    values: dict[str, Any]
    """Under the keys of `_TITLES`. None stands for what the file does not say, and agrees with anything."""

    @classmethod
    def of(cls, episode: Episode) -> "Layout":
        spec = episode.info.spec
        named = spec if spec and spec.name != UNKNOWN_ROBOT else None
        values = {
            "cameras": sorted(episode.cameras),
            "sizes": dict(sorted(episode.image_sizes.items())),
            "joints": len(episode.joint_names),
            "actions": len(episode.action_names),
            "joint_names": names_by_number(episode.joint_names),
            "action_names": names_by_number(episode.action_names),
            "rate": episode.rate_hz,
            "kind": "absolute" if episode.absolute_actions else "relative",
            "gripper_action": spec.gripper_action if spec else None,
            "device_units": spec.device_units if spec else None,
            "task": named.name if named else None,
            "protocol": (named.protocol or "none") if named else None,
        }
        return cls(str(episode.path.parent / episode.name), episode.source, values)


def names_by_number(names: Sequence[str]) -> dict[str, str] | None:
    """None for placeholders, which agree with any names."""
    if all(map(_PLACEHOLDER.fullmatch, names)):
        return None
    return {str(number): name for number, name in enumerate(names)}


class Agreement:
    """What the episodes so far have in common."""

    def __init__(self) -> None:
        self._stated: dict[str, Layout] = {}
        """By key, the first layout that has a value for it."""

    def add(self, layout: Layout) -> None:
        """Raises if it differs from those before, and then leaves it out."""
        stated = {key: layout for key, value in layout.values.items() if value is not None}
        conflicts = {
            key: other
            for key, other in self._stated.items()
            if key in stated and other.values[key] != layout.values[key]
        }
        if conflicts:
            raise RobotstackError(_explanation(layout, conflicts))
        self._stated = stated | self._stated

    def value(self, key: str) -> Any:
        return self._stated[key].values[key] if key in self._stated else None

    @property
    def gripper_action(self) -> str | None:
        return self.value("gripper_action")


def conflict(first: Layout, second: Layout) -> str | None:
    """The first thing that keeps them from being one dataset, in words."""
    stated = (key for key in _TITLES if first.values[key] is not None and second.values[key] is not None)
    found = (
        text for key in stated for text in differences(first.values[key], second.values[key], _TITLES[key])
    )
    return next(found, None)


def outvoted(layouts: Sequence[Layout]) -> dict[int, str]:
    """By position, why each of those that differ from the commonest layout does."""
    counts = Counter(repr(layout.values) for layout in layouts)
    agreement, reasons = Agreement(), {}
    for position, layout in sorted(enumerate(layouts), key=lambda item: -counts[repr(item[1].values)]):
        try:
            agreement.add(layout)
        except RobotstackError as error:
            reasons[position] = str(error)
    return dict(sorted(reasons.items()))


def _explanation(layout: Layout, conflicts: dict[str, Layout]) -> str:
    # Names cannot match where their numbers do not, nor sizes where the cameras do not.
    implied = {"cameras": "sizes", "joints": "joint_names", "actions": "action_names", "task": "protocol"}
    keys = [key for key in _TITLES if key in conflicts and key not in map(implied.get, conflicts)]
    found = [next(differences(conflicts[key].values[key], layout.values[key], _TITLES[key])) for key in keys]
    opening = f"{layout.label} does not match {conflicts[keys[0]].label}: {'; '.join(found)}."
    flags: dict[Path, dict[str, list[str]]] = defaultdict(dict)
    for key in conflicts:
        fixes = list(_fixes(key, conflicts[key], layout))
        if not fixes and key in keys:
            hint = " Record the new ones again, with the other gripper_action in the rig file."
            return (
                f"{opening} No conversion reconciles that. Use them apart: `data select` splits a "
                f"folder.{hint if key == 'gripper_action' else ''}"
            )
        for changed, flag, words in fixes:
            flags[changed.source][flag] = words
    commands = []
    for source, own in flags.items():
        matched = source.resolve().with_name(f"{source.resolve().stem}_matched")
        words = [word for flag, values in own.items() for word in (flag, *values)]
        commands.append(shlex.join(["robotstack", "data", "convert", str(source), str(matched), *words]))
    return f"{opening} To reconcile them, run `{'` and `'.join(commands)}`, and use the result."


def _fixes(key: str, first: Layout, second: Layout) -> Iterator[tuple[Layout, str, list[str]]]:
    """Which of the two to convert, with which flag and values. Pixels and rows are never made up."""
    wanted, found = first.values[key], second.values[key]
    match key:
        case "cameras" if len(wanted) == len(found):
            renamed = zip(*(sorted({*a} - {*b}) for a, b in ((wanted, found), (found, wanted))), strict=True)
            yield second, "--keep-cameras", [*sorted({*wanted} & {*found}), *map("=".join, renamed)]
        case "cameras":
            fewer, more = sorted((first, second), key=lambda layout: len(layout.values[key]))
            if common := sorted({*wanted} & {*found}):
                yield from (
                    (one, "--keep-cameras", common) for one in (fewer, more) if one.values[key] != common
                )
            elif fewer.values[key]:
                pairs = zip(fewer.values[key], more.values[key], strict=False)
                yield more, "--keep-cameras", list(map("=".join, pairs))
        case "sizes" if wanted and found:
            smallest = min([*wanted.values(), *found.values()])
            for layout in first, second:
                if set(layout.values[key].values()) != {smallest}:
                    yield layout, "--image-size", list(map(str, smallest))
        case "rate" if first.values["kind"] == "absolute":
            yield first if wanted > found else second, "--resample", [f"{min(wanted, found):g}"]
        case "joint_names" | "action_names" if len(wanted) == len(found):
            yield second, f"--{key.replace('_', '-')}", list(wanted.values())
        case "task" | "protocol":
            yield second, "--robot", [UNKNOWN_ROBOT]
