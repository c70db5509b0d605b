"""This module audits a dataset. It changes nothing, and goes on past a file that it cannot read."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robotstack.core.messages import RobotstackError, progress
from robotstack.data.agreement import minority
from robotstack.data.dataset import BASE_NOTICE, drives_base
from robotstack.data.episode import NO_FRAME, Episode
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.formats.raw import UnreadableEpisode
from robotstack.data.source import Source, open_source
from robotstack.datatools.motion import is_gripper, motion_digest
from robotstack.datatools.ranking import OUTLIER_SPREADS, Outlier, rank_episodes

Problem = tuple[str, str]
"""The kind and the message of a sign that an episode, though readable, was recorded badly."""

RATE_TOLERANCE = 0.05
LATE_PERIODS = 1.5
JUMP = 0.2  # radians or metres in one row, which is 10 rad/s at 50 Hz
JUMP_RATIO = 5.0  # times the usual change in the rows around it
MOTION = 0.05  # radians or metres
FROZEN_SECONDS = 0.5
STALE_SECONDS = 0.2
BLACK_LEVEL = 8  # mean, of 255
_THREADS = 4  # decoding releases the interpreter's lock


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    """An error means that the folder is not fit for training."""
    kind: str
    file: str
    message: str
    """A whole message, with the file's name or path in it."""


@dataclass(frozen=True)
class EpisodeSummary:
    file: str
    rows: int
    frame_rows: int
    cameras: dict[str, tuple[int, int]]
    joints: int
    rate_hz: float
    measured_rate_hz: float | None
    worst_gap: float | None
    success: bool | None


