"""This module limits every goal that reaches the followers. Arrays are followers x 7, in radians."""

import math

import numpy as np

from robotstack.core.aloha import ARM_JOINTS
from robotstack.hardware.arm import GRIPPER, REST_TOLERANCE, ArmState
from robotstack.hardware.config import RigConfig
from robotstack.hardware.geometry import Shape, gap, shape
from robotstack.hardware.gripper import Gripper

BLOCKED_AFTER = 0.5
"""Seconds for which a joint may stand still, far from its target, before it pushes less hard."""
BLOCKED_LEAD = 0.085
"""Radians. At the factory's gain this is a PWM of 350, the most that Interbotix lets a stalled motor have."""
_STILL = 0.05  # rad/s
_FOLDING = slice(1, 5)  # the joints from the shoulder to the wrist's angle, which set the links' heights
_REST_SLACK = 0.001  # metres, since a goal that was read from the motors is rounded to their ticks

# What to try when a step is unsafe: a share of it, for all joints, all but one, or only one. The last
# two let an arm slide along the table instead of sticking to it.
_JOINT_SETS = np.vstack([np.ones(7), 1 - np.eye(7), np.eye(7)])
_SHARES = np.vstack([*(share * _JOINT_SETS for share in (1, 0.5, 0.2, 0.05)), np.zeros(7)])

_RESOLUTION = 0.03  # radians between the poses that are tested along a line
_MARGIN = 0.01  # metres that a detour keeps to spare, for what lies between those poses
_ATTEMPTS = 1500
_SPREAD = (0.15, 0.9)  # radians by which samples stray, at first and at last: small detours come first


