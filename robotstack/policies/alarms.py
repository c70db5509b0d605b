"""This module carries a prediction's alarms, and shows them to a person. It needs no torch."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from robotstack.core.progress import warn
from robotstack.core.robot import Observation

WARNING_PERIOD = 60.0  # seconds before the same warning is repeated
WARM_UP_CALLS = 5
"""Enough predictions for a GPU to capture its graph."""


class Prediction(NamedTuple):
    actions: np.ndarray
    alarms: tuple[str, ...] = ()


@dataclass(frozen=True)
class WarmUpObservation(Observation):
    """Nothing acts on its chunk. Its frames may be blank or show the rest pose, so nobody is warned of it."""


class AlarmWarnings:
    """A policy predicts many times a second, and the same alarm then comes with every chunk."""

    def __init__(self) -> None:
        self._warned: dict[str, float] = {}

    def show(self, alarms: Iterable[str]) -> None:
        now = time.monotonic()
        self._warned = {alarm: then for alarm, then in self._warned.items() if now - then < WARNING_PERIOD}
        for alarm in alarms:
            if alarm not in self._warned:
                self._warned[alarm] = now
                warn(alarm)
