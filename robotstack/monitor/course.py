"""This module follows a rollout along the demonstrations, and measures how far its joints have left them.

The rollout is aligned with each demonstration by dynamic time warping, one tick at a time. The warping is on
what the robot is told to do, so a policy that mimes the task is placed where it believes itself to be, and
its readings are compared with those that the nearest demonstrations had there.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.formats import units

_NEAREST = 16  # demonstrations that a rollout is compared with, so that those of another task are left out
_MEMORY = 0.9  # for each tick, of how near they were
_LANDMARK = 2.0  # a gripper's weight in the alignment, since grasps are alike wherever they are made
_TRIMMED_FROM = 8  # with so many, the most extreme is ignored: it may have missed a grasp itself
_WINDOW = 2  # ticks to either side of the aligned one
_SKIP_COST = 0.5  # for each unit of a demonstration's path that the alignment moves on by
_LAG = 4  # ticks: a joint that is where any of so many commands asked is following them
_LASTING = {"grip": 2, "blocked": 18, "astray": 5}  # ticks that a sign must last. A nudge does no harm
_LEAST_SHARE, _LEAST_SCALE = 0.5, 0.02  # of the widest like joint's scale, and in the joint's own unit
_WIDER = 0.3  # the weight of a gripper that is too wide: an object held askew may still do
_EMPTY, _RESTS = 0.1, 0.02  # of a hand's scale: past the demonstrated width, and in a tick
_FINISHED = 0.06  # the share of a demonstration's reach within which it has come to its end
_ADVANCE, _REALIGNED = 0.03, 0.2  # shares of the way: progress, and a step back that corrects an alignment


@dataclass(frozen=True)
class Course:
    """These are the demonstrations, a row for each tick. A short one repeats its last row."""

    poses: np.ndarray
    """Demonstrations x ticks x values, over `scale`: the joint targets, or else what `Follower.pose` says."""
    readings: np.ndarray
    """Likewise: a hand's joint as measured, and any other's lag. It has no values without joint targets."""
    scale: np.ndarray
    hands: np.ndarray
    """For each value: 1 or -1 for a joint of a hand, as it opens upwards or downwards, and otherwise 0."""

    @classmethod
    def of(cls, episodes: Sequence[Episode], period: int) -> Self:
        first, ticks = episodes[0], max(len(range(0, len(each), period)) for each in episodes)
        hands = units.hands(pose_names(first))
        rows = []
        for episode in episodes:
            senses = Senses(episode.absolute_actions, hands)
            own = [senses.read(*tick) for tick in ticks_of(episode, period)]
            rows.append([np.array(part) for part in zip(*own, strict=True)])
        spread = np.concatenate([poses for poses, _ in rows]).std(0)
        for alike in hands, ~hands:
            spread[alike] = spread[alike].clip(min=_LEAST_SHARE * spread[alike].max(initial=0))
        scale = spread.clip(min=_LEAST_SCALE)
        poses, readings = (
            np.stack([np.pad(own, [(0, ticks - len(own)), (0, 0)], mode="edge") for own in part])
            for part in zip(*rows, strict=True)
        )
        poses, readings = ((part / scale[: part.shape[2]]).astype(np.float32) for part in (poses, readings))
        return cls(poses, readings, scale, hands * _opening(poses, readings))

    @cached_property
    def weights(self) -> np.ndarray:
        """People hold a hand of many fingers as they please, so all count for no more than two grippers."""
        return np.where(self.hands, 2 / max(2, int(np.count_nonzero(self.hands))), 1).astype(np.float32)

    @cached_property
    def weighted(self) -> np.ndarray:
        return self.poses * self.weights

    @cached_property
    def path(self) -> np.ndarray:
        """Return how far each demonstration has come: demonstrations x ticks."""
        steps = np.linalg.norm(np.diff(self.weighted, axis=1, prepend=self.weighted[:, :1]), axis=2)
        return steps.cumsum(1)

    @cached_property
    def ends(self) -> np.ndarray:
        """Return the tick from which each demonstration stays near its last pose."""
        away = np.linalg.norm(self.weighted - self.weighted[:, -1:], axis=2)
        far = away > _FINISHED * away.max(1, keepdims=True)
        return np.where(far.any(1), far.shape[1] - far[:, ::-1].argmax(1), 0)

    @cached_property
    def speed(self) -> np.ndarray:
        """Return a brisk pace for each value, in its own unit a tick: that of the fastest one like it."""
        steps, speed = np.abs(np.diff(self.poses, axis=1)) * self.scale, self.scale / 10
        for alike in self.hands != 0, self.hands == 0:
            if (fastest := steps[..., alike].max(2, initial=0)).any():
                speed[alike] = np.quantile(fastest[fastest > 0], 0.9)
        return speed


def pose_names(episode: Episode) -> tuple[str, ...]:
    return episode.action_names if episode.absolute_actions else episode.joint_names or episode.action_names


def ticks_of(episode: Episode, period: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each tick's joints, and the actions that were applied from the tick before up to its own."""
    qpos, actions = episode.qpos, episode.applied_action
    return [(qpos[row], actions[max(0, row - period + 1) : row + 1]) for row in range(0, len(qpos), period)]


