"""This module finds the faults that a ranking by oddness cannot see, since many episodes have them.

Each episode's actions are held against its own joints, and groups of episodes against each other.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from robotstack.data.formats import units
from robotstack.data.groups import Split, split
from robotstack.data.mapped_episode import MappedEpisode
from robotstack.data.profiles import Survey
from robotstack.data.tracking import TRAVEL, paired_joints

SHARED = 0.25
"""The share of a folder's episodes from which a fault is the folder's, and may stop a training."""
LONG_WAIT = 1.0  # seconds
_TRAILING_ROWS, _TRAILING_SECONDS = 0.25, 0.015
_LEAST_LEAD, _LONG_LEAD = 0.02, 0.3  # seconds. Servos follow their leaders by 0.05 to 0.2
_CLOSE_FIT = 0.03  # a misfit that leaves the joints a delayed copy of the actions
_OFFSET, _RESTING_OFFSET = 0.06, 0.09  # radians. A limb that leans on the table is pushed off its target
_OTHER_SCALE, _OTHER_UNITS = 1.8, 8.0  # factors. A slow servo may cover only a part of a quick motion
_RARE = 1.5  # a fault of a few episodes must pass its threshold by this factor
_VARIED = ("pose", "pace")  # in which sound episodes differ widely
_LISTED = 3


@dataclass(frozen=True)
class Fault:
    kind: str
    stops: bool
    """Whether the data contradicts itself, as no robot's could, so that nothing should learn from it."""
    episodes: tuple[str, ...]
    text: str
    """A clause that says what is amiss in those episodes."""
    others: tuple[str, ...] = ()
    """The episodes that they differ from, if neither group is known to be the right one."""
    shift: int = 0
    """If the whole folder has the fault, taking each action from so many rows later mends it."""


@dataclass(frozen=True)
class _Measure:
    kind: str
    column: str
    values: np.ndarray
    least: float
    """The smallest difference that matters."""
    wording: str
    """A clause with places for the columns' names, and for the two groups' values."""
    stops_from: float = math.inf
    logarithmic: bool = False
    echo: np.ndarray | None = None
    """Other values, which must differ between the groups by at least half as much."""

    def stops(self, groups: Split) -> bool:
        return bool(abs(groups.medians[0] - groups.medians[1]) >= self.stops_from)


def shared_faults(survey: Survey) -> list[Fault]:
    """Return what is amiss in a folder. Groups that one of its faults explains are not listed again."""
    faults = [*_timing(survey), *_columns(survey), *_waits(survey)]
    for difference in differences(survey):
        causes = [at for at, fault in enumerate(faults) if _explains(fault, difference)]
        for at in causes:  # what may be a robot's habit in all episodes is a contradiction in half of them
            if difference.stops and difference.kind == faults[at].kind:
                faults[at] = replace(faults[at], stops=True)
        if not any(faults[at].stops >= difference.stops for at in causes):
            faults.append(difference)
    return faults


def _explains(fault: Fault, difference: Fault) -> bool:
    """Tell whether one of the two groups has the fault, and the other has not."""
    marked = {*fault.episodes}
    one, other = (len(marked & {*own}) / len(own) for own in (difference.episodes, difference.others))
    return abs(one - other) >= 0.7


def differences(survey: Survey, first: np.ndarray | None = None) -> Iterator[Fault]:
    """Yield the ways in which the episodes fall into two groups. `first` marks one, if they are given."""
    found: list[list[tuple[Split, _Measure]]] = []  # those that divide the episodes alike are together
    for measure in _measures(survey):
        if not (groups := split(measure.values, measure.least, first, steady=measure.kind not in _VARIED)):
            continue
        distance = groups.medians[0] - groups.medians[1]
        echo = measure.values if measure.echo is None else measure.echo
        if (np.median(echo[groups.first]) - np.median(echo[groups.second])) / distance < 0.5:
            continue
        for alike in found:
            known, earlier = alike[0]
            apart = (known.first & groups.second) | (known.second & groups.first)
            if earlier.kind == measure.kind and not 0.15 < apart.mean() < 0.7:
                alike.append((groups, measure))
                break
        else:
            found.append([(groups, measure)])
    for alike in found:
        (groups, measure), *more = sorted(alike, key=lambda pair: not pair[1].stops(pair[0]))
        values = np.exp(groups.medians) if measure.logarithmic else groups.medians
        text = measure.wording.format(*values, column=measure.column)
        text += f", and likewise for {_listing([each.column for _, each in more])}" if more else ""
        one, other = survey.names(groups.first), survey.names(groups.second)
        yield Fault(measure.kind, measure.stops(groups), one, text, other)
        if measure.kind == "units":  # which makes every other measure differ too
            return


