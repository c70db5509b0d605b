"""This module finds where an episode's data speaks against the mapping that it is read with.

Evidence against an assumption stops the work, until a user gives that setting. Then it is only a warning,
unless the setting cannot be true.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robotstack.core.messages import RobotstackError
from robotstack.data.formats import evidence, presets, units
from robotstack.data.formats.mapping import mapping_path
from robotstack.data.formats.raw import RawEpisode
from robotstack.data.mapped_episode import MappedEpisode

_VELOCITY_TOLERANCE = 0.2  # ALOHA's recorder keeps an episode that ran at 42 Hz of its 50
_SIMULATED_TOLERANCE = 1 / 3  # in its simulator, the velocities of the wrist alone give 34 Hz
_FLICKER = 0.3  # degrees, a few ticks of a motor at rest
_BREAK_SECONDS = 2.0  # between two rows of one table, where the scene is set up again


class Objection(NamedTuple):
    setting: str
    sentence: str
    stops: bool


def objections(raw: RawEpisode, episode: MappedEpisode, first: MappedEpisode | None) -> Iterator[Objection]:
    """`first` is the first episode of the same source, unless this is it."""
    if raw.exported_info:  # our own export states everything
        return
    qpos, action = episode.qpos, episode.action
    yield from _times(episode, first)
    yield from _rate(raw, episode, qpos)
    yield from _units(episode, qpos, action, first is None)
    yield from _kind_of_action(episode, qpos, action)


def refusal(source: Path, contradictions: Mapping[str, str]) -> RobotstackError:
    return RobotstackError(
        f"{source} contradicts itself, or what is assumed of it. {' '.join(contradictions.values())} "
        f"A command without these flags, such as `train`, takes them as keys of {mapping_path(source)}."
    )


def widest_angle(episode: MappedEpisode, values: np.ndarray, names: tuple[str, ...]) -> float:
    """A hand's joints are left out, since hands count in units of their own."""
    angles = units.angles(names, episode.resolved.mapping.keep_units or ()) & ~units.hands(names)
    return float(np.abs(values[:, angles]).max(initial=0))


def _times(episode: MappedEpisode, first: MappedEpisode | None) -> Iterator[Objection]:
    resolved = episode.resolved
    if not (clock := resolved.clock):
        return
    breaks = clock.gaps < -2 / clock.rate_hz
    if resolved.mapping.episode_ends:
        breaks |= clock.gaps > _BREAK_SECONDS
    if breaks.any():
        sentence = (
            f"In {episode.name}, {clock.key} jumps by {clock.gaps[breaks][0]:.3g} s at row "
            f"{breaks.argmax() + 1}, as if another episode began there. Correct where the episodes end, or "
            "give --time none if only the times are wrong."
        )
        yield Objection("time", sentence, True)
    other = first and first.rate_hz == episode.rate_hz and first.resolved.clock
    if first and other and evidence.rates_differ(clock.rate_hz, other.rate_hz):
        sentence = (
            f"By their own times, {first.name} ran at {other.rate_hz:g} Hz and {episode.name} at "
            f"{clock.rate_hz:g} Hz, so no one --rate fits both. Split them with `data select`, or give "
            "--time none if the times are wrong."
        )
        yield Objection("rates", sentence, True)


def _rate(raw: RawEpisode, episode: MappedEpisode, qpos: np.ndarray) -> Iterator[Objection]:
    resolved, rate = episode.resolved, episode.rate_hz
    stated = raw.value(presets.RATE_KEYS)
    if resolved.given.rate and isinstance(stated, int | float) and stated != rate:
        sentence = f"The files state {stated:g} Hz. They are labelled {rate:g} Hz, with the same rows."
        yield Objection("rate", sentence, False)
    clock, qvel, arm = resolved.clock, episode.qvel, units.angles(episode.joint_names)
    witnesses = [("times", clock.rate_hz, evidence.RATE_TOLERANCE)] if clock else []
    if not (clock and clock.is_measured) and qvel is not None and qvel.shape == qpos.shape:
        implied = evidence.rate_from_velocities(qpos[:, arm], qvel[:, arm]) or rate
        tolerance = _SIMULATED_TOLERANCE if episode.info.notes.get("sim") else _VELOCITY_TOLERANCE
        witnesses.append(("joints' velocities", implied, tolerance))
    for witness, found, tolerance in witnesses:
        if evidence.rates_differ(found, rate, tolerance):
            sentence = (
                f"The {witness} in {episode.name} suggest {found:g} Hz, not {rate:g} Hz. Give the true rate, "
                f"as in --rate {found:g}."
            )
            yield Objection("rate", sentence, not resolved.given.rate and "rate" not in resolved.unsettled)


def _units(
    episode: MappedEpisode, qpos: np.ndarray, action: np.ndarray, is_first: bool
) -> Iterator[Objection]:
    resolved, joints = episode.resolved, episode.joint_names
    mapping, widest = resolved.mapping, widest_angle(episode, qpos, joints)
    if mapping.units == "degrees" and is_first and 0 < np.degrees(widest) < units.MAX_RADIANS:
        moves = np.degrees(widest_angle(episode, qpos - qpos[0], joints)) > _FLICKER
        sentence = (
            f"No joint in {episode.name} passes {np.degrees(widest):.3g} degrees. If they are radians, give "
            "--units radians; --units other also leaves them as they are."
        )
        yield Objection("units", sentence, bool(moves) and len(qpos) >= evidence.MIN_ROWS)
    if mapping.units != "radians" and "units" not in resolved.unsettled:
        return
    if episode.absolute_actions:
        widest = max(widest, widest_angle(episode, action, episode.action_names))
    grippers = units.grippers(joints) & ~units.named(joints, mapping.keep_units or ())
    opening = np.abs(qpos[:, grippers]).max(initial=0)
    if widest > units.MAX_RADIANS:
        sentence = (
            f"Joints in {episode.name} reach {widest:.4g}, too much for radians. Give --units degrees, or "
            "--units other to leave them as they are. --keep-units names columns that are not angles."
        )
        yield Objection("units", sentence, mapping.units == "radians")
    elif opening > units.MAX_RADIANS and "units" in resolved.assumed:
        sentence = (
            f"A gripper in {episode.name} reaches {opening:.4g}, where ours run from 0 to 1. Give its "
            "readings when closed and open, as in --gripper-range 0 100, or --units other to keep them."
        )
        yield Objection("gripper_range", sentence, True)


def _kind_of_action(episode: MappedEpisode, qpos: np.ndarray, action: np.ndarray) -> Iterator[Objection]:
    if episode.resolved.given.actions or not qpos.size:
        return
    settle = "Give --actions absolute if they are targets, or --actions relative if they are displacements."
    long_enough = len(qpos) >= evidence.MIN_ROWS
    if episode.absolute_actions:
        if not evidence.follows(action, qpos):
            sentence = (
                f"The actions in {episode.name} are read as targets, but are far from the joints. {settle}"
            )
            yield Objection("actions", sentence, long_enough and evidence.displaces(action, qpos))
    elif evidence.count_targets(action, qpos) >= min(3, action.shape[1]):  # a hand's position is three
        sentence = (
            f"The actions in {episode.name} are read as displacements, but the joints follow them. {settle}"
        )
        yield Objection("actions", sentence, long_enough)
