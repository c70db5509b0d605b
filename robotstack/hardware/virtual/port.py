"""A bus behind a pseudo-terminal, which stands for an arm's USB adapter."""

import fcntl
import os
import termios
import time
import tty
from collections import deque
from contextlib import suppress
from pathlib import Path

from robotstack.core.clock import SystemClock
from robotstack.hardware.virtual.bus import Bus
from robotstack.hardware.virtual.control_table import BAUD_RATES
from robotstack.hardware.virtual.protocol import Receiver, Request

_BAUDS = {getattr(termios, f"B{baud}", None): baud for baud in BAUD_RATES}
_TIOCGEXCL = 0x80045440  # asks whether a terminal is in exclusive mode


class Port:
    """`link` names the terminal while it is plugged in, as a udev rule's link does."""

    def __init__(self, link: Path, bus: Bus, clock: SystemClock) -> None:
        self.link, self.bus, self._clock = link, bus, clock
        self.latency = 0.001
        """The adapter's latency timer, in seconds."""
        self.plugged = False
        self.plug()

    def plug(self) -> None:
        if self.plugged:
            return
        # Our copy of the far end stays open, or the near end would signal a hang-up between users.
        self._near, self._far = os.openpty()
        tty.setraw(self._far)
        os.set_blocking(self._near, False)
        self.link.symlink_to(os.ttyname(self._far))
        self._receiver = Receiver()
        self._replies: deque[tuple[float, bytes]] = deque()
        self._wire_free = 0.0
        self.plugged = True

    def unplug(self) -> None:
        """Pull the USB cable. The motors have their own supply, and carry on."""
        if self.plugged:
            self.plugged = False
            self.link.unlink(missing_ok=True)
            self._replies.clear()
            os.close(self._near)
            os.close(self._far)

    def end_abandoned_exclusion(self) -> None:
        """A real adapter forgets TIOCEXCL when its user dies, but a pseudo-terminal keeps it."""
        with suppress(OSError):  # its user still has the lock
            if self.plugged and any(fcntl.ioctl(self._far, _TIOCGEXCL, bytes(4))):
                fcntl.flock(self._far, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.ioctl(self._far, termios.TIOCNXCL)
                fcntl.flock(self._far, fcntl.LOCK_UN)

    @property
    def replying(self) -> bool:
        return bool(self._replies)

    def fileno(self) -> int:
        return self._near

    def requests(self) -> list[Request]:
        try:
            return list(self._receiver.feed(os.read(self._near, 4096)))
        except BlockingIOError:  # flushed by the other end since it became readable
            return []

    def answer(self, request: Request, arrival: float) -> None:
        """Let the motors act, and queue their reply. `arrival` is on the machine's monotonic clock."""
        baud = _BAUDS.get(termios.tcgetattr(self._far)[5])
        if baud is None:
            return
        exchange = self.bus.exchange(request, baud, self._clock.now())
        # The vendor's SDK times out by the wall clock, so a slow rig keeps a real-time wire.
        haste = max(self._clock.speed, 1.0)
        self._wire_free = max(self._wire_free, arrival) + exchange.seconds / haste
        if exchange.reply:
            self._replies.append((self._wire_free + self.latency / haste, exchange.reply))

    def deliver(self) -> float:
        """Hand over the replies that have crossed the wire. Returns when the next one will have."""
        while self._replies and self._replies[0][0] <= time.monotonic():
            with suppress(BlockingIOError):  # nobody reads, and the adapter's buffer overflows
                os.write(self._near, self._replies.popleft()[1])
        return self._replies[0][0] if self._replies else float("inf")
