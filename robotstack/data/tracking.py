"""This module measures how one episode's joints follow its actions: how late, how far and how closely."""

from dataclasses import dataclass, replace

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.formats import units
from robotstack.data.motion import gripper_columns, unit_sizes

TRAVEL = 0.1
"""A column moves if it covers this many radians, or this share of a gripper's range."""
_LEAST_ROWS, _COMPARED_ROWS = 20, 200
_LEAST_SECONDS = 2.0  # in less, a joint may only go one way, and then a lag looks like an offset
_LONGEST_LEAD = 2.0  # seconds
_TOGETHER, _UNRELATED = 0.9, 0.5  # correlations of a joint with an action
_COPY = 0.05  # of the usual change in a row
_FLAT = 1e-3  # of the joints' variance: fits that differ by less are equally good

_COLUMN = np.dtype(
    [
        ("moves", bool),
        ("gripper", bool),
        ("copied", bool),  # it moves, and is the same row's joint
        ("ignored", bool),  # one of it and its joint moves far, and the other goes its own way
        ("follower", np.int16),  # the joint that follows it in place of its own, or -1
        ("gain", float),  # how far its joint moves when it moves by 1
        ("offset", float),  # by how much it usually exceeds its joint, in radians
        ("scatter", float),  # the median distance of that excess from `offset`
    ]
)


@dataclass(frozen=True, slots=True)
class Tracking:
    """NaN stands for what the episode does not show."""

    actions: np.ndarray
    """A record for each action, with the fields of `_COLUMN`."""
    lead: float = np.nan
    """The rows by which the actions come before the joints. A robot that is there by the next row has 1."""
    misfit: float = np.nan
    """The share of the joints' variance that the actions do not explain at that lead."""


def paired_joints(episode: Episode) -> dict[int, int]:
    """Return the joint that each action may be a target for: that of its name, or else that in its place."""
    actions, joints = units.bare(episode.action_names), units.bare(episode.joint_names)
    named = {column: joints.index(name) for column, name in enumerate(actions) if name in joints}
    return named or {column: column for column in range(len(actions)) if len(actions) == len(joints)}


def tracking(episode: Episode) -> Tracking:
    """Compare the actions with the joints, if the episode is long enough to tell."""
    unknown = (False, False, False, False, -1, np.nan, np.nan, np.nan)
    found = np.array([unknown] * len(episode.action_names), _COLUMN)
    if len(episode) < _LEAST_ROWS or not (pairs := paired_joints(episode)):
        return Tracking(found)
    columns, joints = np.array(list(pairs.items())).T
    action, qpos, names = episode.applied_action, episode.qpos, episode.action_names
    found["moves"] = np.ptp(action, axis=0) > TRAVEL * unit_sizes(action, names)
    found["gripper"] = gripper_columns(action, names)
    sizes = unit_sizes(qpos, episode.joint_names)[joints]
    compared = _compared(found[columns], action[:, columns] / sizes, qpos[:, joints] / sizes, episode.rate_hz)
    found[columns] = compared.actions
    found["follower"] = np.append(joints, -1)[found["follower"]]
    return replace(compared, actions=found)


def _compared(found: np.ndarray, action: np.ndarray, qpos: np.ndarray, rate_hz: float) -> Tracking:
    """Fill in the records of actions whose joints stand in the same columns."""
    moves, grippers = found["moves"], found["gripper"]
    if not (arm := moves & ~grippers).any():
        return Tracking(found)
    found["copied"] = moves & (_rms(action - qpos) < _COPY * _rms(np.diff(action, axis=0)))
    if len(action) < _LEAST_SECONDS * rate_hz:
        return Tracking(found)
    reach = min(round(_LONGEST_LEAD * rate_hz) + 2, len(action) // 5)
    rows = np.unique(np.linspace(reach, len(action) - 1 - reach, _COMPARED_ROWS).astype(int))
    found["follower"] = np.where(arm, _other_followers(action[rows], qpos[rows + 1]), -1)
    lead, misfit = _lead(action[rows][:, arm], qpos[:, arm], rows, reach)
    shift = 1 if np.isnan(lead) else round(lead)
    rows = np.arange(max(0, -shift), len(action) - max(0, shift))
    action, qpos = action[rows], qpos[rows + shift]
    correlation = _correlation(action, qpos)
    travels = np.maximum(np.ptp(action, axis=0) * moves, np.ptp(qpos, axis=0)) > 3 * TRAVEL
    apart = np.median(np.abs(action - qpos), axis=0) > TRAVEL
    found["ignored"] = ~grippers & travels & apart & (np.abs(correlation) < _UNRELATED)
    together = moves & (np.abs(correlation) > _TOGETHER)
    # Actions of another kind, such as a hand's position, may by chance go with a few of the joints.
    if np.isnan(lead) or 2 * together[arm].sum() <= arm.sum():
        return Tracking(found)
    gain = np.where(together, correlation * qpos.std(0) / action.std(0).clip(1e-12), np.nan)
    offset = np.median(action - qpos, axis=0)
    mirrored = ~moves & ~grippers & (np.abs(offset) > np.maximum(20 * _rms(action + qpos), 4 * TRAVEL))
    found["gain"] = np.where(mirrored, -1, gain)
    # A gripper stops at what it holds, and its action may have a scale of its own.
    follows = np.abs(gain - 1) < np.where(grippers, 0.1, 0.5)
    found["follower"][follows] = -1
    rests = ~moves & ~grippers & ~mirrored & ~found["ignored"] & follows[arm].any()
    found["offset"] = np.where(follows | rests, offset, np.nan)
    found["scatter"] = np.median(np.abs(action - qpos - offset), axis=0)
    return Tracking(found, lead, misfit)


def _lead(action: np.ndarray, qpos: np.ndarray, rows: np.ndarray, reach: int) -> tuple[float, float]:
    """Return the shift at which the joints fit the actions of `rows` best, at any gain, and the misfit."""
    shifts, weights = np.arange(-reach, reach + 1), qpos.var(0)
    if not weights.any():
        return np.nan, np.nan
    misfits = (1 - _correlation(action[:, None], qpos[rows[:, None] + shifts]) ** 2) @ weights / weights.sum()
    before, inner, after = misfits[:-2], misfits[1:-1], misfits[2:]
    good = 2 * misfits.min() + _FLAT
    best = np.flatnonzero((inner <= before) & (inner < after) & (inner <= good))
    if not len(best) or misfits.max() < good:  # a steady ramp fits at every shift
        return np.nan, np.nan
    at = best[np.abs(shifts[best + 1] - 1).argmin()]  # a motion that repeats fits once in each period
    between = (before[at] - after[at]) / (2 * (before[at] - 2 * inner[at] + after[at]))  # a parabola's vertex
    return float(shifts[at + 1] + between), float(inner[at])


def _other_followers(action: np.ndarray, qpos: np.ndarray) -> np.ndarray:
    """Return, for each action, a joint that lies on it while each is far from its own partner, or -1."""
    distances = np.array([_rms(qpos - column[:, None]) for column in action.T])
    nearest, joints, own = distances.min(1), distances.argmin(1), distances.diagonal()
    apart = np.minimum(own, own[joints]) > np.maximum(4 * nearest, TRAVEL)
    return np.where(apart & (nearest < 0.4 * action.std(0)), joints, -1)


def _correlation(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Correlate along the first axis. A constant goes with nothing."""
    one, other = one - one.mean(0), other - other.mean(0)
    return (one * other).mean(0) / (_rms(one) * _rms(other)).clip(1e-12)


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(0))
