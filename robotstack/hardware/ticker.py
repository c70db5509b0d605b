"""A steady rate that does not drift."""

from robotstack.core.clock import Clock


class Ticker:
    def __init__(self, rate_hz: float, clock: Clock) -> None:
        self.period, self._clock = 1 / rate_hz, clock
        self.restart()

    def restart(self) -> None:
        """The present tick begins now."""
        self._began = self._clock.now()

    def wait(self) -> None:
        """Until the next tick. One that is a little late is made up for; after a pause, none are."""
        due, now = self._began + self.period, self._clock.now()
        self._began = due if now - due < self.period else now
        self._clock.sleep(due - now)