@dataclass(frozen=True)
class Audit:
    episodes: list[EpisodeSummary]
    """The episodes that could be read."""
    findings: list[Finding]
    notes: tuple[str, ...]
    """Sentences on what reading another tool's files leaves out or assumes."""
    ranking: list[Outlier]
    """Every sound episode, from the most unlike the rest to the least. Empty if they are too few."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def audit(folder: Path | str, *, frames: bool = True, mapping: MappingLike = None) -> Audit:
    """Audit a dataset, ours or another tool's. The command's status is 2 for errors, and 0 for warnings.

    Args:
        folder: A folder of episodes, or a file of them.
        frames: Decode every frame, which takes most of the time, and look for cameras that have moved.
    """
    source = open_source(folder, mapping)
    with suppress(UnreadableEpisode):  # the first decides what is inferred, whichever thread is quickest
        source.first()
    episodes, findings = {}, []
    with progress("Checking", len(source.openers)) as advance, ThreadPoolExecutor(_THREADS) as pool:
        for name, episode, found in pool.map(partial(_examine, source, frames), source.openers):
            if episode is not None:
                episodes[name] = episode
            findings += found
            advance()
    names, summaries = list(episodes), [_summary(name, episode) for name, episode in episodes.items()]
    if episodes:
        source.require_mapping_used()
    for position, reason in minority([episode.signature for episode in episodes.values()]).items():
        findings.append(Finding("error", "mismatch", names[position], reason))
        del episodes[names[position]]
    ranking = rank_episodes(episodes, cameras=frames)
    findings += _dataset_warnings(source, episodes, ranking)
    findings.sort(key=lambda finding: finding.severity)
    return Audit(summaries, findings, tuple(source.notes), ranking)


def _warning(kind: str, name: str, message: str) -> Finding:
    return Finding("warning", kind, name, f"{name}: {message}.")


def _examine(source: Source, frames: bool, name: str) -> tuple[str, Episode | None, list[Finding]]:
    try:
        episode = source.openers[name]()
        found = list(check_rows(episode))
        if frames:
            for camera in episode.cameras:
                found += _check_camera(episode, camera)
            _ = episode.final  # which decodes the last frames
            episode.verify()
    except RobotstackError as error:
        return name, None, [Finding("error", "unreadable", name, str(error))]
    return name, episode, [_warning(kind, name, message) for kind, message in found]


def _dataset_warnings(
    source: Source, episodes: dict[str, Episode], ranking: list[Outlier]
) -> Iterator[Finding]:
    seen: dict[bytes, str] = {}
    for name, episode in episodes.items():
        if (first := seen.setdefault(motion_digest(episode), name)) != name:
            yield _warning("duplicate", name, f"its joints and actions repeat {first}'s")
    for outlier in ranking:
        if outlier.spreads > OUTLIER_SPREADS:
            yield _warning("outlier", outlier.file, outlier.reason)
    for name in source.strays:
        yield _warning("ignored", name, "it is left out, as its name is unlike the rest. --files takes it")
    for text in source.warnings:
        yield _warning("mapping", source.path.name, text.rstrip("."))
    if driving := next((name for name, episode in episodes.items() if drives_base(episode)), None):
        yield _warning("base_action", driving, BASE_NOTICE.rstrip("."))


def _summary(name: str, episode: Episode) -> EpisodeSummary:
    return EpisodeSummary(
        file=name,
        rows=len(episode),
        frame_rows=len(episode.frame_rows),
        cameras=episode.image_sizes,
        joints=len(episode.joint_names),
        rate_hz=episode.rate_hz,
        measured_rate_hz=episode.measured_rate_hz,
        worst_gap=episode.worst_gap,
        success=episode.info.success,
    )


def check_rows(episode: Episode) -> Iterator[Problem]:
    yield from _timing(episode)
    yield from _jumps(episode.qpos, episode.joint_names, "qpos")
    if episode.absolute_actions:
        yield from _jumps(episode.action, episode.action_names, "action")
    if episode.joint_names and not _moves(episode.qpos):
        yield "idle", f"no joint moves by more than {MOTION}"
    if episode.info.success is False:
        yield "failed", "it is marked as a failure"


def _timing(episode: Episode) -> Iterator[Problem]:
    if (times := episode.times) is None:
        return
    gaps = np.diff(times)
    if (operator := episode.intervention) is not None:  # no row is stored while the operator takes hold
        gaps = np.where(operator[1:] & ~operator[:-1], np.minimum(gaps, 1 / episode.rate_hz), gaps)
    rate = len(gaps) / gaps.sum() if gaps.sum() > 0 else None
    if rate and abs(rate / episode.rate_hz - 1) > RATE_TOLERANCE:
        yield "rate", f"it ran at {rate:.1f} Hz, not {episode.rate_hz:g} Hz"
    if late := np.count_nonzero(gaps > LATE_PERIODS / episode.rate_hz):
        worst = f"{gaps.max() * 1e3:.0f} ms, before row {gaps.argmax() + 1}"
        yield "late_ticks", f"{late} of {len(times)} ticks were late; the worst gap is {worst}"
    if (gaps <= 0).any():
        yield "time_order", f"time stands still or goes back at row {(gaps <= 0).argmax() + 1}"
    for camera in episode.cameras:
        captured = episode.frame_times(camera)
        ages = np.zeros(1) if captured is None else np.nan_to_num(times - captured)
        if ages.max() > STALE_SECONDS:
            yield "stale_frames", f"{camera}'s frame at row {ages.argmax()} is {ages.max() * 1e3:.0f} ms old"


def _jumps(values: np.ndarray, names: tuple[str, ...], column: str) -> Iterator[Problem]:
    changes = np.abs(np.diff(values, axis=0))
    changes[:, is_gripper(names)] = 0  # they may rightly snap shut
    if not (changes > JUMP).any():
        return
    usual = np.median(sliding_window_view(np.pad(changes, ((3, 3), (0, 0)), "reflect"), 7, axis=0), axis=-1)
    jumps = np.where(changes > np.maximum(JUMP, JUMP_RATIO * usual), changes, 0)
    if jumps.any():
        row, joint = np.unravel_index(jumps.argmax(), jumps.shape)
        yield "jump", f"the {column} of {names[joint]} jumps by {jumps.max():.2f} at row {row + 1}"


def _moves(qpos: np.ndarray) -> bool:
    return bool((np.ptp(qpos, axis=0) > MOTION).any())


def _check_camera(episode: Episode, camera: str) -> Iterator[Problem]:
    """Decode every frame, and so raise if one is damaged."""
    index = episode.frame_index(camera)
    rows = np.flatnonzero(index != NO_FRAME)
    numbers, positions = np.unique(index[rows], return_inverse=True)
    frames = (episode.frame(camera, int(number)) for number in numbers)
    measures = np.array([(frame[::4, ::4].mean(), zlib.crc32(frame.tobytes())) for frame in frames])
    levels, checksums = measures.reshape(-1, 2)[positions].T
    if (black := rows[levels < BLACK_LEVEL]).size:
        yield "black_camera", f"{camera} is black on {len(black)} of {len(rows)} rows, from row {black[0]}"
        return
    spec, qpos = episode.info.spec, episode.qpos
    rendered = episode.info.notes.get("sim") or (spec and not spec.real_time)
    for run in np.split(rows, np.flatnonzero(np.diff(checksums)) + 1):
        # A renderer has no sensor noise, and rightly repeats itself while the motion is out of view.
        if len(run) < 2 or (rendered and len(run) < len(rows)):
            continue
        seconds = (run[-1] - run[0]) / episode.rate_hz
        if seconds >= FROZEN_SECONDS and _moves(qpos[run]):
            yield "frozen_camera", f"{camera} is frozen for {seconds:.1f} s from row {run[0]}, as joints move"
            return
