"""This module reads and writes groups of motors on one bus, with retries, and errors that name them.

The SDK frames and checks the packets. Its group classes are left aside: they drop the error byte,
read a failure as zero, and fail a whole group for one bad reply. So is its port, which spins while it waits,
times out by the wall clock, and lets a second program in.
"""

import errno
import fcntl
import os
import select
import sys
import termios
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError, require_extra
from robotstack.hardware.config import RigConfig
from robotstack.hardware.models import Motor
from robotstack.hardware.registers import TABLE_BYTES, Register, Table

BAUD_RATE = 1_000_000
BYTE_SECONDS = 10 / BAUD_RATE
REPLY_TIMEOUT = 0.025
"""Seconds beyond the wire time. It covers an adapter's default latency and the factory's return delays."""
STRAGGLER_TIMEOUT = 0.002
"""How long to wait once a whole reply's worth of bytes is in: only stuffing can make it longer."""
PATIENCE = 0.4
"""Seconds of retries before a motor counts as silent. The arms hold meanwhile."""
MIN_ATTEMPTS = 3
BOOT_SECONDS = 1.0
_PING_SECONDS = 0.8  # motors answer a broadcast ping in the order of their IDs, 3 ms apart
_ALERT = 0x80
_ID, _LENGTH, _ERROR, _DATA = 4, 5, 8, 9  # offsets in a status packet
_FRAMING = 4  # the bytes that the length field counts besides the data: instruction, error and CRC

_OPEN_FIXES = {
    errno.ENOENT: "does not exist. Plug the arm in, or correct the port; `robotstack rig init` finds them",
    errno.EACCES: "may not be opened by this user. Join the group dialout, and log in again",
    errno.EAGAIN: "is in use. Stop the other robotstack command, Dynamixel Wizard or the Interbotix node",
}
_OPEN_FIXES[errno.EBUSY] = _OPEN_FIXES[errno.EAGAIN]

Reply = tuple[bytes, bool]
"""The data, and whether the motor has a hardware error."""


class SilentMotors(RobotstackError):
    def __init__(self, message: str, motors: Sequence[int]) -> None:
        super().__init__(message)
        self.motors = motors


class Bus:
    def __init__(self, name: str, path: str, motors: Iterable[Motor], clock: SystemClock) -> None:
        require_extra("dynamixel_sdk", "hardware")
        import dynamixel_sdk

        self.name, self.path, self.clock = name, path, clock
        self.motors = {motor.id: motor for motor in motors}
        self.retries = 0
        self._port = Port(name, path, clock)
        self.close = self._port.close
        self._sdk, self._packets = dynamixel_sdk, dynamixel_sdk.PacketHandler(2.0)
        self._asked: tuple[int, int, Sequence[int]] = (0, 0, ())
        self._replies_in_flight = True  # a process that was killed may have asked last

    @classmethod
    def of_arm(cls, name: str, rig: RigConfig, clock: SystemClock) -> Self:
        return cls(name, rig.arms[name].port, rig.arms[name].hardware.motors, clock)

    def describe(self, motor: int) -> str:
        return f"{self.name}'s {self.motors[motor].joint} (motor {motor} on {self.path})"

    def request(self, address: int, size: int, motors: Sequence[int]) -> None:
        self._asked = (address, size, motors)
        self._replies_in_flight = True
        self._ask(motors)

    def collect(self) -> dict[int, Reply]:
        """Return every motor's reply to `request`, asking again those whose reply was lost or corrupt."""
        motors = self._asked[2]
        replies = self._listen(motors)
        self._replies_in_flight = len(replies) < len(motors)
        give_up, attempts = self.clock.now() + PATIENCE, 1
        while missing := [motor for motor in motors if motor not in replies]:
            if attempts >= MIN_ATTEMPTS and self.clock.now() > give_up:
                raise SilentMotors(self._silence(missing), missing)
            # Motors may wait for a silent one that is listed before them, so in the end each is asked alone.
            for group in [missing] if attempts == 1 else [[motor] for motor in missing]:
                self.retries += 1
                self._ask(group)
                replies |= self._listen(group)
            attempts += 1
        return replies

    def tables(self, motors: Iterable[int] | None = None) -> dict[int, Table]:
        if self._replies_in_flight:
            self._port.drain()
        self.request(0, TABLE_BYTES, list(self.motors if motors is None else motors))
        return {motor: Table(data) for motor, (data, _) in sorted(self.collect().items())}

    def send(self, register: Register, values: Mapping[int, int]) -> None:
        """Send one grouped write, which no motor answers."""
        content: list[int] = []
        for motor, value in values.items():
            content += [motor, *value.to_bytes(register.size, "little", signed=register.signed)]
        if bytes([0xFF, 0xFF, 0xFD]) in bytes(content):
            raise ValueError("The SDK would send this packet without the stuffing that it needs.")
        self._packets.syncWriteTxOnly(self._port, register.address, register.size, content, len(content))

    def store(self, register: Register, values: Mapping[int, int]) -> dict[int, Table]:
        """Write, and return the tables as read back: a motor that refuses a grouped write does not say so."""
        found: dict[int, Table] = {}
        for _ in range(MIN_ATTEMPTS):
            if values:
                self.send(register, values)
                found |= self.tables(values)
                values = {motor: value for motor, value in values.items() if found[motor][register] != value}
        for motor, value in values.items():
            raise RobotstackError(
                f"{self.describe(motor)} refused {register.name} = {value}. Run `robotstack rig check`."
            )
        return found

    def reboot(self, motors: Sequence[int]) -> None:
        """Clear a hardware error, which turns torque off: perhaps that of the motor's shadow too."""
        for motor in motors:
            self._packets.reboot(self._port, motor)
        self.clock.sleep(BOOT_SECONDS if motors else 0)

    def ping_all(self, baud: int) -> list[tuple[int, int]]:
        """Return the ID and model number of every motor that answers at this baud rate."""
        self._port.drain()
        self._port.serial.baudrate = baud
        try:
            ping = [0, 0, 0, 0, self._sdk.BROADCAST_ID, 3, 0, self._sdk.INST_PING, 0, 0]
            self._packets.txPacket(self._port, ping)
            self._port.listen_for(_PING_SECONDS)
            found, give_up = [], self.clock.now() + 2 * _PING_SECONDS  # noise never times out
            while self.clock.now() < give_up:
                packet, result = self._packets.rxPacket(self._port, False)
                if result == self._sdk.COMM_RX_TIMEOUT:
                    break
                if result == self._sdk.COMM_SUCCESS:
                    found.append((packet[_ID], int.from_bytes(packet[_DATA : _DATA + 2], "little")))
            return found
        finally:
            self._port.serial.baudrate = BAUD_RATE

    def _ask(self, motors: Sequence[int]) -> None:
        address, size, _ = self._asked
        self._packets.syncReadTx(self._port, address, size, list(motors), len(motors), False)

    def _listen(self, motors: Sequence[int]) -> dict[int, Reply]:
        size, replies = self._asked[1], {}
        for _ in motors:
            packet, result = self._packets.rxPacket(self._port, False)
            if result != self._sdk.COMM_SUCCESS or packet[_ID] not in motors:
                continue
            whole = packet[_LENGTH] | packet[_LENGTH + 1] << 8 == size + _FRAMING
            if whole and not packet[_ERROR] & ~_ALERT:
                replies[packet[_ID]] = bytes(packet[_DATA : _DATA + size]), bool(packet[_ERROR])
        return replies

    def _silence(self, motors: Sequence[int]) -> str:
        if len(motors) == len(self.motors):
            return (
                f"No motor of {self.name} answers on {self.path}. Switch the arm's 12 V supply on, and check "
                "that this is its port and that its motors are set to 1 Mbit/s."
            )
        return (
            f"No answer from {', '.join(map(self.describe, motors))}. Joints that have power hold their "
            "pose. Check the cable from the motor before it; `robotstack rig check` tries other settings."
        )


