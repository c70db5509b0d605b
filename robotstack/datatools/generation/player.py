"""This module plays a plan in a new scene, within the limits of a rig."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.linalg import inv
from scipy.interpolate import PchipInterpolator

from robotstack.calibration.discovery import KITS
from robotstack.core.loop import Controller
from robotstack.core.robot import Calibration, Observation
from robotstack.datatools.generation.handling import MOVED, NEAR, path_length
from robotstack.datatools.generation.kinematics import between, nearest_alike, solve
from robotstack.datatools.generation.plan import KEY, REST, ROW, Plan, Segment
from robotstack.datatools.generation.track import Scene
from robotstack.hardware.config import SIDES, Limits, RigConfig
from robotstack.hardware.gripper import Gripper
from robotstack.hardware.guard import Guard
from robotstack.hardware.readings import ArmState

_MISSED, _LOST = 0.015, 0.06  # metres: of a hand from its target, and of an object from its place in the hand
_BRISK = 1.5  # rad/s, past which the way to a key is given more time
_LOOK_AHEAD = 2  # keys before a contact, from which the objects are no longer followed
_WANDER = 0.12  # metres of a hand's way between two draws of noise
_SPARE = 0.0005  # metres of clearance, for the straight lines between the keys that the guard sees
_HELD_BACK = 0.02  # radians by which the guard must change a goal, to be named as a failure's cause


class GaveUp(Exception):
    """Its text says why an attempt cannot succeed."""


@dataclass(frozen=True)
class Noise:
    free: float
    """The standard deviation of each joint's wander, in radians."""
    at_contacts: float = 0.1
    """The share of it that is left where a hand or its load touches something."""


class Player(Controller):
    def __init__(self, plan: Plan, scene: Scene, noise: Noise, random: np.random.Generator) -> None:
        self._plan, self._scene = plan, scene
        self._items = [scene.names.index(name) for name in plan.track.names]
        self._arms = [_Arm(plan, arm, noise, random) for arm in range(2)]
        kit, usual = KITS["aloha1"], Limits()
        arms = {str(side): kit.arm("follower", side, side) for side in SIDES}
        limits = Limits(
            table_clearance=usual.table_clearance + _SPARE, arm_clearance=usual.arm_clearance + _SPARE
        )
        calibration = Calibration(dict.fromkeys(arms, kit.grippers["follower"]))
        rig = RigConfig(arms, calibration, rate_hz=1 / KEY, limits=limits)
        self._guard, self._gripper = Guard(rig), Gripper(SIDES[0], rig)
        self.hindrance: str | None = None
        """What may explain a failure."""

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        self._seen = observation
        if step == 0:
            self._actions = self._play()
        return next(self._actions, None)

    def _play(self) -> Iterator[np.ndarray]:
        action = wanted = self._seen.qpos.reshape(2, 7)
        self._guard.start(self._angles(action))
        for key in range(1, len(self._plan.track.actions)):
            hands, objects = self._scene.hands(), self._scene.objects()[self._items]
            earlier, wanted = wanted, np.array([arm.action(key, hands, objects) for arm in self._arms])
            parts = int(np.abs(wanted - earlier)[:, :6].max() / (_BRISK * KEY)) + 1
            for target in np.linspace(earlier, wanted, parts + 1)[1:]:
                allowed = self._guarded(target)
                for rule in set(self._guard.limited_by[np.abs(allowed - target) > _HELD_BACK]):
                    if rule in ("table", "other arm"):
                        self.hindrance = f"the guard kept an arm from the {rule}"
                yield from np.linspace(action, allowed, round(KEY / ROW) + 1)[1:].reshape(-1, 14)
                action = allowed
        yield from np.tile(action.ravel(), (round(REST / ROW), 1))

    def _guarded(self, target: np.ndarray) -> np.ndarray:
        assert self._seen.qvel is not None
        measured = ArmState(self._angles(self._seen.qpos), self._seen.qvel.reshape(2, 7), np.zeros((2, 7)))
        allowed = self._guard.step(self._angles(target), measured, KEY).copy()
        allowed[:, 6] = [self._gripper.action(angle) for angle in allowed[:, 6]]
        return allowed

    def _angles(self, action: np.ndarray) -> np.ndarray:
        angles = action.reshape(2, 7).copy()
        angles[:, 6] = [self._gripper.angle(opening) for opening in angles[:, 6]]
        return angles


