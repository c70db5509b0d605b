"""This module shows a policy where the objects are in generated frames, and which frames are real."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from robotstack.core.aloha import FINGER_TIPS
from robotstack.data.episode import Episode
from robotstack.data.sightings import sightings
from robotstack.hardware.geometry import HAND, link_frames
from robotstack.policies.base import ImitationPolicy
from robotstack.training.demonstrations import is_simulated
from robotstack.training.samples import Samples

_LABELLED, _REAL, _BATCH = 1000, 200, 50  # frames, at most
_ENOUGH = 8  # episodes
_SLACK = 0.01  # metres by which a reach varies for no reason
_UNEXPLAINED = 0.2  # of the variance of an object's starts, at most


def count_looks(episodes: Sequence[Episode], cameras: Sequence[str]) -> int:
    """Return 0 if too few say where their objects are. Otherwise 1, or 2 if some are a real robot's."""
    if sum(any(sightings(episode, camera) for camera in cameras) for episode in episodes) < _ENOUGH:
        return 0
    return 1 if all(map(is_simulated, episodes)) else 2


def fit_sightings(
    policy: ImitationPolicy, samples: Samples, episodes: Sequence[Episode], threads: int
) -> bool:
    """Return whether the episodes, which are those of the samples, say where their objects are."""
    if not count_looks(episodes, tuple(policy.info.cameras)):
        return False
    known = {camera: [sightings(each, camera) for each in episodes] for camera in policy.info.cameras}
    labelled = np.flatnonzero([any(own) for own in zip(*known.values(), strict=True)])
    groups = samples.evenly_spaced(_LABELLED, _BATCH, recorded=True, episodes=labelled)
    located, places = list(zip(*samples.locate(np.concatenate(groups)), strict=True)), []
    for camera, own in known.items():
        names = list(dict.fromkeys(name for each in own for name in each))
        numbers = {at: episodes[at].frame_index(camera) for at in labelled.tolist()}
        places.append(np.full((len(located), len(names), 2), np.nan, np.float32))
        for frame, (at, row) in enumerate(located):
            for name, seen in own[at].items():
                places[-1][frame, names.index(name)] = seen[numbers[at][row]]
    real = np.flatnonzero([not is_simulated(each) for each in episodes])
    others, expected = [], [each[:0] for each in places]
    if len(real):
        firsts = [samples.evenly_spaced(1, 1, recorded=True, episodes=each)[0] for each in real[:_REAL, None]]
        others = [*firsts, *samples.evenly_spaced(_REAL, _BATCH, recorded=True, episodes=real)]
        reaches = np.array([_reaches(each) for each in episodes])
        expected = [_expected_starts(own, reaches, real[:_REAL]) for own in known.values()]
    with (
        closing(samples.batches(groups, threads)) as frames,
        closing(samples.batches(others, threads)) as rest,
    ):
        policy.fit_sightings(frames, places, rest, expected)
    return True


def _reaches(episode: Episode) -> np.ndarray:
    """Return the x and y of each ALOHA arm's finger tips as its gripper first closes, and next opens."""
    places = []
    for arm in episode.applied_action.reshape(len(episode), -1, 7).swapaxes(0, 1):
        opened = arm[:, 6] > 0.5
        changes = np.flatnonzero(np.diff(opened))
        rows = np.append(changes[int(not opened[0]) :], [-1, -1])[:2]
        rotations, origins = link_frames(arm[rows, :6], (0, 0, 0), 0)
        places.append(origins[:, HAND, :2] + FINGER_TIPS * rotations[:, HAND, :2, 0])
    return np.ravel(places)


def _expected_starts(known: list[dict[str, np.ndarray]], reaches: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return real episodes x objects x 2: where the twin shows objects to which the arms reach as they did.

    It is NaN for an object whose start the generated episodes' reaches do not tell.
    """
    names = list(dict.fromkeys(name for each in known for name in each))
    expected = np.full((len(real), len(names), 2), np.nan, np.float32)
    for index, name in enumerate(names):
        own = [at for at, each in enumerate(known) if name in each]
        starts, inputs = np.array([known[at][name][0] for at in own]), reaches - reaches[own].mean(0)
        moments = inputs[own].T @ inputs[own] / len(own) + _SLACK**2 * np.eye(inputs.shape[1])
        fitted = starts.mean(0) + inputs @ np.linalg.solve(moments, inputs[own].T @ starts / len(own))
        if (fitted[own] - starts).var(0).sum() < _UNEXPLAINED * starts.var(0).sum():
            expected[:, index] = fitted[real]
    return expected
