"""This module settles an episode's mapping: what the user gave, else what the file states, else its preset.

For a layout that no preset knows, it lists what the file holds, guesses, and gives the command that reads it.
"""

import math
import re
import shlex
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robotstack.core.messages import unknown_name
from robotstack.data.formats import presets, units
from robotstack.data.formats.evidence import Clock, find_clock, follows, rates_differ
from robotstack.data.formats.mapping import (
    ARRAY_FIELDS,
    COLUMN_FIELDS,
    DatasetMapping,
    data_command,
    mapping_path,
)
from robotstack.data.formats.presets import CUSTOM, PRESETS, Preset
from robotstack.data.formats.raw import RawEpisode, Table, UnreadableEpisode, is_encoded, is_table

FALLBACK = DatasetMapping(colours="rgb", units="other", rate=30.0)
"""The settings for looking at a source whose files and preset leave them open."""
_LISTED = 60
_ACTION = re.compile(r"action|(?<![a-z])act(?![a-z])|cmd|command|target|ctrl|control|master|leader", re.I)
_JOINTS = re.compile(r"qpos|joint|(?<![a-z])q(?![a-z])|angle", re.I)
_STATE = re.compile(r"state|proprio|pos|obs|puppet|follower", re.I)
_GRIPPER = re.compile(r"grip|finger|effector\.position", re.I)
_NEITHER = re.compile(
    r"vel|effort|torque|force|current|time|index|reward|done|terminal|success|next|initial|prev|base|cam|"
    r"depth|compress|_dim|intrinsic|extrinsic",
    re.I,
)
_ENDS = "terminals", "timeouts", "meta/episode_ends", "episode_ends"


@dataclass(frozen=True)
class Resolved:
    source: Path
    preset: Preset
    given: DatasetMapping
    mapping: DatasetMapping
    inferred: DatasetMapping
    """The settings that were worked out from the data. The first episode decides all but the rate."""
    assumed: tuple[str, ...]
    """The settings that only the preset vouches for."""
    unsettled: tuple[str, ...]
    """The settings that are only `FALLBACK`'s."""
    opencv: bool
    """Whether encoded frames have red and blue swapped, and raw ones do not."""
    clock: Clock | None


def resolve(raw: RawEpisode, given: DatasetMapping, first: Resolved | None, source: Path) -> Resolved:
    """Settle the mapping. `first` is what an earlier episode of the same source resolved to."""
    preset = _choose_preset(raw, given, source)
    stated = DatasetMapping(rate=_stated_rate(raw))
    known = preset.mapping | stated | given
    clock = None if raw.exported_info else _clock(raw, known, given)
    if not (first and first.preset == preset):
        inferred = _infer(raw, known, stated | given, clock)
    elif (inferred := first.inferred).rate and clock and rates_differ(clock.rate_hz, inferred.rate):
        inferred = replace(inferred, rate=clock.rate_hz)
    mapping = preset.mapping | inferred | stated | given
    unsettled = tuple(name for name in FALLBACK.settings() if getattr(mapping, name) is None)
    opencv = preset.opencv and not given.colours
    vouched = {*(inferred | stated | given).settings(), *unsettled}
    if raw.exported_info:  # our own export is written as its preset reads it
        vouched |= {"colours", "units", "actions"}
    assumed = tuple(name for name in preset.mapping.settings() if name not in vouched)
    return Resolved(source, preset, given, FALLBACK | mapping, inferred, assumed, unsettled, opencv, clock)


def _choose_preset(raw: RawEpisode, given: DatasetMapping, source: Path) -> Preset:
    if given.preset and given.preset not in PRESETS:
        raise unknown_name("preset", given.preset, PRESETS)
    fitting = (each for each in PRESETS.values() if all(_holds(raw, mark) for mark in each.requires))
    preset = PRESETS[given.preset] if given.preset else next(fitting, CUSTOM)
    for name in ARRAY_FIELDS:
        for entry in getattr(given, name) or ():
            if not raw.find(entry) and not raw.select(entry.rpartition("=")[2])[0]:
                raise UnreadableEpisode(
                    f"{raw.label} has no array {entry!r}, which the mapping gives for {name}. "
                    f"{_contents(raw)}"
                )
    if not raw.selected((preset.mapping | given).action):
        raise UnreadableEpisode(_advice(raw, given, source))
    return preset


def _holds(raw: RawEpisode, mark: str) -> bool:
    pattern, _, wanted = mark.partition("=")
    found = [raw.arrays[key].shape[-1:] for key in raw.find(pattern)]
    if not wanted:
        return bool(found) or raw.value(pattern) is not None
    return str(found[0][0] if found and found[0] else raw.value(pattern)) == wanted


def _clock(raw: RawEpisode, mapping: DatasetMapping, given: DatasetMapping) -> Clock | None:
    shapes = [raw.arrays[key].shape for key in raw.selected(mapping.action)]
    return find_clock(raw, min((shape[0] for shape in shapes if shape), default=0), given.time)