def _measures(survey: Survey) -> Iterator[_Measure]:
    first, joints, actions = survey.first, survey.joints, survey.actions
    if (arm := ~joints["gripper"].any(0)).any():
        sizes = np.log(np.median(joints["size"][:, arm], axis=1))
        reach = np.log(np.median(np.abs(joints["mean"][:, arm]) + joints["travel"][:, arm], axis=1) + TRAVEL)
        apart = np.log(_OTHER_UNITS)
        wording = "the joints have other units, with about {0:.3g} against {1:.3g} of them to a radian"
        yield _Measure("units", "", sizes, apart, wording, apart, logarithmic=True, echo=reach)
    if first.absolute_actions:
        wording = "the actions lead the joints by {0:.2f} s against {1:.2f} s"
        yield _Measure("lag", "", survey.leads, max(0.7 / first.rate_hz, 0.04), wording)
        for name, own in zip(first.action_names, actions.T, strict=True):
            wording = "the action {column} moves its joint in opposite directions"
            yield _Measure("sign", name, np.sign(own["gain"]), 2, wording, 2)
            used = own["moves"].mean() > 0.5 > own["gripper"].mean()
            least, stops_from = (2 * _OFFSET / 3, 2 * TRAVEL) if used else (_RESTING_OFFSET, math.inf)
            wording = "the action {column} exceeds its joint by {0:.2f} against {1:.2f}"
            yield _Measure("offset", name, own["offset"], least, wording, stops_from)
    for name, own in zip(first.joint_names, joints.T, strict=True):
        # An arm that is not used, and a hand, rest somewhere else in each sitting.
        size = np.median(own["size"])
        used = np.median(own["travel"]) > TRAVEL * size and not own["gripper"].any()
        least = 0.2 * size if used else 0.5 * max(size, np.abs(own["mean"]).max() * own["gripper"].any())
        wording = "{column} lies around {0:.3g} against {1:.3g} from the start on"
        yield _Measure("pose", name, own["mean"], least, wording, echo=own["start"])
    speeds = np.log([profile.speed for profile in survey.profiles.values()])
    wording = "the joints move at {0:.2g} against {1:.2g} radians a second, as at two different rates"
    yield _Measure("pace", "", speeds, np.log(1.6), wording, logarithmic=True)


def _timing(survey: Survey) -> Iterator[Fault]:
    if not survey.first.absolute_actions:
        return
    rate, leads = survey.first.rate_hz, survey.leads
    arm = survey.actions["moves"] & ~survey.actions["gripper"]
    copied = 2 * (survey.actions["copied"] & arm).sum(1) > arm.sum(1)
    rows = np.where(copied, 0, leads * rate)
    ahead = rows >= min(0.4, _LEAST_LEAD * rate)

    def early(kind: str, stops: bool, chosen: np.ndarray, text: str) -> Iterator[Fault]:
        if chosen.any():
            lead = float(np.median(rows[chosen]))
            shift = math.ceil(0.75 - lead) if ahead.mean() < 0.1 and chosen.mean() >= SHARED else 0
            stops = stops and chosen.mean() >= SHARED
            yield Fault(kind, bool(stops), survey.names(chosen), text.format(-lead / rate), shift=shift)

    text = "the action is a copy of the same row's joints, from which a policy learns to stand still"
    yield from early("copy", True, copied, text)
    # Next to episodes whose actions trail, those that are merely level have the same cause.
    behind = ~copied & ~ahead & ~np.isnan(rows)
    if behind.any() and np.median(rows[behind]) < -max(_TRAILING_ROWS, _TRAILING_SECONDS * rate):
        text = "the actions come {:.2f} s after the motion that they should cause"
        yield from early("lag", True, behind, text)
    elif behind.mean() >= SHARED:
        text = "the actions are level with the joints, which they should lead"
        yield from early("lag", False, behind, text)
    close = survey.misfits < _CLOSE_FIT
    if (late := _beyond(np.where(close, leads, 0), max(_LONG_LEAD, 2.5 / rate))).any():
        text = f"the joints follow the actions only {np.median(leads[late]):.2f} s later, which is a long lag"
        yield Fault("lag", False, survey.names(late), text)