def _opening(poses: np.ndarray, readings: np.ndarray) -> np.ndarray:
    """An object stops a hand short on its closing side. One that nothing stops opens upwards, as ours do."""
    if not readings.size:
        return np.ones(poses.shape[2], int)
    short = np.quantile(readings - poses, [0.05, 0.95], axis=(0, 1))
    return np.where(-short[0] > 2 * np.maximum(short[1], 0.1), -1, 1)


class Senses:
    """This turns joints and actions into a pose and readings, in the robot's units."""

    def __init__(self, absolute: bool, hands: np.ndarray) -> None:
        self._absolute, self._hands = absolute, hands != 0
        self._commands: deque[np.ndarray] = deque(maxlen=_LAG)
        self._travelled = np.zeros(len(hands))

    def read(self, qpos: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Without joint targets, the pose is the joints or, without those too, the sum of the actions."""
        if not self._absolute:
            if len(qpos):
                return qpos, np.zeros(0)
            self._travelled = np.where(self._hands, actions[-1], self._travelled + actions.sum(0))
            return self._travelled, np.zeros(0)
        if len(qpos) != actions.shape[1]:
            return actions[-1], np.zeros(0)
        self._commands.append(actions[-1])
        followed = qpos.clip(np.min(self._commands, 0), np.max(self._commands, 0))
        return actions[-1], np.where(self._hands, qpos, qpos - followed)


class Place(NamedTuple):
    """This says where a rollout is along each demonstration, and how well it has matched that one."""

    ticks: np.ndarray
    costs: np.ndarray


class Follower:
    """This follows one attempt."""

    def __init__(self, course: Course, place: Place | None, left_out: int | None = None) -> None:
        """It begins at `place` or, with None, anywhere. `left_out` is a demonstration to ignore."""
        self._course, (count, ticks, _) = course, course.poses.shape
        self._costs = np.zeros((count, ticks), np.float32)
        grippers = (course.hands != 0) & (course.weights == 1)
        self._emphasis = np.where(grippers, _LANDMARK**2, 1).astype(np.float32)
        self._readings = np.full(len(course.scale), np.inf)  # of the tick before
        self._lately = np.zeros(count)  # how far each demonstration has been from the rollout
        if place:
            self._costs += np.where(np.arange(ticks) == place.ticks[:, None], place.costs[:, None], np.inf)
        if left_out is not None:
            self._costs[left_out] = self._lately[left_out] = np.inf
        self._compared = min(_NEAREST, count - (left_out is not None))
        self._signs = {kind: deque[np.ndarray](maxlen=ticks) for kind, ticks in _LASTING.items()}
        self._best_progress, self.stalled = -np.inf, 0
        """Ticks since the rollout last made progress."""
        self.progress = 0.0
        """The share of the demonstrations' way that lies behind it."""
        self.ended = 0
        """Ticks for which it has been at the demonstrations' end."""
        self.empty = np.zeros(len(course.scale), bool)
        """Whether each hand has closed further than theirs did here, and nearly as far as it was told."""

    def update(self, pose: np.ndarray, readings: np.ndarray) -> Place:
        """Take a tick's values, over the course's scale."""
        course = self._course
        skipped, apart = _SKIP_COST * course.path, course.weighted - np.float32(pose * course.weights)
        reached = np.minimum.accumulate(self._costs - skipped, axis=1) + skipped
        distances = np.sqrt(np.square(apart) @ self._emphasis)
        self._costs = reached + distances
        self._costs -= self._costs.min()
        place = Place(self._costs.argmin(1), self._costs.min(1))
        # Those that picked an object up in the same place need not be those that put it down there.
        self._lately = _MEMORY * self._lately + distances[np.arange(len(distances)), place.ticks]
        nearest = np.argsort(self._lately, kind="stable")[: self._compared]
        self._compare(pose, readings, nearest, place.ticks[nearest])
        self._note_progress(nearest, place.ticks[nearest])
        return place

    def signs(self) -> dict[str, np.ndarray]:
        """Return, for each kind of alarm, by how much each value has lain outside the demonstrations'."""
        return {kind: np.min(own, 0) * (len(own) == own.maxlen) for kind, own in self._signs.items()}

    def _compare(self, pose: np.ndarray, readings: np.ndarray, nearest: np.ndarray, at: np.ndarray) -> None:
        course = self._course
        around = (at[:, None] + np.arange(-_WINDOW, _WINDOW + 1)).clip(0, course.poses.shape[1] - 1)
        astray = _outside(pose, course.poses[nearest[:, None], around])
        grip = blocked = np.zeros(len(pose))
        if len(readings):
            off = _outside(readings, course.readings[nearest[:, None], around])
            # A joint that lags less than theirs has lost a resistance, as an unnamed gripper does.
            freed = np.abs(readings) < np.abs(readings - off)
            blocked, loose = (np.abs(off) * (course.hands == 0) * each for each in (~freed, freed))
            # A hand that was told to be elsewhere says nothing by being there.
            wider = course.hands * (off - astray.clip(np.minimum(off, 0), np.maximum(off, 0)))
            self.empty = -wider > np.maximum(_EMPTY, 1.5 * np.abs(readings - pose))
            # A hand that has come to rest on something still holds it, though by a thinner part.
            holds = ~self.empty & (np.abs(readings - self._readings) < _RESTS)
            grip = np.maximum(-wider * np.where(holds, _WIDER, 1), _WIDER * wider) + loose
            self._readings = readings
        astray = np.abs(astray) * course.weights
        for kind, sign in ("grip", grip), ("blocked", blocked), ("astray", astray):
            self._signs[kind].append(sign)

    def _note_progress(self, nearest: np.ndarray, at: np.ndarray) -> None:
        path, ends = self._course.path, self._course.ends[nearest]
        shares = np.minimum(1, (path[nearest, at] + 1e-6) / (path[nearest, ends] + 1e-6))
        self.progress = progress = float(shares.mean())
        self.ended = self.ended + 1 if np.mean(at >= ends) >= 0.5 else 0
        self.stalled += 1
        if self.ended or not -_REALIGNED < progress - self._best_progress < _ADVANCE:
            self._best_progress, self.stalled = progress, 0


def _outside(values: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Return how far each value lies above (or, negative, below) demonstrations x ticks x values."""
    rank = int(len(shown) >= _TRIMMED_FROM)
    low, high = np.sort(shown.min(1), 0)[rank], np.sort(shown.max(1), 0)[-1 - rank]
    return values - values.clip(low, high)
