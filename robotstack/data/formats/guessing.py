"""For a layout that no preset knows: what the file holds, our best guess, and the command that reads it."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from robotstack.data.formats.columns import is_table
from robotstack.data.formats.frames import is_colour_camera, is_encoded
from robotstack.data.formats.mapping import mapping_path
from robotstack.data.formats.raw import Array, RawEpisode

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
_FIRST_GUESS_HZ = 30


def contents(raw: RawEpisode) -> str:
    width = max(map(len, raw.arrays), default=0)
    lines = [
        f"  {key:<{width}}  {_type_name(array)} {array.shape}"
        for key, array in list(raw.arrays.items())[:_LISTED]
    ]
    if len(raw.arrays) > _LISTED:
        lines.append(f"  and {len(raw.arrays) - _LISTED} more")
    return "\n".join(["It holds:", *lines]) if lines else "It holds no arrays."


def _type_name(array: Array) -> str:
    return "bytes or text" if array.dtype.kind in "OS" else str(array.dtype)


def advice(raw: RawEpisode, source: Path, rate: float | None) -> str:
    candidates = _tables(raw)
    named = [key for key in candidates if _ACTION.search(key)]
    action = _pick(named) or candidates[:1]
    lines = [
        f"{raw.label} is intact, but robotstack does not know which array is its action. {contents(raw)}"
    ]
    if not action:
        return (
            f"{lines[0]}\nNone is a table that could be an action. Check the path, or give --episode-groups."
        )
    qpos = guess_qpos(raw, action) or [key for key in candidates if key not in {*action, *named}][:1]
    guess = {
        "action": action,
        "qpos": list(qpos),
        "cameras": [k for k in raw.arrays if is_colour_camera(raw, k)],
    }
    guess["episode-ends"] = [key for key in _ENDS if key in raw.arrays and not raw.part]
    guess = {flag: keys for flag, keys in guess.items() if keys}
    lines.append(f"Our best guess: {'; '.join(f'{flag} from {_and(keys)}' for flag, keys in guess.items())}.")
    if others := [key for key in named if key not in action]:
        lines.append(
            f"The action could also be: {', or '.join(f'--action {shlex.quote(k)}' for k in others)}."
        )
    words = [word for flag, keys in guess.items() for word in (f"--{flag}", *keys)]
    if not rate:
        lines.append(f"It stores no rate, so put the true one in place of {_FIRST_GUESS_HZ}.")
        words += ["--rate", str(_FIRST_GUESS_HZ)]
    whole = source.resolve()
    command = ["robotstack", "data", "convert", str(source), str(whole.with_name(f"{whole.stem}_converted"))]
    lines.append(f"To read it in place, put these settings in {mapping_path(source)}. To convert it:")
    return "\n".join([*lines, f"  {shlex.join(command + words)}"])


def guess_qpos(raw: RawEpisode, taken: Collection[str]) -> tuple[str, ...]:
    free = [key for key in _tables(raw) if key not in taken and not _ACTION.search(key)]
    return tuple(
        _pick([key for key in free if any(word.search(key) for word in (_JOINTS, _STATE, _GRIPPER))])
    )


def _tables(raw: RawEpisode) -> list[str]:
    """The arrays that have about as many rows as most, and could be joints or actions."""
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
    """One array, preferably of joints, with its twins of the other arms, and each arm's gripper after it."""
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
    """The name without what tells one arm from another, and that part."""
    side = r"left|right|\d+"
    return re.sub(side, "", key.lower()), re.findall(side, key.lower())


def _and(keys: list[str]) -> str:
    return " and ".join(keys)