def _columns(survey: Survey) -> Iterator[Fault]:
    first, actions = survey.first, survey.actions
    if not (first.absolute_actions or _pass_for_displacements(survey)):
        return
    gain, offset, crossed = actions["gain"], actions["offset"], actions["follower"] >= 0
    arm = ~actions["gripper"] & ~crossed
    # Columns that are only numbered, or only paired by their place, may rightly be in another order.
    names, joints = units.bare(first.action_names), units.bare(first.joint_names)
    named = all(names[at] == joints[joint] for at, joint in paired_joints(first).items())
    sure = named and not units.only_numbered(names)

    def fault(kind: str, stops: bool, marked: np.ndarray, values: np.ndarray, text: str) -> Iterator[Fault]:
        """`marked` is episodes x actions. The columns that many episodes have marked hide the rest."""
        shared = marked.mean(0) >= SHARED
        if len(columns := np.flatnonzero(shared if shared.any() else marked.any(0))):
            column, *more = columns[np.argsort(-marked[:, columns].sum(0), kind="stable")]
            value = np.sort(values[marked[:, column], column])[marked[:, column].sum() // 2]
            text = text.format(first.action_names[column], value)
            text += f", and likewise for {_listing([first.action_names[at] for at in more])}" if more else ""
            text += "" if first.absolute_actions else ", so the actions pass for displacements (--actions)"
            yield Fault(kind, bool(stops and shared.any()), survey.names(marked[:, columns].max(1)), text)

    followers = np.array([*first.joint_names, ""])[actions["follower"]]
    yield from fault("order", sure, crossed, followers, "the action {} is followed by another joint, {}")
    text = "the action {} has the opposite sign to its joint"
    yield from fault("sign", sure, (gain < 0) & arm, gain, text)
    text = "the action {} rises as its joint falls, so the two count from opposite ends"
    yield from fault("sign", False, (gain < 0) & actions["gripper"], gain, text)
    factors = np.where(arm, np.maximum(np.abs(gain), 1 / np.abs(gain)), 1)
    other_units = sure and (factors > _OTHER_UNITS).mean(0).max() >= SHARED
    text = "the action {} moves {:.3g} times as far as its joint, as if their units differed"
    yield from fault("scale", other_units, _beyond(factors, _OTHER_SCALE), 1 / np.abs(gain), text)
    ignored = actions["ignored"] & sure & ~crossed.any(1, keepdims=True)
    yield from fault("unrelated", False, ignored, gain, "the action {} does not go with its joint")
    least = np.where(actions["moves"] & arm, _OFFSET, _RESTING_OFFSET)
    constant = _beyond(np.where(crossed, 0, np.abs(offset)), np.maximum(least, 5 * actions["scatter"]))
    text = "the action {} is off its joint by a constant {:+.2f}, as after a wrong calibration"
    yield from fault("offset", sure and not first.absolute_actions, constant, offset, text)
    copies = actions["copied"] & arm
    copies &= (2 * copies.sum(1) <= (actions["moves"] & arm).sum(1))[:, None]  # more make the episode a copy
    copies &= copies.mean(0) >= SHARED
    yield from fault("copy", False, copies, gain, "the action {} is a copy of the same row's joint")


def _pass_for_displacements(survey: Survey) -> bool:
    """Targets with a wrong sign, scale or offset lie so far from the joints that a reader infers that."""
    first, close = survey.first, survey.misfits < _CLOSE_FIT
    inferred = isinstance(first, MappedEpisode) and first.resolved.inferred.actions
    followed = close & (survey.leads > 0.5 / first.rate_hz) & (survey.leads < _LONG_LEAD)
    return bool(inferred and followed.mean() >= 0.5)


def _waits(survey: Survey) -> Iterator[Fault]:
    waits = np.array([profile.wait for profile in survey.profiles.values()])
    if (waiting := waits >= LONG_WAIT).mean() >= SHARED:
        text = f"the robot waits for about {np.median(waits[waiting]):.1f} s before it first moves"
        yield Fault("wait", False, survey.names(waiting), f"{text}, and a policy may learn to wait for ever")


def _beyond(values: np.ndarray, least: float | np.ndarray) -> np.ndarray:
    """Mark the episodes that pass a threshold. If they are few, it is higher, since some will by chance."""
    return values > np.where((values > least).mean(0) >= SHARED, least, _RARE * least)


def _listing(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if names[_LISTED:] else "")
