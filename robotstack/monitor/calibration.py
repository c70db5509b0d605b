"""This module makes a monitor from episodes that succeeded, and sets its limits by leaving each one out."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from robotstack.core.messages import progress
from robotstack.data.episode import Episode
from robotstack.monitor.course import Course, Senses, pose_names
from robotstack.monitor.model import JOINT_SIGNS, VIEW_SIGNS, Monitor, MonitorSettings
from robotstack.monitor.views import Look, View, as_seen
from robotstack.monitor.watch import Recorded, Watch, read_ticks, replay

FALSE_ALARMS = 0.05
_TICK, _LEAST_TICKS = 0.1, 40  # seconds, or less if a demonstration would then have fewer ticks than that
_MOST_TICKS = 16_000  # of all the demonstrations that are kept, which a tick compares in about 1 ms
_LEAST_KEPT, _LONGEST = 20, 5  # demonstrations, and times the usual length of one
_WATCHED = 40  # episodes whose signs set the limits. With 39 or more, the worst one does not
_USUAL, _MARGIN = 0.8, 1.3  # a limit is at least so many times this quantile of the episodes' peaks
_FUMBLED = 1.5  # times the limit of a hand's width


def calibrate(episodes: Sequence[Episode], cameras: Sequence[str]) -> Monitor:
    """Each episode is watched against the others, and the limits let all but the worst few pass.

    If the n episodes and a new one are alike, the new one is the k-th worst or worse with a chance of
    k / (n + 1), which bounds the false alarms.
    """
    period, kept = _chosen(episodes)
    first = kept[0]
    course, watched = Course.of(kept, period), []
    with progress("Calibrating the monitor", min(len(kept), _WATCHED)) as advance:
        for episode in kept[:_WATCHED]:
            watched.append(read_ticks(episode, period, tuple(cameras)))
            advance()
    looks = {camera: [_looks(course, first, ticks, camera) for ticks in watched] for camera in cameras}
    views = {camera: View.of(own) for camera, own in looks.items() if all(own)}
    least = JOINT_SIGNS | {f"{sign} {camera}": VIEW_SIGNS[sign] for sign in VIEW_SIGNS for camera in views}
    count = len(watched)
    unlimited = dict.fromkeys(least, math.inf)
    settings = MonitorSettings(
        period, first.absolute_actions, pose_names(first), tuple(views), unlimited, count, 1.0
    )
    monitor = Monitor(settings, course, tuple(views.values()))
    peaks = np.zeros((count, len(least)))
    for number, ticks in enumerate(watched if count > 1 else ()):
        deque(replay(watch := Watch(monitor, number), ticks), 0)
        peaks[number] = [watch.peaks.get(sign, 0.0) for sign in least]
    limits = np.maximum(list(least.values()), _MARGIN * np.quantile(peaks, _USUAL, axis=0))
    # A demonstrator who drops the object now and then must not teach the monitor that this is usual.
    fumbled = peaks[:, list(least).index("grip")] > _FUMBLED * limits[list(least).index("grip")]
    worse = max(math.floor(FALSE_ALARMS * (count + 1)), int(fumbled.sum()) + 1)
    alarming = [not sign.startswith("unfamiliar") for sign in least]
    passing = peaks[np.lexsort([(peaks / limits)[:, alarming].max(1), fumbled])[: count - worse + 1]]
    limits = np.maximum(limits, _MARGIN * passing.max(0))
    found = dict(zip(least, limits.tolist(), strict=True))
    return replace(monitor, settings=replace(settings, limits=found, false_alarms=worse / (count + 1)))


def _chosen(episodes: Sequence[Episode]) -> tuple[int, list[Episode]]:
    """Return the steps in a tick, and as many episodes as are affordable, of every folder and task."""
    usual = int(np.median([len(episode) for episode in episodes]))
    episodes = [episode for episode in episodes if len(episode) <= _LONGEST * usual]
    longest = max(map(len, episodes))
    period = min(round(_TICK * episodes[0].rate_hz), usual // _LEAST_TICKS)
    period = max(period, math.ceil(longest * _LEAST_KEPT / _MOST_TICKS))
    groups: dict[object, list[Episode]] = {}
    for at in np.random.default_rng(0).permutation(len(episodes)):
        episode = episodes[at]
        groups.setdefault((episode.source, episode.info.task), []).append(episode)
    in_turn = [episode for turn in zip_longest(*groups.values()) for episode in turn if episode is not None]
    return period, in_turn[: _MOST_TICKS * period // longest]


def _looks(course: Course, like: Episode, ticks: Recorded, camera: str) -> list[Look]:
    senses = Senses(like.absolute_actions, course.hands)
    poses = [as_seen(qpos, senses.read(qpos, actions)[0]) / course.scale for qpos, actions, _ in ticks]
    return [
        (small[camera], pose) for (_, _, small), pose in zip(ticks, poses, strict=True) if camera in small
    ]
