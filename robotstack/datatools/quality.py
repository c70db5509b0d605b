"""Signs that one episode, though readable, was recorded badly. Each check yields kinds and messages."""

import zlib
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robotstack.data.episode import NO_FRAME, Episode
from robotstack.datatools.motion import is_gripper

Problem = tuple[str, str]

RATE_TOLERANCE = 0.05
LATE_PERIODS = 1.5
JUMP = 0.2  # radians or metres in one row, which is 10 rad/s at 50 Hz
JUMP_RATIO = 5.0  # times the usual change in the rows around it
MOTION = 0.05  # radians or metres
FROZEN_SECONDS = 0.5
STALE_SECONDS = 0.2
BLACK_LEVEL = 8  # mean, of 255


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


def check_camera(episode: Episode, camera: str) -> Iterator[Problem]:
    """Decodes every frame, and so raises if one is damaged."""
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
