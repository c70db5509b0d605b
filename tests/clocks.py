from dataclasses import dataclass


@dataclass
class ManualClock:
    """This clock advances only when it is slept on."""

    time: float = 0.0

    def now(self) -> float:
        return self.time

    def sleep(self, seconds: float) -> None:
        self.time += max(seconds, 0.0)
