"""This module pairs two tools' names for cameras and for joints, where the names mean the same."""

import re
from collections.abc import Sequence

from robotstack.core.aloha import joint_names
from robotstack.core.features import are_numbered

_FILLER = {"cam", "camera", "image", "rgb"}
_SYNONYMS = {"high": "top", "overhead": "top"}  # the first is ALOHA's recorder's


def meaning(name: str) -> tuple[str, ...]:
    """Return what `cam_left_wrist`, `camera_wrist_left` and `Left-Wrist` share. A number means nothing."""
    words = [
        _SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower()) if word not in _FILLER
    ]
    if all(map(str.isdecimal, words)):
        return (name,)
    return tuple(sorted(words, key=lambda word: word not in ("left", "right")))


def paired(fewer: Sequence[str], more: Sequence[str]) -> dict[str, str] | None:
    """Return the name among `more` for each of `fewer`, or None if any is in doubt."""
    pairs: dict[str, str] = {}
    for name in fewer:
        alike = [name] if name in more else [other for other in more if meaning(other) == meaning(name)]
        if len(alike) != 1 or alike[0] in pairs.values():
            return None
        pairs[name] = alike[0]
    return pairs


def paired_columns(fewer: Sequence[str], more: Sequence[str]) -> dict[str, str] | None:
    """Pair joints or actions, unless the names may have been given by position."""
    # openpi's converter writes these over ALOHA's data, whose left arm comes first.
    if joint_names(("right", "left")) in (tuple(fewer), tuple(more)):
        return None
    return None if are_numbered(fewer) and len(fewer) < len(more) else paired(fewer, more)


def same_columns(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether the names show it. ALOHA's files name a single arm's joints, but not its side."""
    sideless = [[re.sub(r"^arm\d+_", "", name) for name in names] for names in (first, second)]
    return all(one.endswith(other) or other.endswith(one) for one, other in zip(*sideless, strict=False))
