"""This module plans the way back after an alarm, along the path by which the robot came.

A stage lasts while the same hands stay closed. The robot returns to the latest stage whose hands still hold
their objects. Any other hand that holds something opens only at the pose at which it closed, which puts the
object down where it was picked up. One that took its object from another hand never opens.
"""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from robotstack.core.robot import RobotSpec
from robotstack.monitor.course import Course, Place
from robotstack.monitor.model import Monitor
from robotstack.monitor.watch import Tick
from robotstack.robots.guarded import DEFAULT_SPEED

_CLOSES, _OPEN = 0.3, 0.75  # shares of a hand's travel: by which it closes to grip, and at which it lets go
_FELT = 0.35  # over the course's scale: by how much an object keeps a hand from its command
_SETTLED = 10  # ticks after which a stage counts as reached
_SHORT_CUT, _STILL = 0.6, 0.02  # over the course's scale: between poses that the way may join directly
_SLOW_SHARE = 1 / 3  # of the robot's speed limit, as in a reset
_BEHIND, _ARRIVED = 1.2, 0.3  # over the course's scale: how far an arm may be from its commands
_SETTLING, _PATIENCE = 0.3, 5.0  # seconds at the end of the way, and for an arm that does not follow


class WayBack(NamedTuple):
    tick: int
    """The one that it leads to."""
    poses: np.ndarray
    """Its corners, over the course's scale, from the robot's pose on."""
    put_down: np.ndarray
    """For each value, whether it is a hand that holds something, and will let go of it."""


class Trail:
    """This remembers where the robot has been, and which of its hands were closed there."""

    def __init__(self, course: Course, handed_over: bool = False) -> None:
        """If an operator has `handed_over`, a closed hand may hold something from the start."""
        self._hands, self._handed_over = course.hands, handed_over
        openings = course.hands * course.poses
        self._tightest, self._travel = openings.min((0, 1)), np.ptp(openings, axis=(0, 1)).clip(min=1)
        gaps = course.hands * (course.readings - course.poses) if course.readings.size else 0 * openings
        feels = np.quantile(gaps, 0.95, axis=(0, 1)) > _FELT
        # Unless every hand that moves shows when it holds something, the way back is the exact way there.
        self._knows_hands = bool(course.hands.any() and (feels | (self._travel <= 1)).all())
        self._ticks: list[Tick] = []
        self._closed: list[np.ndarray] = []
        self._widest: list[np.ndarray] = []  # each hand's opening so far

    def add(self, tick: Tick) -> None:
        opening = (self._hands * tick.pose - self._tightest) / self._travel
        self._widest.append(np.maximum(opening, self._widest[-1]) if self._widest else opening)
        was_closed = self._closed[-1] if self._closed else self._handed_over
        closed = (opening < self._widest[-1] - _CLOSES) | (was_closed & (opening < _OPEN))
        self._ticks.append(tick)
        self._closed.append(closed & (self._hands != 0))

    def return_to(self, tick: int) -> Place:
        del self._ticks[tick + 1 :], self._closed[tick + 1 :], self._widest[tick + 1 :]
        return self._ticks[-1].place

    @property
    def lost_hold(self) -> bool:
        return bool((self._closed[-1] & self._ticks[-1].empty).any())

    def way_back(self, before: float = np.inf) -> WayBack:
        """Plan the way to the latest stage that still holds, if possible one `before` this tick."""
        holding = self._closed[-1] & ~self._ticks[-1].empty
        earliest, stages, start = self._earliest(holding), [], 0
        for _, own in groupby(self._closed, np.ndarray.tobytes):
            length = len(list(own))
            if (start == 0 or length > _SETTLED) and not (start and (self._closed[start] & ~holding).any()):
                stages.append(start + _SETTLED if start else 0)
            start += length
        allowed = [tick for tick in stages if tick >= earliest] or [earliest]
        tick = max((each for each in allowed if each < before), default=allowed[0])
        poses = np.array([each.pose for each in self._ticks[tick:]])[::-1]
        kept = holding & np.all(self._closed[tick:], axis=0)
        openings = self._hands * poses
        # An empty hand opens at once, so that it does not come down closed on what it has dropped.
        widest = np.maximum.accumulate(openings[::-1])[::-1]
        openings = np.where(
            kept, openings.min(0), np.where(holding | (not self._knows_hands), openings, widest)
        )
        way = np.where(self._hands != 0, self._hands * openings, poses)
        reach = _SHORT_CUT if self._knows_hands and not (holding & ~kept).any() else _STILL
        return WayBack(tick, np.vstack([poses[:1], self._without_loops(way, reach)]), holding & ~kept)

    def _earliest(self, holding: np.ndarray) -> int:
        """Return the tick past which the way must not lead, since a hand would open in the air there."""
        closed, earliest = np.array(self._closed), 0
        for hand in np.flatnonzero(holding):
            began = len(closed) - int(np.append(closed[::-1, hand], False).argmin())
            givers = closed[max(0, began - _SETTLED) : began + 1].all(0) & ~holding
            if givers.any():
                earliest = max(earliest, min(began + _SETTLED, len(closed) - 1))
        return earliest

    def _without_loops(self, way: np.ndarray, reach: float) -> np.ndarray:
        """From each corner, go on to the last one that is within reach. That leaves out waits, too."""
        compared = way[:, self._hands == 0] if reach > _STILL else way
        corners = [0]
        while (at := corners[-1]) < len(way) - 1:
            near = np.abs(compared[at:] - compared[at]).max(1, initial=0) <= reach
            corners.append(at + max(1, int(np.flatnonzero(near)[-1])))
        return way[corners]