class Port:
    """Methods in camel case are the ones that the SDK calls."""

    # The SDK's busy flag is never kept, since an interrupted transfer would leave it set.
    is_using = property(lambda port: False, lambda port, busy: None)

    def __init__(self, owner: str, path: str, clock: SystemClock) -> None:
        import serial  # which comes with the SDK

        self._owner, self._path, self._clock = owner, path, clock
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
            self.serial = serial.Serial(str(device), BAUD_RATE, timeout=0, exclusive=True)
        except (serial.SerialException, termios.error) as error:
            fix = _OPEN_FIXES.get(getattr(error, "errno", 0), "is not a serial port. Correct the port")
            raise RobotstackError(f"{owner}'s port {path} {fix}.") from error
        # The vendor's SDK ignores the lock, so have the kernel refuse whoever comes next.
        fcntl.ioctl(self.serial, termios.TIOCEXCL)

    def clearPort(self) -> None:
        self._buffer.clear()
        try:
            self.serial.reset_input_buffer()
        except termios.error as error:
            raise self._unplugged() from error

    def writePort(self, packet: list[int]) -> int:
        try:
            # In one system call, so that no signal can cut a packet in two.
            return os.write(self.serial.fileno(), bytes(packet))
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

    def listen_for(self, seconds: float) -> None:
        """Set the deadline for replies whose number is not known."""
        self._awaited, self._deadline = sys.maxsize, self._clock.now() + seconds

    def drain(self) -> None:
        """Discard replies that are still on their way."""
        self.setPacketTimeout(1500)
        while self._receive() and self._clock.now() < self._deadline:
            self._buffer.clear()

    def close(self) -> None:
        if self.serial.is_open:
            with suppress(OSError):  # it may have been unplugged
                fcntl.ioctl(self.serial, termios.TIOCNXCL)
        self.serial.close()

    def _receive(self) -> bool:
        while not select.select([self.serial], [], [], self._time_left() / self._clock.speed)[0]:
            # Looking once more after the deadline, in case this process was held up on its way here.
            if not self._time_left() and not select.select([self.serial], [], [], 0)[0]:
                return False
        try:
            received = os.read(self.serial.fileno(), 4096)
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
