"""Writers and policies that fail, for child processes to load."""

import errno
import itertools
import os
import time

import numpy as np

from robotstack.data.writer import EpisodeWriter
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.virtual.client import ask_scene

WAIST = 0.2


class Writer(EpisodeWriter):
    """Its disk fails in the second episode."""

    def __init__(self, path, spec, fault, config):
        super().__init__(path, spec)
        self.fault, self.config = fault, config

    def add(self, transition):
        if self.path.name == "episode_1.hdf5" and transition.index == 10:
            with self._writing():
                if self.fault == "full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self.stall_until_the_goals_stop()
        super().add(transition)

    def stall_until_the_goals_stop(self):
        counts = []
        while len(counts) < 3 or counts[-1] != counts[-3]:
            report = ask_scene(self.config.scene, command="report", goals=True)
            counts.append(len(report["follower_right"]["goals"]))
            rig_clock(self.config).sleep(0.15)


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
