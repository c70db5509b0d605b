"""A warp moves a demonstration's path across the table, to where another start has put the objects.

A warp is three numbers: the shift along x and along y, in decisions at full speed, and the share of that
shift which remains once a grasped object has been carried. Actions here are normalised.
"""

from collections.abc import Sequence

import numpy as np

from robotstack.core.robot import RobotSpec

_MOVES = ("move_x", "move_y", "move_z")
_RAMP = 8  # decisions, over which the shift comes in
_GRASP = 0.3  # a change of the gripper's action
_GAIN = 0.25  # the share of its distance from the path that a correction makes up in one decision
_JITTER = 0.25  # the spread of the noise on each move, so that there are distances to correct


def hand_moves(spec: RobotSpec) -> list[int]:
    """Return the actions that displace the hand along x, y and z, or none if the robot lacks them."""
    if spec.absolute_actions or not set(_MOVES) <= set(spec.action_names):
        return []
    return [spec.action_names.index(name) for name in _MOVES]


class WarpedDemonstration:
    """A phase is a time of the demonstration, in decisions. A place is the sum of the moves so far."""

    def __init__(self, actions: np.ndarray, moves: Sequence[int], decisions: int) -> None:
        """`moves` is what `hand_moves` gives, and `decisions` is the length of an episode."""
        self._actions, self._moves = actions, list(moves)
        self.shape = decisions, actions.shape[1]
        """Of an episode's actions."""
        self._phases = np.arange(len(actions) + 1)
        self._path = np.vstack([np.zeros(3), actions[:, self._moves].cumsum(0)])
        others = np.delete(actions, self._moves, 1)
        gripping = np.maximum.accumulate((np.abs(others - others[0]) > _GRASP).any(1))
        carried = np.append(0, (np.linalg.norm(np.diff(self._path, axis=0), axis=1) * gripping).cumsum())
        self.carries = bool(carried[-1])
        """Whether the hand moves after a grasp. If not, the third number of a warp changes nothing."""
        # The object is lifted clear first, and the last of its way is as demonstrated.
        self._undone = np.interp(carried / (carried[-1] or 1), [0.2, 0.7], [0, 1])

    def attempt(self, warp: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return an episode's actions, which stray a little from the warped path, and the phase of each."""
        path, decisions = self._warped(warp), self.shape[0]
        # The phase slows down wherever the shift would take a move past its limit.
        clock = np.append(0, np.abs(np.diff(path, axis=0)).max(1).clip(1).cumsum())
        phases = np.interp(np.arange(decisions + 1), clock, self._phases)
        wanted, actions = self._along(path, phases), self._demonstrated(phases[:-1])
        place = np.zeros(3)
        for step, jitter in enumerate(random.normal(0, _JITTER, (decisions, 3))):
            move = wanted[step + 1] - wanted[step] + _GAIN * (wanted[step] - place) + jitter
            actions[step, self._moves] = move = move.clip(-1, 1)
            place += move
        return actions, phases[:-1]

    def corrections(self, warp: np.ndarray, taken: np.ndarray, phases: np.ndarray) -> np.ndarray:
        """Return the actions that would have led an attempt, from each of its places, onto this warp."""
        path, taken_moves = self._warped(warp), taken[:, self._moves]
        wanted, places = self._along(path, phases), taken_moves.cumsum(0) - taken_moves
        moves = self._along(path, phases + 1) - wanted + _GAIN * (wanted - places)
        actions = self._demonstrated(phases)
        actions[:, self._moves] = moves / np.abs(moves).max(1, keepdims=True).clip(1)
        return actions

    def _warped(self, warp: np.ndarray) -> np.ndarray:
        x, y, remaining = warp
        share = (self._phases / _RAMP).clip(max=1) - (1 - remaining) * self._undone
        return self._path + share[:, None] * (x, y, 0)

    def _along(self, path: np.ndarray, phases: np.ndarray) -> np.ndarray:
        return np.stack([np.interp(phases, self._phases, axis) for axis in path.T], 1)

    def _demonstrated(self, phases: np.ndarray) -> np.ndarray:
        return self._actions[phases.round().astype(int).clip(max=len(self._actions) - 1)]
