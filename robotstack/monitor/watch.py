"""This module watches one episode with a monitor, live or recorded, and says when it fails or is done."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from robotstack.core.loop import Alarm, Monitored
from robotstack.data.episode import NO_FRAME, Episode
from robotstack.monitor.course import Follower, Place, Senses, ticks_of
from robotstack.monitor.model import Monitor
from robotstack.monitor.views import ViewCheck, as_seen, thumbnail

_AT_REST, _RESTING = 0.03, 10  # the most that a pose moves by, over its scale, in so many ticks
_ENDED_FOR = 4, 30  # the fewest and the most ticks at the end, after which a robot that moves is done too
_NEARLY, _LINGERS = 0.92, 15  # people end where they please: so long at this share of the way will do
_SAME_END = 0.75  # over the course's scale
_ALARMS = {
    "grip": ("grip", "{} is not as wide as it was at this point of the demonstrations."),
    "blocked": ("blocked", "{} does not follow its commands. Something pushes it, or is in its way."),
    "astray": ("astray", "{} has gone where no demonstration took it."),
    "stalled": ("stalled", "The task has stopped making progress."),
    "frozen": ("frozen", "The camera {} shows no change, though the robot moves."),
    "jumped": ("view", "The view of the camera {} has jumped. Check that it is fixed, and is the right one."),
    "unfinished": ("unfinished", "The motion is over, and the camera {} shows no finished task."),
}
_EMPTY = "{} holds nothing, where the demonstrations held something."


class Tick(NamedTuple):
    pose: np.ndarray
    """Over the course's scale."""
    place: Place
    empty: np.ndarray
    """For each value, whether it is a hand that has closed further than it could on the object."""


class Watch:
    def __init__(self, monitor: Monitor, left_out: int | None = None) -> None:
        """`left_out` is the position of a demonstration to ignore, so that it can be watched itself."""
        self._monitor, self._left_out, course = monitor, left_out, monitor.course
        self._senses = Senses(monitor.settings.absolute, course.hands)
        self._checks = {
            camera: ViewCheck(view, course.hands == 0, left_out)
            for camera, view in zip(monitor.settings.cameras, monitor.views, strict=True)
        }
        self.peaks: dict[str, float] = {}
        """The highest that each sign has been."""
        # A policy that plays on for longer than the demonstrations did may undo the task.
        self._stays = np.quantile(course.poses.shape[1] - course.ends, 0.9).clip(*_ENDED_FOR)
        self._joints = np.zeros(len(course.scale))
        self.resume(Place(np.zeros(len(course.poses), int), np.zeros(len(course.poses), np.float32)))

    def resume(self, place: Place | None) -> None:
        """Begin another attempt at this place or, with None, wherever the robot turns out to be."""
        self._follower = Follower(self._monitor.course, place, self._left_out)
        for check in self._checks.values():
            check.resume()
        self._poses = deque[np.ndarray](maxlen=_RESTING)
        self._signs: dict[str, tuple[float, str]] = {}  # each with the joint or the camera that shows it

    def tick(self, qpos: np.ndarray, actions: np.ndarray) -> Tick:
        """Take the joints, and the actions that have been applied since the last tick."""
        scale, settings, follower = self._monitor.course.scale, self._monitor.settings, self._follower
        pose, readings = (part / scale[: len(part)] for part in self._senses.read(qpos, actions))
        place = follower.update(pose, readings)
        self._poses.append(pose)
        self._joints = as_seen(qpos, pose * scale) / scale
        self._signs = {}
        for sign, values in follower.signs().items():
            self._note(sign, values.max(), settings.names[values.argmax()])
        self._note("stalled", follower.stalled, "")
        return Tick(pose, place, follower.empty)

    def look(self, thumbnails: Mapping[str, np.ndarray]) -> None:
        """Take the frames of the latest tick."""
        for camera, check in self._seen(thumbnails):
            for sign, value in check.look(thumbnails[camera], self._joints).items():
                self._note(f"{sign} {camera}", value, camera)
            self.peaks[f"unfamiliar {camera}"] = check.unfamiliar or 0.0

    def look_at_the_end(self, thumbnails: Mapping[str, np.ndarray]) -> None:
        """A scene is not judged if it began unlike the demonstrations, or the arms end where few did."""
        course = self._monitor.course
        apart = np.abs(course.poses[: self._monitor.settings.episodes, -1] - self._poses[-1])
        if np.mean(apart[:, course.hands == 0].max(1, initial=0) < _SAME_END) < 1 / 3:
            return
        for camera, check in self._seen(thumbnails):
            if self.peaks[sign := f"unfamiliar {camera}"] <= self._monitor.settings.limits[sign]:
                self._note(f"unfinished {camera}", check.unfinished(thumbnails[camera]), camera)

    @property
    def at_the_end(self) -> bool:
        return self._follower.ended > 0 or self._follower.progress >= _NEARLY

    @property
    def finished(self) -> bool:
        """Return whether the motion is over: the robot is at the demonstrations' end, and has settled."""
        follower = self._follower
        rests = len(self._poses) == _RESTING and np.ptp(self._poses, axis=0).max() < _AT_REST
        return follower.ended >= self._stays or (self.at_the_end and (rests or follower.stalled >= _LINGERS))

    def alarm(self, step: int) -> Alarm | None:
        """Return the alarm of the latest tick, if it has one."""
        settings = self._monitor.settings
        for sign, (value, who) in self._signs.items():
            if value > settings.limits[sign]:
                kind, reason = _ALARMS[sign.partition(" ")[0]]
                empty = kind == "grip" and self._follower.empty[settings.names.index(who)]
                return Alarm(kind, step, (_EMPTY if empty else reason).format(who))
        return None

    def _seen(self, cameras: Collection[str]) -> list[tuple[str, ViewCheck]]:
        return [(camera, check) for camera, check in self._checks.items() if camera in cameras]

    def _note(self, sign: str, value: float, who: str) -> None:
        self._signs[sign] = value, who
        self.peaks[sign] = max(self.peaks.get(sign, 0.0), float(value))


