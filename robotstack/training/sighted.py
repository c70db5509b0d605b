"""This module shows a policy where the objects are in generated frames, and which frames are real."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.sightings import sightings
from robotstack.policies.base import ImitationPolicy
from robotstack.training.demonstrations import is_simulated
from robotstack.training.samples import Samples

_LABELLED, _REAL, _BATCH = 1000, 200, 50  # frames, at most
_ENOUGH = 8  # episodes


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
    others = samples.evenly_spaced(_REAL, _BATCH, recorded=True, episodes=real) if len(real) else []
    with (
        closing(samples.batches(groups, threads)) as frames,
        closing(samples.batches(others, threads)) as rest,
    ):
        policy.fit_sightings(frames, places, rest)
    return True
