"""Lets a supervisor stop a motion before any of its goals, and notices when a motion was interrupted."""

from collections.abc import Callable

from robotstack.core.clock import Clock

INTERRUPTED_AFTER = 0.25
"""Seconds by which a goal is overdue when the world may have moved on, so that the next goals ramp slowly."""


class Supervision:
    def __init__(self, rate_hz: float, clock: Clock) -> None:
        self._period, self._clock = 1 / rate_hz, clock
        self.check: Callable[[float], None] = lambda overdue: None
        """See `Guarded.supervise`."""
        self.begin_motion()

    def begin_motion(self) -> None:
        """The arms have been standing still on purpose, so the wait until the next goal is no stall."""
        self._due: float | None = None

    def before_goal(self) -> bool:
        """Call the check. Returns whether the motion has been interrupted, by a stall or by the check."""
        due = self._clock.now() if self._due is None else self._due
        self.check(max(0.0, self._clock.now() - due))
        now = self._clock.now()
        self._due = now + self._period
        return now - due > INTERRUPTED_AFTER
