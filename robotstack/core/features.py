"""This module describes what a policy takes and gives, and checks that two such descriptions agree.

A robot, an episode and a checkpoint each have a `signature`. In all of these types, None stands for what
the source does not say, and agrees with anything.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

QPOS, STATE, TASK, IMAGES = "qpos", "state", "task", "images."
"""The names of the features. A camera's is `IMAGES` and then the camera's own name."""

Readings = tuple[float, float]
"""What a device reads where we read 0, and where we read 1."""
UNCHANGED: Readings = (0.0, 1.0)
DEGREES: Readings = (0.0, 180 / math.pi)

_PLACEHOLDER = re.compile(r"(joint|action)_\d+|arm\d+_\w+")
_WHEN = "when the data is converted or the checkpoint imported"


@dataclass(frozen=True)
class Feature:
    """A feature is one named input of a policy."""

    kind: Literal["joints", "state", "image", "text"]
    shape: tuple[int, ...] | None
    """That of one observation's value, such as height x width x 3."""
    units: str | None = None
    names: tuple[str, ...] | None = None
    """A name for each number of a vector."""

    @property
    def dtype(self) -> str:
        """Return its type in a batch, where a sentence has become the number of a task."""
        return {"image": "uint8", "text": "int64"}.get(self.kind, "float32")


@dataclass(frozen=True)
class ActionSpace:
    """An action space says what the numbers of an action mean."""

    names: tuple[str, ...]
    kind: Literal["absolute", "relative"] | None = None
    """An absolute action is a target for the joints, and a relative one is a displacement or a force."""
    rate_hz: float | None = None
    gripper_action: str | None = None
    """What a gripper's action is a fraction of."""
    device_units: tuple[Readings, ...] | None = None
    usual: tuple[tuple[float, float], ...] = ()
    """For each action of a policy or a recording, a low and a high value that are usual for it."""
    limits: tuple[tuple[float, float], ...] = ()
    """For each joint target of a real robot, the lowest and the highest that its guard lets through."""


@dataclass(frozen=True)
class Signature:
    """A signature holds the features and the action space of a robot, an episode or a policy."""

    owner: str = field(compare=False)
    """Whose signature it is, as a message names it: `the robot`, for example."""
    features: Mapping[str, Feature]
    actions: ActionSpace
    task: str | None = None
    protocol: str | None = None
    is_robot: bool = False
    """A robot would move by what it is sent, so numbered columns never pass for its named joints."""
    source: Path | None = field(default=None, compare=False)
    """The folder or file of an episode's dataset."""
    flags: tuple[str, ...] = field(default=(), compare=False)
    """The flags with which that was read."""

    @property
    def cameras(self) -> dict[str, tuple[int, ...]]:
        """Return each camera's height and width."""
        return {
            name.removeprefix(IMAGES): feature.shape[:2]
            for name, feature in self.features.items()
            if feature.kind == "image" and feature.shape
        }


def observed_features(
    joint_names: Sequence[str], cameras: Mapping[str, tuple[int, int]], state_size: int | None = 0
) -> dict[str, Feature]:
    """Return the features of observations with these parts. A `state_size` of None is one of any size."""
    features = {}
    if joint_names:
        features[QPOS] = Feature("joints", (len(joint_names),), "radians and metres", tuple(joint_names))
    if state_size != 0:
        features[STATE] = Feature("state", None if state_size is None else (state_size,))
    for camera, size in cameras.items():
        features[IMAGES + camera] = Feature("image", (*size, 3), "RGB from 0 to 255")
    return features


Aspect = Literal[
    "cameras",
    "image_size",
    "joints",
    "joint_names",
    "state",
    "actions",
    "action_names",
    "rate",
    "action_kind",
    "gripper_action",
    "units",
    "task",
    "protocol",
]


class Mismatch(NamedTuple):
    aspect: Aspect
    reason: str
    """A clause that gives both values, and whose they are."""


