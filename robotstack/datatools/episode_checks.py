"""This module finds the signs that one episode, though readable, was recorded badly."""

import zlib
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robotstack.data.consistency import is_simulated
from robotstack.data.episode import NO_FRAME, Episode
from robotstack.data.motion import gripper_columns, unit_sizes

Problem = tuple[str, str]
"""The kind and the message of a sign."""

RATE_TOLERANCE = 0.05
LATE_PERIODS = 1.5
JUMP, FAST = 0.15, 3.0  # a jump is so many radians more than a row at so many radians a second
JUMP_RATIO = 5.0  # times the usual change in the rows around it
MOTION = 0.05  # radians or metres
FROZEN_SECONDS = 0.5
STALE_SECONDS, STALE_PERIODS = 0.2, 2
BLACK_LEVEL = 8  # mean, of 255
_FLAWS = {
    "failed": "it is marked as a failure",
    "incomplete": "it is incomplete: it was stopped or cut short as it was recorded",
    "unjudged": "it is a policy's rollout, which was not marked as a success",
}


def check_rows(episode: Episode) -> Iterator[Problem]:
    qpos = episode.qpos
    yield from _timing(episode)
    yield from _jumps(qpos, episode.joint_names, episode.rate_hz, "qpos")
    if episode.absolute_actions:
        yield from _jumps(episode.action, episode.action_names, episode.rate_hz, "action")
    if episode.joint_names and not _moves(qpos / unit_sizes(qpos, episode.joint_names)):
        yield "idle", "no joint moves"
    if flaw := episode.flaw:
        yield flaw, f"{_FLAWS[flaw]}, so `train` leaves it out"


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
        if ages.max() > max(STALE_SECONDS, STALE_PERIODS / episode.rate_hz):
            yield "stale_frames", f"{camera}'s frame at row {ages.argmax()} is {ages.max() * 1e3:.0f} ms old"


def _jumps(values: np.ndarray, names: tuple[str, ...], rate_hz: float, column: str) -> Iterator[Problem]:
    """A jump is too fast for an arm, and far faster than this joint moves around it or at its quickest."""
    changes = np.abs(np.diff(values, axis=0)) * ~gripper_columns(values, names)  # which may snap shut
    least = (JUMP + FAST / rate_hz) * unit_sizes(values, names)
    if not (changes > least).any():
        return
    around = np.median(sliding_window_view(np.pad(changes, ((3, 3), (0, 0)), "reflect"), 7, axis=0), axis=-1)
    quickest = np.percentile(changes, 95, axis=0, method="lower")
    jumps = np.where(changes > np.maximum(np.maximum(least, 2 * quickest), JUMP_RATIO * around), changes, 0)
    if jumps.any():
        row, joint = np.unravel_index((jumps / least).argmax(), jumps.shape)
        yield "jump", f"the {column} of {names[joint]} jumps by {jumps[row, joint]:.3g} at row {row + 1}"


def _moves(qpos: np.ndarray) -> bool:
    return bool((np.ptp(qpos, axis=0) > MOTION).any())


def check_camera(episode: Episode, camera: str) -> Iterator[Problem]:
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
    qpos, rendered = episode.qpos, is_simulated(episode)
    qpos = qpos / unit_sizes(qpos, episode.joint_names)
    for run in np.split(rows, np.flatnonzero(np.diff(checksums)) + 1):
        # A renderer has no sensor noise, and rightly repeats itself while the motion is out of view.
        if len(run) < 2 or (rendered and len(run) < len(rows)):
            continue
        seconds = (run[-1] - run[0]) / episode.rate_hz
        if seconds >= FROZEN_SECONDS and _moves(qpos[run]):
            yield "frozen_camera", f"{camera} is frozen for {seconds:.1f} s from row {run[0]}, as joints move"
            return
