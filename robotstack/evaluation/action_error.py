"""This module measures predicted actions against demonstrated ones, beside a robot that holds still.

Training's validation and `eval --data` both use it. Every action here is in robot units.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from robotstack.core.features import DEGREES, UNCHANGED
from robotstack.data.episode import Episode
from robotstack.data.formats import units
from robotstack.evaluation.statistics import Interval, mean_interval

Verdict = Literal["better", "not clearly better", "no better"]
"""How an error compares with that of holding still."""

RADIANS = "rad"
_LEAST_GAIN = 0.05  # of holding still's error; a policy that only repeats its joints can gain this by chance
_PLAIN_SHARE = 0.5  # of it, in every episode; one or two episodes give no interval that could tell
_STILL_SHARE = 0.05  # of the widest travel among actions of the same kind
_STILL_TRAVEL = 0.01  # radians, or of a gripper's range: a few ticks of an encoder


@dataclass(frozen=True)
class Group:
    """A group's actions are of one kind, and either all move or all stay still, so they can be averaged."""

    name: str
    unit: str | None
    columns: tuple[int, ...]
    moves: bool

    def amount(self, value: float) -> str:
        return f"{value:.3g} {self.unit}" if self.unit else f"{value:.3g}"


@dataclass(frozen=True)
class Estimate:
    """This is a mean in which each episode counts once, since the rows of one are not independent."""

    mean: float
    ci95: Interval | None
    """None for a single episode."""

    @property
    def sign(self) -> int:
        """Return the side of zero on which the whole interval lies, or 0 if there is none."""
        return 0 if self.ci95 is None else int(self.ci95[0] > 0) - int(self.ci95[1] < 0)

    def __str__(self) -> str:
        return f"{self.mean:.4f}" + (" ({:.4f} to {:.4f})".format(*self.ci95) if self.ci95 else "")


@dataclass(frozen=True)
class GroupError:
    """These are mean absolute errors over one group's actions."""

    error: Estimate
    by_time: tuple[float, ...]
    """One for each step ahead. The first is that of the observation's own step."""
    jump: Estimate
    """The error of a chunk's first action, by which the robot would leave the demonstration at once."""
    worst_jump: float
    """The largest such error of any action in the group, in any chunk."""


@dataclass(frozen=True)
class Targets:
    """These are the chunks that were demonstrated from some rows. Chunks are samples x steps x actions."""

    demonstrated: np.ndarray
    valid: np.ndarray
    """Samples x steps: false past the end of a target."""
    episodes: np.ndarray
    """Each sample's episode."""
    still: np.ndarray
    """The chunks of a policy that holds still."""
    groups: tuple[Group, ...]
    """The first is the one that a verdict on the whole policy rests on."""

    def by_action(self, predicted: np.ndarray) -> np.ndarray:
        return self._by_episode(predicted).mean(0)

    def errors(self, predicted: np.ndarray, group: Group) -> GroupError:
        errors = self._errors(predicted)[..., group.columns]
        sums, counts = self._episode_sums(errors.mean(2)), self._episode_sums(self.valid)
        by_time = (sums / counts.clip(min=1)).sum(0) / (counts > 0).sum(0).clip(min=1)
        return GroupError(
            _estimate(sums.sum(1) / counts.sum(1), least=0),
            tuple(by_time[counts.any(0)].tolist()),
            _estimate(sums[:, 0] / counts[:, 0], least=0),
            float(errors[:, 0].max()),
        )

    def difference(self, predicted: np.ndarray, other: np.ndarray, group: Group) -> Estimate:
        """Return by how much the first error exceeds the second, paired by episode."""
        return _estimate((self._by_episode(predicted) - self._by_episode(other))[:, group.columns].mean(1))

    def verdict(self, predicted: np.ndarray, group: Group) -> Verdict:
        if not beats(*(self.errors(each, group).error.mean for each in (predicted, self.still))):
            return "no better"
        own, still = (self._by_episode(each)[:, group.columns].mean(1) for each in (predicted, self.still))
        clear = _estimate(own - still).sign < 0 or (own < _PLAIN_SHARE * still).all()
        return "better" if clear else "not clearly better"

    def part(self, samples: np.ndarray) -> "Targets":
        arrays = self.demonstrated, self.valid, self.episodes, self.still
        demonstrated, valid, episodes, still = (each[samples] for each in arrays)
        return Targets(demonstrated, valid, episodes, still, self.groups)

    def _errors(self, predicted: np.ndarray) -> np.ndarray:
        return np.abs(predicted.astype(np.float64) - self.demonstrated) * self.valid[..., None]

    def _by_episode(self, predicted: np.ndarray) -> np.ndarray:
        """Return episodes x actions."""
        return (
            self._episode_sums(self._errors(predicted).sum(1))
            / self._episode_sums(self.valid.sum(1))[:, None]
        )

    def _episode_sums(self, values: np.ndarray) -> np.ndarray:
        return np.array([values[self.episodes == each].sum(0) for each in np.unique(self.episodes)])