Recorded = list[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]
"""For each tick of an episode: its joints, its actions, and the thumbnails of the frames that it has."""


def read_ticks(episode: Episode, period: int, cameras: tuple[str, ...]) -> Recorded:
    """A tick has the latest frame since the tick before, since an episode may have few."""
    ticks, numbers = [], {camera: episode.frame_index(camera) for camera in cameras}
    for tick, (qpos, actions) in enumerate(ticks_of(episode, period)):
        small = {}
        for camera, index in numbers.items():
            own = index[tick * period + 1 - len(actions) : tick * period + 1]
            if len(own := own[own != NO_FRAME]):
                small[camera] = thumbnail(episode.frame(camera, int(own[-1])))
        ticks.append((qpos, actions, small))
    return ticks


def replay(watch: Watch, ticks: Recorded) -> Iterator[bool]:
    """Show the watch each tick, up to the end of the motion, and yield whether that has come."""
    latest: dict[str, np.ndarray] = {}
    for left, (qpos, actions, small) in enumerate(ticks, 1 - len(ticks)):
        watch.tick(qpos, actions)
        watch.look(small)
        latest |= small
        if over := (watch.finished and bool(small or not latest)) or (watch.at_the_end and not left):
            watch.look_at_the_end(latest)
        yield over
        if over:
            return


def review(monitor: Monitor, episode: Episode) -> Monitored:
    """Return what the monitor makes of a recorded episode."""
    watch, period = Watch(monitor), monitor.settings.period
    for tick, over in enumerate(replay(watch, read_ticks(episode, period, monitor.settings.cameras))):
        if alarm := watch.alarm(tick * period):
            return Monitored((alarm,))
        if over:
            return Monitored(done_step=tick * period)
    return Monitored()
