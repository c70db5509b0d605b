"""This module gives the clock that a rig file asks for."""

import mmap
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from robotstack.core.clock import Clock, SystemClock
from robotstack.core.messages import RobotstackError
from robotstack.hardware.config import RigConfig

_HORIZON, _STOPPED_FOR = range(2)
FILE_BYTES = 16
_ABANDONED_AFTER = 20.0  # real seconds past the horizon; time then runs on, so that every timeout ends


@dataclass(frozen=True)
class LockstepClock(SystemClock):
    """This clock runs only up to a horizon, which one process keeps moving ahead in a shared file.

    While that process gets no CPU, time stands still for all, so no timeout fires because of it.
    """

    path: str = ""

    @cached_property
    def _shared(self) -> "memoryview[float]":
        try:
            with Path(self.path).open("r+b") as file:
                return memoryview(mmap.mmap(file.fileno(), FILE_BYTES)).cast("d")
        except (OSError, ValueError) as error:
            raise RobotstackError(
                f"The clock_file {self.path} is gone. Start its rig again with `robotstack rig virtual`."
            ) from error

    def now(self) -> float:
        # The horizon is read first and written last, so that time never goes back.
        horizon, free_running = self._shared[_HORIZON], self._free_running()
        if free_running > horizon + _ABANDONED_AFTER * self.speed:
            return free_running
        return min(free_running, horizon)

    def sleep(self, seconds: float) -> None:
        until = self.now() + seconds
        while seconds > 0:
            time.sleep(max(seconds / self.speed, 0.001))
            seconds = until - self.now()

    def allow(self, seconds: float, latest: float = float("inf")) -> None:
        """Let time run on for this long, but not past `latest`. Only one process may call this."""
        horizon, free_running = self._shared[_HORIZON], self._free_running()
        if free_running > horizon:
            self._shared[_STOPPED_FOR] += free_running - horizon
        self._shared[_HORIZON] = max(horizon, min(min(free_running, horizon) + seconds, latest))

    def _free_running(self) -> float:
        return -self._shared[_STOPPED_FOR] + time.monotonic() * self.speed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.speed, self.path)


def rig_clock(rig: RigConfig) -> SystemClock:
    return LockstepClock(rig.clock_speed, rig.clock_file) if rig.clock_file else SystemClock(rig.clock_speed)


def yield_to_control_loop(clock: Clock) -> None:
    """Lower this process's priority, but not on a lockstep clock, which is meant for a busy machine."""
    if not isinstance(clock, LockstepClock):
        niceness = os.nice(0) + 10
        for thread in Path("/proc/self/task").iterdir():  # on Linux each thread has a priority of its own
            with suppress(ProcessLookupError):  # it has ended meanwhile
                os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)