def mismatches(needed: Signature, offered: Signature, *, both_ways: bool = False) -> list[Mismatch]:
    """List the reasons why `offered` cannot stand in for `needed`. With none, the two agree.

    `offered` may have spare features, as a robot has cameras that a policy ignores, unless `both_ways`.
    """
    found = [*_missing_features(needed, offered)]
    if both_ways:
        found += _missing_features(offered, needed)

    def compare(aspect: Aspect, subject: str, ours: str | None, theirs: str | None) -> None:
        if ours and theirs and ours != theirs:
            reason = f"{subject} is {ours} for {needed.owner}, and {theirs} for {offered.owner}"
            found.append(Mismatch(aspect, reason))

    for name in (name for name in needed.features if name in offered.features):
        one, other = needed.features[name], offered.features[name]
        if one.names and other.names:
            found += _unlike_names("joint", one.names, other.names, needed, offered)
        elif one.shape and other.shape:
            sizes = (" x ".join(map(str, shape[:2])) for shape in (one.shape, other.shape))
            aspect: Aspect = "image_size" if one.kind == "image" else "state"
            compare(aspect, f"the size of {name.removeprefix(IMAGES)}", *sizes)
    ours, theirs = needed.actions, offered.actions
    found += _unlike_names("action", ours.names, theirs.names, needed, offered)
    if ours.rate_hz and theirs.rate_hz and abs(ours.rate_hz - theirs.rate_hz) > 1e-3:
        compare("rate", "the rate", f"{ours.rate_hz:.7g} Hz", f"{theirs.rate_hz:.7g} Hz")
    compare("action_kind", "the kind of action", ours.kind, theirs.kind)
    compare("gripper_action", "gripper_action", ours.gripper_action, theirs.gripper_action)
    if len(ours.names) == len(theirs.names):
        reasons = (_other_units(column, needed, offered, both_ways) for column in range(len(ours.names)))
        if reason := next(filter(None, reasons), None):
            found.append(Mismatch("units", reason))
    compare("task", "the task", needed.task, offered.task)
    if not any(each.aspect == "task" for each in found):
        compare("protocol", "the protocol", needed.protocol, offered.protocol)
    return found


def _missing_features(needed: Signature, offered: Signature) -> Iterator[Mismatch]:
    if lacking := [camera for camera in needed.cameras if camera not in offered.cameras]:
        has = ", ".join(offered.cameras) or "none"
        reason = f"{needed.owner} has the camera {lacking[0]}, and {offered.owner} has {has}"
        yield Mismatch("cameras", reason)
    if QPOS in needed.features and QPOS not in offered.features:
        yield Mismatch("joints", f"{needed.owner} has joint readings, and {offered.owner} has none")
    if STATE in needed.features and STATE not in offered.features:
        yield Mismatch("state", f"{needed.owner} has a simulator's privileged state, unlike {offered.owner}")


def are_numbered(names: Sequence[str]) -> bool:
    """Tell whether these only stand in for names that a file does not give."""
    return all(map(_PLACEHOLDER.fullmatch, names))


def _unlike_names(
    kind: Literal["joint", "action"],
    ours: Sequence[str],
    theirs: Sequence[str],
    needed: Signature,
    offered: Signature,
) -> Iterator[Mismatch]:
    if len(ours) != len(theirs):
        reason = f"{needed.owner} has {len(ours)} {kind}s, and {offered.owner} has {len(theirs)}"
        yield Mismatch("joints" if kind == "joint" else "actions", reason)
        return
    # Columns of the same name in different places are in another order, even if they are only numbered.
    moved = any(one != other and one in theirs for one, other in zip(ours, theirs, strict=True))
    if ours == theirs or ((are_numbered(ours) or are_numbered(theirs)) and not (offered.is_robot or moved)):
        return
    one, other = next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
    reason = f"{needed.owner} has the {kind} {one} where {offered.owner} has {other}"
    if offered.is_robot and one == f"{other}.pos":  # as LeRobot's drivers name a joint
        reason += f" (--units, {_WHEN})"
    elif offered.is_robot and one.startswith(f"{kind}_"):
        reason += f" (--joint-names and --units, {_WHEN})"
    yield Mismatch("joint_names" if kind == "joint" else "action_names", reason)


def _other_units(column: int, needed: Signature, offered: Signature, both_ways: bool) -> str | None:
    """A guard would clamp an action in other units, and so drive the joint to an end of its travel."""
    ours, theirs = needed.actions.device_units, offered.actions.device_units
    subject = f"{needed.owner}'s {needed.actions.names[column]}"
    unit = ours[column] if ours else UNCHANGED
    other = theirs[column] if ours and theirs else unit
    # A column that was not converted may be in any of our units, so only a dataset needs it to be alike.
    if not np.allclose(unit, other) and (both_ways or UNCHANGED not in (unit, other)):
        hint = " (use_degrees, `unit` and `ends` in the robot's file)" if offered.is_robot else ""
        return f"{subject} is {_in_words(unit)}, and {offered.owner}'s is {_in_words(other)}{hint}"
    if not offered.actions.limits:
        return None
    low, high = offered.actions.limits[column]
    if unit != UNCHANGED and ((low, high) == (0, 1) if unit == DEGREES else low < 0 or high > 1):
        return f"{subject} is {_in_words(unit)}, and {offered.owner}'s runs from {low:.3g} to {high:.3g}"
    least, most = needed.actions.usual[column] if needed.actions.usual else (low, high)
    if least < low - (high - low) or most > high + (high - low):
        return (
            f"{subject} ranges from {least:.3g} to {most:.3g}, far outside {offered.owner}'s {low:.3g} to "
            f"{high:.3g}, so it is in other units (--units and --gripper-range, {_WHEN})"
        )
    return None


def _in_words(unit: Readings) -> str:
    return "an angle" if unit == DEGREES else f"a fraction of the range {unit[0]:g} to {unit[1]:g}"