class Retreat:
    """This plays a way back slowly, and waits for an arm that falls behind."""

    def __init__(self, way: WayBack, monitor: Monitor, spec: RobotSpec) -> None:
        course, self.tick, self._put_down = monitor.course, way.tick, way.put_down
        limit = np.array(spec.max_speed) if spec.max_speed else DEFAULT_SPEED
        fastest = np.minimum(course.speed / monitor.settings.period, _SLOW_SHARE * limit / spec.rate_hz)
        corners = way.poses * course.scale
        times = np.append(0, (np.abs(np.diff(corners, axis=0)) / fastest).max(1).cumsum())  # steps
        steps = np.arange(np.ceil(times[-1] + _SETTLING * spec.rate_hz) + 1)
        self._actions = np.column_stack([np.interp(steps, times, values) for values in corners.T])
        opens = np.diff(course.hands * self._actions, axis=0, prepend=np.inf) > 0
        exact = opens[:, way.put_down].any(1)
        exact[-1] = True  # the policy, too, must find the arm where it is meant to be
        self._allowed = np.where(exact, _ARRIVED, _BEHIND)
        self._arms, self._scale = course.hands == 0, course.scale
        # An arm sags under its weight, and an unnamed gripper stays wide, as in the demonstrations.
        self._lag = np.quantile(np.abs(course.readings), 0.95, axis=(0, 1)) if course.readings.size else None
        self._at, self._waited, self._patience = 0, 0, _PATIENCE * spec.rate_hz

    @property
    def arrived(self) -> bool:
        return self._at == len(self._actions) - 1

    @property
    def stuck(self) -> bool:
        return self._waited > self._patience

    def next_action(self, qpos: np.ndarray, applied: np.ndarray) -> np.ndarray:
        if not self.arrived:
            where, usual = (applied, 0.0) if self._lag is None else (qpos, self._lag)
            behind = np.abs(where - self._actions[self._at]) / self._scale - usual
            # The arm must not rise before a guard has let its hand open.
            closed = (np.abs(applied - self._actions[self._at]) / self._scale)[self._put_down].max(initial=0)
            follows = behind[self._arms].max(initial=0) <= self._allowed[self._at + 1] and closed <= _ARRIVED
            self._at, self._waited = self._at + bool(follows), 0 if follows else self._waited + 1
        return self._actions[self._at]