def _infer(
    raw: RawEpisode, mapping: DatasetMapping, settled: DatasetMapping, clock: Clock | None
) -> DatasetMapping:
    found: dict[str, Any] = {"rate": clock.rate_hz if clock and not settled.rate else None}
    if settled.qpos is None and mapping.qpos != () and not raw.selected(mapping.qpos):
        taken = raw.selected(key for name in COLUMN_FIELDS for key in getattr(mapping, name) or ())
        found["qpos"] = tuple(_guess_qpos(raw, taken)) or None
    qpos = found.get("qpos") or mapping.qpos
    with suppress(ValueError):  # which reading the episode reports in full
        if mapping.actions is None:
            action, joints = Table(raw, mapping.action), Table(raw, qpos)
            rows = min((action.lengths | joints.lengths).values())
            absolute = follows(action.read(0, rows), joints.read(0, rows))
            found["actions"] = "absolute" if absolute else "relative"
    with suppress(ValueError):
        if mapping.units is None:
            joints = Table(raw, qpos)
            found["units"] = units.counted_in(joints.names(), joints.read(0, joints.rows))
    return DatasetMapping(**found)


def _stated_rate(raw: RawEpisode) -> float | None:
    candidates = [raw.value(presets.RATE_KEYS)]
    for keys in presets.PERIOD_KEYS:
        factors = [raw.value(key) for key in keys]
        if all(isinstance(factor, int | float) and factor > 0 for factor in factors):
            candidates.append(round(1 / math.prod(factors), 3))
    rates = (rate for rate in candidates if isinstance(rate, int | float) and 0.01 <= rate <= 10_000)
    return next(rates, None)


def _contents(raw: RawEpisode) -> str:
    width, lines = max(map(len, raw.arrays), default=0), ["It holds:"]
    for key, array in list(raw.arrays.items())[:_LISTED]:
        kind = "bytes or text" if array.dtype.kind in "OS" else array.dtype
        lines.append(f"  {key:<{width}}  {kind} {array.shape}")
    if len(raw.arrays) > _LISTED:
        lines.append(f"  and {len(raw.arrays) - _LISTED} more")
    return "\n".join(lines) if raw.arrays else "It holds no arrays."


def _advice(raw: RawEpisode, given: DatasetMapping, source: Path) -> str:
    problem = f"{raw.label} is intact, but robotstack does not know which array is its action."
    opening = f"{problem} {_contents(raw)}"
    candidates = _tables(raw)
    named = [key for key in candidates if _ACTION.search(key)]
    if not (action := _pick(named) or candidates[:1]):
        return (
            f"{opening}\nNone is a table that could be an action. Check the path, or give --episode-groups."
        )
    guess = {
        "action": action,
        "qpos": _guess_qpos(raw, action) or [key for key in candidates if key not in {*action, *named}][:1],
        "cameras": list(filter(raw.is_colour_camera, raw.arrays)),
        "episode-ends": [key for key in _ENDS if key in raw.arrays and not raw.part],
    }
    guess = {
        flag: keys for flag, keys in guess.items() if keys and getattr(given, flag.replace("-", "_")) is None
    }
    in_words = "; ".join(f"{flag} from {' and '.join(keys)}" for flag, keys in guess.items())
    lines = [opening, f"Our best guess: {in_words}."]
    if others := [f"--action {shlex.quote(key)}" for key in named if key not in action]:
        lines.append(f"The action could also be: {', or '.join(others)}.")
    words = [word for flag, keys in guess.items() for word in (f"--{flag}", *keys)]
    if not (given.rate or _stated_rate(raw) or _clock(raw, DatasetMapping(action=tuple(action)), given)):
        lines.append(f"It stores no rate, so put the true one in place of {FALLBACK.rate:g}.")
        words += ["--rate", f"{FALLBACK.rate:g}"]
    command = data_command("convert", source, "converted", *given.flags(), *words)
    lines.append(f"To read it in place, put these settings in {mapping_path(source)}. To convert it:")
    return "\n".join([*lines, f"  {command}"])


def _guess_qpos(raw: RawEpisode, taken: Collection[str]) -> list[str]:
    free = [key for key in _tables(raw) if key not in taken and not _ACTION.search(key)]
    return _pick([key for key in free if any(word.search(key) for word in (_JOINTS, _STATE, _GRIPPER))])


def _tables(raw: RawEpisode) -> list[str]:
    """Return the arrays that have about as many rows as most, and could be joints or actions."""
    tables = {
        key: array
        for key, array in raw.arrays.items()
        if is_table(array) and len(array.shape) <= 2 and math.prod(array.shape) and not is_encoded(array)
    }
    rows = Counter(map(len, tables.values())).most_common(1)
    return [
        key
        for key, array in tables.items()
        if abs(len(array) - rows[0][0]) <= 1
        and not _NEITHER.search(key)
        and (math.prod(array.shape[1:]) > 1 or _GRIPPER.search(key))
    ]


def _pick(keys: list[str]) -> list[str]:
    """Pick one array, preferably of joints, with its twins of other arms, and each arm's gripper after it."""
    arms = [key for key in keys if not _GRIPPER.search(key)]
    if not arms:
        return []
    best = min(arms, key=lambda key: (not _JOINTS.search(key), len(key)))
    twins = [key for key in arms if _split_side(key)[0] == _split_side(best)[0]]
    grippers = [key for key in keys if _GRIPPER.search(key)]
    gripper = min(grippers, key=len, default="")
    grippers = [key for key in grippers if _split_side(key)[0] == _split_side(gripper)[0]]
    return sorted(twins + grippers, key=lambda key: (_split_side(key)[1] or ["~"], key in grippers))


def _split_side(key: str) -> tuple[str, list[str]]:
    """Return the name without what tells one arm from another, and that part."""
    side = r"left|right|\d+"
    return re.sub(side, "", key.lower()), re.findall(side, key.lower())
