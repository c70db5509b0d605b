"""This module holds clocks to inject, so that tests need not wait and the virtual rig can run slowly."""

import time
from dataclasses import dataclass
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float:
        """Return the seconds since an arbitrary start. They never go back."""

    def sleep(self, seconds: float) -> None:
        """Wait for this long on this clock; zero or less returns at once."""


@dataclass(frozen=True)
class SystemClock:
    """This is the machine's monotonic clock, scaled. Processes that use the same speed read the same time."""

    speed: float = 1.0
    """Seconds on this clock for each real second."""

    def now(self) -> float:
        return time.monotonic() * self.speed

    def sleep(self, seconds: float) -> None:
        if seconds > 0:
            time.sleep(seconds / self.speed)
