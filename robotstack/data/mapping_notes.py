"""This module says what a mapping leaves out and assumes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from robotstack.core.aloha import joint_names
from robotstack.data.formats import units
from robotstack.data.formats.raw import RawEpisode, is_encoded
from robotstack.data.mapped_episode import MappedEpisode

_LISTED = 30


def listing(names: Iterable[str]) -> str:
    """Join every name or, of very many, each pattern with its count."""
    names = list(names)
    if len(names) > _LISTED:
        patterns = Counter(re.sub(r"\d+", "<n>", name) for name in names)
        names = [f"{pattern} ({count})" for pattern, count in patterns.items()]
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def left_out(raw: RawEpisode, episode: MappedEpisode) -> Iterator[str]:
    mapping, preset = episode.resolved.mapping, episode.resolved.preset
    texts = [key for key in (mapping.task_key or "").split("|") if raw.value(key) == episode.info.task]
    used = {*episode.table_keys, *episode.camera_keys.values(), *preset.ignored, *texts}
    used.update(mapping.episode_ends or (), [clock.key] if (clock := episode.resolved.clock) else ())
    if unread := [key for key in raw.arrays if key not in used]:
        yield f"These arrays are left out: {listing(unread)}."
    yield from episode.unusable
    if mapping.action_offset:
        yield f"Row t takes the action of row t + {mapping.action_offset}, so the last is left out."
    if mapping.trim:
        yield "Arrays are cut to the length of the shortest, so their last rows may be left out."
    if preset.note:
        yield preset.note


def assumptions(raw: RawEpisode, episode: MappedEpisode) -> Iterator[str]:
    resolved = episode.resolved
    mapping, inferred, doubtful = resolved.mapping, resolved.inferred, {*resolved.assumed, *episode.unsettled}
    if "rate" in doubtful:
        yield f"The files store no rate, so it is taken as {mapping.rate:g} Hz. If it is not, give --rate."
    if inferred.rate:
        yield f"The first episode's times give a rate of {mapping.rate:g} Hz. If it is another, give --rate."
    if inferred.qpos:
        yield f"The joints are taken from {' and '.join(inferred.qpos)}. If they are others, give --qpos."
    if not episode.joint_names and resolved.given.qpos is None:
        yield "No array is read as the joints. If there is one, give --qpos."
    if "units" in doubtful and resolved.preset.mapping.units != "other":
        yield "Angles are taken as radians, and left as they are. If they are degrees, give --units degrees."
    if inferred.units:
        yield f"The steps between the first episode's readings show that its units are `{inferred.units}`."
    if episode.readings:
        names = {*episode.joint_names, *episode.action_names} - episode.readings.keys()
        kept = f" These columns stay as they are: {listing(sorted(names))}." if names else ""
        yield units.describe(episode.readings) + kept
    if episode.gripper_action and not (episode.info.spec and episode.info.spec.gripper_action):
        yield (
            "A gripper's action is taken as ALOHA's own, `horn`. If Trossen's ALOHA 2 code recorded it, "
            'set gripper_action = "trossen" in the mapping.'
        )
    if ("actions" in doubtful or inferred.actions) and not raw.exported_info:
        kind, other = ("positions", "relative") if episode.absolute_actions else ("displacements", "absolute")
        grippers = "" if episode.from_driver else ", and grippers keep their range"
        yield f"Actions are read as {kind}{grippers}. Otherwise give --actions {other}."
    for key in sorted(episode.table_keys):
        if len(shape := raw.arrays[key].shape) > 2:
            yield f"Each row of {key} has the shape {shape[1:]}, and is read as one vector."
    yield from _arm_order(raw, episode)
    if episode.cameras and "colours" in doubtful:
        swapped = resolved.opencv and any(is_encoded(raw.arrays[key]) for key in episode.camera_keys.values())
        order, other = ("BGR, as OpenCV leaves JPEG", "rgb") if swapped else ("RGB", "bgr")
        yield f"Frames are taken as {order}. If red and blue look swapped, give --colours {other}."
    if "orientation" in doubtful and mapping.orientation != "upright" and episode.cameras:
        yield f"Frames are stored {mapping.orientation}, and are set upright. Otherwise give --orientation."


def _arm_order(raw: RawEpisode, episode: MappedEpisode) -> Iterator[str]:
    names = episode.joint_names
    if episode.resolved.given.joint_names or raw.exported_info or not names:
        return
    stored = {name for own in raw.column_names.values() for name in units.bare(own)}
    if names == joint_names(("right", "left")):
        yield (
            "The files name the right arm first, and those names are kept. openpi's converter writes "
            "them over ALOHA's data, whose left arm comes first. See --joint-names and --action-names."
        )
    elif names[-1].endswith("_gripper") and names[-1] not in stored:
        order = "the left arm first, then the right, each" if names == joint_names() else "each arm"
        yield f"The joints are named as ALOHA's: {order} with 6 and a gripper (--joint-names)."