class _Arm:
    """In a segment the hand keeps its demonstrated way relative to the target.

    Between segments, the offset of its joints from the demonstration's fades from one's into the next's.
    Solving for the hand all along would twist the arm wherever its wrist passes through straight.
    """

    def __init__(self, plan: Plan, arm: int, noise: Noise, random: np.random.Generator) -> None:
        self._track, self._arm, self._holds_at_end = plan.track, arm, plan.holds_at_end[arm]
        self._shown, self._segments = plan.track.actions[:, arm], list(plan.segments[arm])
        self._hands = plan.hands[:, arm]
        self._way = path_length(self._shown[:, :6])
        self._noise = noise.free * self._wander(random, noise.at_contacts)
        self._offset = self._left_offset = self._next_offset = np.zeros(6)
        self._left_at = 0  # the last key of the last segment, as the other `_left` values are of that
        self._move = self._left_move = self._regrip = self._left_regrip = np.eye(4)
        """How the target lies against the demonstration's, in the world; and the held object, in the hand."""
        self._aimed = False

    def action(self, key: int, hands: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the joints and the gripper for this key. The poses are those at the key before."""
        while self._segments and self._segments[0].stop < key:
            self._left_at, self._left_offset = self._segments.pop(0).stop, self._offset
            self._left_move, self._left_regrip = self._move, self._regrip
            self._next_offset, self._aimed = np.zeros(6), False
        gone = self._way[key] - self._way[self._left_at]
        if not self._segments:  # a hand that still holds something has no reason to move it elsewhere
            fading = 0 if self._holds_at_end else gone / max(2 * np.linalg.norm(self._left_offset), 1e-9)
            self._offset = self._left_offset * max(1 - fading, 0)
            return self._shown[key] + np.append(self._offset + self._noise[key], 0)
        segment = self._segments[0]
        if key <= segment.first - _LOOK_AHEAD or not self._aimed:
            self._aim(segment, key - 1, hands[self._arm], objects)
        if key >= segment.start:
            guess = self._next_offset if key == segment.start else self._offset
            self._offset, missed = self._solve(key, self._move @ self._hands[key] @ self._regrip, guess)
            if missed > _MISSED and key == segment.first:
                raise GaveUp("an object was out of reach")
        elif segment.steered is not None:
            self._offset = self._next_offset = self._solve(key, self._steered(segment, key), self._offset)[0]
        else:
            target = self._move @ self._hands[segment.start] @ self._regrip
            self._next_offset = self._solve(segment.start, target, self._next_offset)[0]
            share = gone / (self._way[segment.start] - self._way[self._left_at])
            self._offset = self._left_offset + share * (self._next_offset - self._left_offset)
        return self._shown[key] + np.append(self._offset + self._noise[key], 0)

    def _aim(self, segment: Segment, now: int, hand: np.ndarray, objects: np.ndarray) -> None:
        track, self._aimed, self._move, self._regrip = self._track, True, np.eye(4), np.eye(4)
        if (item := segment.target) is not None:
            shown, at_contact = track.objects[[now, max(segment.first - _LOOK_AHEAD, now)], item]
            # One that the other arm has yet to bring is expected where it was brought in the demonstration.
            carried = track.touches[now : segment.first, 1 - self._arm, item].any()
            if not (carried and np.linalg.norm((shown - at_contact)[:3, 3]) > MOVED):
                self._move = nearest_alike(objects[item], shown, track.periods[item]) @ inv(shown)
        if (item := segment.held) is not None:
            shown, found = (
                inv(track.hands[now, self._arm]) @ track.objects[now, item],
                inv(hand) @ objects[item],
            )
            if np.linalg.norm((shown - found)[:3, 3]) > _LOST:
                raise GaveUp(f"the {SIDES[self._arm]} hand lost {track.names[item]}")
            self._regrip = shown @ inv(nearest_alike(found, shown, track.periods[item]))

    def _steered(self, segment: Segment, key: int) -> np.ndarray:
        """Return the hand's pose when the object's own way is bent, which two arms then do alike."""
        poses = self._track.objects[self._left_at : segment.start + 1, segment.steered]
        way, shown = path_length(poses[:, :3, 3]), poses[key - self._left_at]
        share = way[key - self._left_at] / way[-1]
        move = between(self._left_move @ shown, self._move @ shown, share) @ inv(shown)
        return move @ self._hands[key] @ between(self._left_regrip, self._regrip, share)

    def _solve(self, key: int, target: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, float]:
        shown = self._shown[key, :6]
        joints, missed = solve(target, self._arm, shown, shown + guess)
        return joints - shown, missed

    def _wander(self, random: np.random.Generator, least: float) -> np.ndarray:
        """Return keys x 6 of smooth noise, which changes only as the hand moves, and shrinks at contacts."""
        way = path_length(self._hands[:, :3, 3])
        knots = _WANDER * np.arange(2 + way[-1] // _WANDER)
        exact, earlier = [0], 0
        for each in self._segments:
            exact += range(each.first if each.steered is None else earlier, each.last + 1)
            earlier = each.last
        freedom = (np.abs(way[:, None] - way[exact]).min(1) / (2 * NEAR)).clip(least, 1)
        return freedom[:, None] * PchipInterpolator(knots, random.standard_normal((len(knots), 6)))(way)
