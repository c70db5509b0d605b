"""This module finds a way round the other arm and the table, where a slow move's straight line is barred.

It is a rapidly exploring random tree (RRT) that tries for the goal from each new node. Poses are arms x 7.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Clearances = Callable[[np.ndarray], np.ndarray]
"""For each of several poses, the metres to spare under each of the guard's rules."""

_RESOLUTION = 0.03  # radians between the poses that are tested along a line
_MARGIN = 0.01  # metres that a detour keeps to spare, for what lies between those poses
_ATTEMPTS = 1500
_SPREAD = (0.15, 0.9)  # radians by which samples stray, at first and at last: small detours come first


class _Node(NamedTuple):
    pose: np.ndarray
    parent: "_Node | None"


def plan(
    start: np.ndarray, goal: np.ndarray, low: np.ndarray, high: np.ndarray, clearances: Clearances
) -> list[np.ndarray]:
    """Return waypoints that end with the goal: just that if the line is clear, or no way is found."""
    at_goal = clearances(goal[None])[0]
    if at_goal.min() < 0 or _furthest(start, goal, clearances, np.zeros_like(at_goal)) is goal:
        return [goal]
    margins = np.minimum(at_goal, _MARGIN)

    def reaches(one: np.ndarray, other: np.ndarray) -> bool:
        return _furthest(one, other, clearances, margins) is other

    random, tree = np.random.default_rng(0), [_Node(start, None)]
    for spread in np.geomspace(*_SPREAD, _ATTEMPTS):
        parent = tree[random.integers(len(tree))] if random.random() < 0.7 else tree[0]
        sample = _sample(parent.pose, goal, spread, random).clip(low, high)
        pose = _furthest(parent.pose, sample, clearances, margins)
        if np.abs(pose - parent.pose).max() < _RESOLUTION:
            continue
        tree.append(_Node(pose, parent))
        if reaches(pose, goal):
            return _shortened(_path_to(_Node(goal, tree[-1])), reaches)[1:]
    return [goal]


def _sample(pose: np.ndarray, goal: np.ndarray, spread: float, random: np.random.Generator) -> np.ndarray:
    """Each arm stays, goes to its goal, or goes part of the way and strays. Grippers stay."""
    sample = pose.copy()
    for arm, joints in enumerate(sample[:, :-1]):
        move = random.choice(["stay", "goal", "stray"], p=[0.3, 0.15, 0.55])
        if move == "goal":
            joints[:] = goal[arm, :-1]
        elif move == "stray":
            joints += random.uniform(0, 0.3) * (goal[arm, :-1] - joints) + random.normal(
                0, spread, len(joints)
            )
    return sample


def _furthest(start: np.ndarray, end: np.ndarray, clearances: Clearances, margins: np.ndarray) -> np.ndarray:
    """Return how far the line is free. Arms that are too close may move in any way that is no closer."""
    poses = np.linspace(start, end, 2 + math.ceil(np.abs(end - start).max() / _RESOLUTION))
    spare = clearances(poses)
    barred = (spare[1:] < np.minimum(spare[:-1], margins) - 1e-9).any(axis=1)
    return poses[barred.argmax()] if barred.any() else end


def _path_to(node: _Node) -> list[np.ndarray]:
    return [*_path_to(node.parent), node.pose] if node.parent else [node.pose]


def _shortened(path: list[np.ndarray], reaches: Callable[[np.ndarray, np.ndarray], bool]) -> list[np.ndarray]:
    """Drop the waypoints that a straight line can skip."""
    for index in range(len(path) - 1, 1, -1):
        if reaches(path[0], path[index]):
            return [path[0], *_shortened(path[index:], reaches)]
    return [path[0], *_shortened(path[1:], reaches)] if len(path) > 1 else path
