"""This module gives the SDK's packet handler a serial port, in place of its own.

The SDK's port spins while it waits, times out by the wall clock, and lets a second program in.
"""

import errno
import fcntl
import os
import select
import sys
import termios
from contextlib import suppress
from pathlib import Path

from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError

BAUD_RATE = 1_000_000
BYTE_SECONDS = 10 / BAUD_RATE
REPLY_TIMEOUT = 0.025
"""Seconds beyond the wire time. It covers an adapter's default latency and the factory's return delays."""
STRAGGLER_TIMEOUT = 0.002
"""How long to wait once a whole reply's worth of bytes is in: only stuffing can make it longer."""

_OPEN_FIXES = {
    errno.ENOENT: "does not exist. Plug the arm in, or correct the port; `robotstack rig init` finds them",
    errno.EACCES: "may not be opened by this user. Join the group dialout, and log in again",
    errno.EAGAIN: "is in use. Stop the other robotstack command, Dynamixel Wizard or the Interbotix node",
}
_OPEN_FIXES[errno.EBUSY] = _OPEN_FIXES[errno.EAGAIN]


class Port:
    """Methods in camel case are the ones that the SDK calls."""

    def __init__(self, owner: str, path: str, clock: SystemClock) -> None:
        import serial  # which comes with the SDK

        self._owner, self._path, self._clock = owner, path, clock
        self.is_using = False
        self._buffer = bytearray()
        self._deadline, self._awaited = 0.0, 0
        device = Path(path).expanduser()
        if user := _other_user(device):
            raise RobotstackError(
                f"{owner}'s port {path} is in use by {user}. Stop that program. If it is an Interbotix node, "
                "park the arm first."
            )
        try:
            # pyserial takes its lock before it changes or flushes anything, so the other user is unharmed.
            self._serial = serial.Serial(str(device), BAUD_RATE, timeout=0, exclusive=True)
        except (serial.SerialException, termios.error) as error:
            fix = _OPEN_FIXES.get(getattr(error, "errno", 0), "is not a serial port. Correct the port")
            raise RobotstackError(f"{owner}'s port {path} {fix}.") from error
        # The vendor's SDK ignores the lock, so have the kernel refuse whoever comes next.
        fcntl.ioctl(self._serial, termios.TIOCEXCL)

    def clearPort(self) -> None:
        self._buffer.clear()
        try:
            self._serial.reset_input_buffer()
        except termios.error as error:
            raise self._unplugged() from error

    def writePort(self, packet: list[int]) -> int:
        try:
            # In one system call, so that no signal can cut a packet in two.
            return os.write(self._serial.fileno(), bytes(packet))
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._unplugged() from error

    def setPacketTimeout(self, reply_bytes: int) -> None:
        self._awaited = reply_bytes
        self._deadline = self._clock.now() + reply_bytes * BYTE_SECONDS + REPLY_TIMEOUT

    def readPort(self, length: int) -> bytes:
        if not self._buffer:
            self._receive()
        chunk = bytes(self._buffer[:length])
        del self._buffer[:length]
        return chunk

    def isPacketTimeout(self) -> bool:
        """Wait for the next bytes. What has arrived counts, even if this process comes to it late."""
        return not self._buffer and not self._receive()

    def set_baud_rate(self, baud: int) -> None:
        self._serial.baudrate = baud

    def listen_for(self, seconds: float) -> None:
        """Set the deadline for replies whose number is not known."""
        self._awaited, self._deadline = sys.maxsize, self._clock.now() + seconds

    def drain(self) -> None:
        """Discard replies that are still on their way."""
        self.setPacketTimeout(1500)
        while self._receive() and self._clock.now() < self._deadline:
            self._buffer.clear()

    def close(self) -> None:
        if self._serial.is_open:
            with suppress(OSError):  # it may have been unplugged
                fcntl.ioctl(self._serial, termios.TIOCNXCL)
        self._serial.close()

    def _receive(self) -> bool:
        while not select.select([self._serial], [], [], self._time_left() / self._clock.speed)[0]:
            # Looking once more after the deadline, in case this process was held up on its way here.
            if not self._time_left() and not select.select([self._serial], [], [], 0)[0]:
                return False
        try:
            received = os.read(self._serial.fileno(), 4096)
        except OSError as error:
            raise self._unplugged() from error
        if not received:
            raise self._unplugged()
        self._buffer += received
        self._awaited -= len(received)
        if self._awaited <= 0:
            self._deadline = min(self._deadline, self._clock.now() + STRAGGLER_TIMEOUT)
        return True

    def _time_left(self) -> float:
        return max(self._deadline - self._clock.now(), 0.0)

    def _unplugged(self) -> RobotstackError:
        return RobotstackError(
            f"{self._owner} was unplugged from {self._path}. Arms that have power hold their pose. "
            "Plug its USB cable in again, and repeat the command."
        )


def _other_user(device: Path) -> str | None:
    """Name a process that has the port open already, perhaps with no lock, as the vendor's SDK does."""
    target = os.path.realpath(device)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            files = set()
            for descriptor in (process / "fd").iterdir():
                with suppress(FileNotFoundError):
                    files.add(str(descriptor.readlink()))
            # Whoever makes a pseudo-terminal, as a serial bridge does, keeps it open without using it.
            makes_terminals = any(file.endswith("/ptmx") for file in files)
            if target in files and not makes_terminals and process.name != str(os.getpid()):
                return f"{(process / 'comm').read_text().strip()} (process {process.name})"
    return None