def targets_of(
    episodes: Sequence[Episode], which: np.ndarray, rows: np.ndarray, valid: np.ndarray
) -> Targets:
    """Read the chunks that start at these rows. `which` holds each row's position among the episodes."""
    used = np.unique(which)
    demonstrated = np.empty((*valid.shape, len(episodes[0].action_names)))
    still = np.empty_like(demonstrated[:, :1])
    for position in used:
        episode, own = episodes[position], which == position
        following = np.minimum(rows[own, None] + np.arange(valid.shape[1]), len(episode) - 1)
        demonstrated[own] = episode.applied_action[following]
        still[own] = holding_still(episode)[rows[own], None]
    groups = action_groups([episodes[position] for position in used])
    return Targets(demonstrated, valid, which, np.broadcast_to(still, demonstrated.shape), groups)


def holding_still(episode: Episode) -> np.ndarray:
    """Return, for each row, the action that would keep the robot where it is."""
    actions, qpos, joints = episode.applied_action, episode.qpos, episode.joint_names
    if not episode.absolute_actions:
        return np.zeros_like(actions)
    if set(episode.action_names) <= set(joints):
        return qpos[:, [joints.index(name) for name in episode.action_names]]
    # Without a reading for each action, the last command is all that is known of where the robot is.
    return qpos if qpos.shape == actions.shape else np.vstack([actions[:1], actions[:-1]])


def action_groups(episodes: Sequence[Episode]) -> tuple[Group, ...]:
    """Sort the actions by their units, and by whether these episodes move them. Those that move come first.

    An idle arm is easy to predict, and would otherwise dilute the error of the one that works.
    """
    first = episodes[0]
    names, absolute = first.action_names, first.absolute_actions
    grippers, angles = units.grippers(names), units.angles(names) & absolute
    grippers |= angles & units.hands(names)  # whose fingers are seldom in the arm's units
    angles &= ~grippers
    if units.only_numbered(names):
        angles[:] = False
    if readings := first.signature.actions.device_units:  # LeRobot's joints may be fractions of their travel
        angles &= [np.allclose(each, DEGREES) or np.allclose(each, UNCHANGED) for each in readings]
    kinds = (
        ("joints", RADIANS, angles),
        ("other actions" if angles.any() else "actions", None, ~angles & ~grippers),
        ("grippers", None, grippers),
    )
    actions = (episode.applied_action for episode in episodes)
    travel = np.mean([np.ptp(own, axis=0) if absolute else np.abs(own).max(0) for own in actions], axis=0)
    groups = []
    for moves in (True, False):
        for name, unit, members in kinds:
            least = max(_STILL_SHARE * travel[members].max(initial=0), _STILL_TRAVEL if absolute else 0)
            if columns := tuple(np.flatnonzero(members & ((travel > least) == moves)).tolist()):
                groups.append(Group(name if moves else f"idle {name}", unit, columns, moves))
    return tuple(groups)


def beats(error: float, still: float) -> bool:
    return error < (1 - _LEAST_GAIN) * still


def describe_verdict(verdict: Verdict, group: Group, error: float, still: float) -> str:
    """Return the words that follow a run's name."""
    return (
        f"is {verdict} than holding still: its error on the {group.name} is {group.amount(error)}, "
        f"against {group.amount(still)}"
    )


def _estimate(by_episode: np.ndarray, least: float = -np.inf) -> Estimate:
    interval = mean_interval(by_episode.tolist())
    return Estimate(float(by_episode.mean()), interval and (max(interval[0], least), interval[1]))