class Guard:
    def __init__(self, rig: RigConfig) -> None:
        followers = rig.named("follower")
        self._arms = list(followers.values())
        self._grippers = [Gripper(name, rig) for name in followers]
        self._limits, self._period = rig.limits, 1 / rig.rate_hz
        self._floor = rig.table_height + rig.limits.table_clearance
        self.low, self.high = self._ranges()
        self.rest = np.column_stack([[arm.rest_pose for arm in self._arms], self.high[:, GRIPPER]])
        """The rest pose, with the grippers open, since they then reach lowest."""
        heights = np.array([self._shape(arm, pose[None]).lowest[0] for arm, pose in enumerate(self.rest)])
        self._rest_floors = (heights - _REST_SLACK).clip(rig.table_height, self._floor)
        self.goal = np.zeros_like(self.low)
        """The last goal that was let through."""
        self._followed = self.goal  # each joint's last goal that it was close to
        self._blocked_for = np.zeros_like(self.low)
        self.limited_by = np.full(self.low.shape, "", object)
        """The last rule to change each joint's goal: `position`, `lead`, `speed`, `table` or `other arm`."""

    def start(self, goal: np.ndarray) -> None:
        """Ramp from the goal that the arms are holding."""
        self.goal = self._followed = goal.copy()
        self._blocked_for[:] = 0

    def step(self, target: np.ndarray, measured: ArmState, elapsed: float) -> np.ndarray:
        """Return the next goal on the way to a finite target, `elapsed` seconds after the last one."""
        elapsed = min(elapsed, self._period)  # a late tick earns no longer step
        self.limited_by[:] = ""
        goal = self._clipped("position", target, self.low, self.high)
        lead = self._lead(goal, measured, elapsed)
        # A measurement can hold a goal back along the way that it came, but never take it anywhere new.
        close = np.abs(self.goal - measured.position) <= BLOCKED_LEAD
        self._followed = np.where(close, self.goal, self._followed)
        least = np.minimum(measured.position - lead, np.maximum(self._followed, self.goal))
        most = np.maximum(measured.position + lead, np.minimum(self._followed, self.goal))
        within_lead = self._clipped("lead", goal, least, most)
        reach = self._limits.speed * elapsed
        goal = within_lead.clip(self.low, self.high)
        goal = self._clipped("speed", goal, self.goal - reach, self.goal + reach)
        self.goal = self._kept_clear(goal)
        return self.goal

    def waypoints(self, target: np.ndarray) -> list[np.ndarray]:
        """Return a way from the last goal to the target: just that if the line is clear, or none is found.

        The search is a rapidly exploring random tree (RRT) that tries for the target from each new node.
        """
        (spare,) = self._clearances(target[None])
        if spare.min() < 0 or self._furthest(self.goal, target, np.zeros_like(spare)) is target:
            return [target]
        margins, random = np.minimum(spare, _MARGIN), np.random.default_rng(0)
        tree = [[self.goal]]  # the path to each node
        for spread in np.geomspace(*_SPREAD, _ATTEMPTS):
            path = tree[random.integers(len(tree))] if random.random() < 0.7 else tree[0]
            sample = _sample(path[-1], target, spread, random).clip(self.low, self.high)
            pose = self._furthest(path[-1], sample, margins)
            if np.abs(pose - path[-1]).max() >= _RESOLUTION:
                tree.append([*path, pose])
                if self._furthest(pose, target, margins) is target:
                    return self._shortened([*path, pose, target], margins)[1:]
        return [target]

    def allows(self, pose: np.ndarray) -> bool:
        """Return whether this pose keeps clear of the table and of the other arm."""
        return bool(self._clearances(pose.clip(self.low, self.high)[None]).min() >= 0)

    def _furthest(self, start: np.ndarray, end: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return how far the line is free. Arms that are too close may move in any way that is no closer."""
        poses = np.linspace(start, end, 2 + math.ceil(np.abs(end - start).max() / _RESOLUTION))
        spare = self._clearances(poses)
        barred = (spare[1:] < np.minimum(spare[:-1], margins) - 1e-9).any(axis=1)
        return poses[barred.argmax()] if barred.any() else end

    def _shortened(self, path: list[np.ndarray], margins: np.ndarray) -> list[np.ndarray]:
        """Drop the waypoints that a straight line can skip."""
        for index in range(len(path) - 1, 0, -1):
            if index == 1 or self._furthest(path[0], path[index], margins) is path[index]:
                return [path[0], *self._shortened(path[index:], margins)]
        return path

    def _clearances(self, poses: np.ndarray) -> np.ndarray:
        """Return, for each pose of all followers, the metres to spare under each arm and between the two."""
        shapes = [self._shape(arm, poses[:, arm]) for arm in range(len(self._arms))]
        spare = [each.lowest - self._floors(arm, poses[:, arm]) for arm, each in enumerate(shapes)]
        if len(shapes) == 2:
            spare.append(gap(*shapes) - self._limits.arm_clearance)
        return np.array(spare).T

    def _floors(self, arm: int, poses: np.ndarray) -> np.ndarray:
        """A folded elbow lies under a cautious clearance, so near rest an arm may be as low as at rest."""
        folded = np.abs(poses - self.rest[arm])[:, _FOLDING].max(axis=1) < REST_TOLERANCE
        return np.where(folded, self._rest_floors[arm], self._floor)

    def _ranges(self) -> np.ndarray:
        ranges = np.empty((2, len(self._arms), 7))
        for index, (arm, gripper) in enumerate(zip(self._arms, self._grippers, strict=True)):
            ranges[:, index, :GRIPPER] = arm.hardware.low, arm.hardware.high
            ranges[:, index, GRIPPER] = gripper.angle(0), gripper.angle(1)
            for joint, name in enumerate(ARM_JOINTS):
                if narrower := self._limits.joints.get(f"{arm.side}_{name}"):
                    ranges[:, index, joint] = np.clip(narrower, *ranges[:, index, joint])
        return ranges

    def _clipped(self, reason: str, goal: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        clipped = goal.clip(low, high)
        self.limited_by[clipped != goal] = reason
        return clipped

    def _lead(self, target: np.ndarray, measured: ArmState, elapsed: float) -> np.ndarray:
        """A goal far ahead of a blocked joint would overload it, and make it snap once it is freed."""
        blocked = (np.abs(target - measured.position) > BLOCKED_LEAD) & (np.abs(measured.velocity) < _STILL)
        self._blocked_for = np.where(blocked, self._blocked_for + elapsed, 0.0)
        lead = np.where(self._blocked_for > BLOCKED_AFTER, BLOCKED_LEAD, self._limits.lead)
        lead[:, GRIPPER] = np.inf  # it grips by being blocked, under its current limit
        return lead

    def _kept_clear(self, goal: np.ndarray) -> np.ndarray:
        (spare,) = self._clearances(goal[None])
        if spare.min() >= 0 or (spare >= np.minimum(self._clearances(self.goal[None])[0], 0)).all():
            return goal
        too_low = spare[: len(goal)].min() < 0
        allowed = self.goal.copy()
        for arm in range(len(goal)):
            allowed[arm] = self._nearest_clear(arm, allowed, goal[arm])
        self.limited_by[allowed != goal] = "table" if too_low else "other arm"
        return allowed

    def _nearest_clear(self, arm: int, standing: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """An arm that is already too low or too near may move in any way that makes it no worse."""
        poses = _SHARES * wanted + (1 - _SHARES) * standing[arm]  # the last one stays put
        shapes = self._shape(arm, poses)
        clear = shapes.lowest >= np.minimum(self._floors(arm, poses), shapes.lowest[-1])
        ranked = np.square(poses - wanted).sum(axis=1).argsort(kind="stable")
        ranked = ranked[clear[ranked]]
        if len(standing) == 1:
            return poses[ranked[0]]
        other = self._shape(1 - arm, standing[1 - arm][None])
        # Distances are the dear part, and the first choice usually passes.
        for tried in np.split(ranked, [1, 16]):
            rows = [*tried, -1]
            gaps = gap(Shape(shapes.lowest[rows], shapes.capsules[rows]), other)
            if len(apart := tried[gaps[:-1] >= min(self._limits.arm_clearance, gaps[-1])]):
                return poses[apart[0]]
        return standing[arm]

    def _shape(self, arm: int, poses: np.ndarray) -> Shape:
        config = self._arms[arm]
        assert config.base is not None
        fingers = np.array([self._grippers[arm].slide(angle) for angle in poses[:, GRIPPER].tolist()])
        return shape(poses[:, :GRIPPER], fingers, config.base, config.yaw, config.hardware.wrist_camera)


def _sample(pose: np.ndarray, goal: np.ndarray, spread: float, random: np.random.Generator) -> np.ndarray:
    """Each arm stays, goes to its goal, or goes part of the way and strays. Grippers stay."""
    sample = pose.copy()
    for arm, joints in enumerate(sample[:, :-1]):
        move = random.choice(["stay", "goal", "stray"], p=[0.3, 0.15, 0.55])
        if move == "goal":
            joints[:] = goal[arm, :-1]
        elif move == "stray":
            part_way = random.uniform(0, 0.3) * (goal[arm, :-1] - joints)
            joints += part_way + random.normal(0, spread, len(joints))
    return sample
