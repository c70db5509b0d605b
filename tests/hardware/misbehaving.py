"""Writers and policies that fail, for child processes to load."""

import errno
import itertools
import os
import time

import numpy as np

from robotstack.data.writer import EpisodeWriter

WAIST = 0.2


class Writer(EpisodeWriter):
    """Its disk fails in the second episode."""

    def __init__(self, path, spec, fault):
        super().__init__(path, spec)
        self.fault = fault

    def add(self, transition):
        if self.path.name == "episode_1.hdf5" and transition.index == 10:
            with self._writing():
                if self.fault == "full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                time.sleep(3)
        super().add(transition)


def policy(fault):
    """After its warm-up it gives one good chunk, which turns the waist."""
    calls = itertools.count()

    def predict(observation):
        chunk = np.tile([WAIST, -0.96, 1.16, 0, -0.3, 0, 0], (30, 1))
        if next(calls) <= 5:
            return chunk
        if fault == "stall":
            time.sleep(60)
        if fault == "die":
            os._exit(1)
        return chunk * np.nan if fault == "nan" else chunk[:, :6]

    return predict
