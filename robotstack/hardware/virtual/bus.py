"""This module emulates an arm's shared wire, behind a pseudo-terminal that stands for its USB adapter.

It speaks Dynamixel Protocol 2.0, and decides which motors execute a packet, which answer, and how soon.
"""

import fcntl
import os
import random
import struct
import termios
import time
import tty
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from robotstack.core.clock import SystemClock
from robotstack.hardware.virtual.motor import BAUD_RATES, Error, Motor

HEADER = b"\xff\xff\xfd\x00"
BROADCAST = 0xFE
ALERT = 0x80
"""Set in a reply's error byte while the motor has a hardware error."""

_PREFIX_BYTES = 7  # header, ID and length
_MARKER, _STUFFED_MARKER = b"\xff\xff\xfd", b"\xff\xff\xfd\xfd"
BITS_PER_BYTE = 10  # 8N1
RETURN_DELAY_UNIT = 2e-6  # s
ADAPTER_LATENCY = 0.001  # s
_NO_SECONDARY_ID = 253

_BAUDS = {getattr(termios, f"B{baud}", None): baud for baud in BAUD_RATES}
_TIOCGEXCL = 0x80045440  # asks whether a terminal is in exclusive mode


class Instruction(IntEnum):
    PING = 0x01
    READ = 0x02
    WRITE = 0x03
    REBOOT = 0x08
    SYNC_READ = 0x82
    SYNC_WRITE = 0x83


@dataclass(frozen=True)
class Request:
    motor_id: int
    instruction: int
    parameters: bytes
    intact: bool
    """Whether the CRC matched."""
    wire_bytes: int


def _divide(byte: int) -> int:
    remainder = byte << 8
    for _ in range(8):
        remainder = (remainder << 1 ^ (0x8005 if remainder & 0x8000 else 0)) & 0xFFFF
    return remainder


_REMAINDERS = tuple(map(_divide, range(256)))


def crc(data: bytes | bytearray) -> bytes:
    """Return the two check bytes that follow `data` on the wire."""
    remainder = 0
    for byte in data:
        remainder = (remainder << 8 & 0xFFFF) ^ _REMAINDERS[remainder >> 8 ^ byte]
    return remainder.to_bytes(2, "little")


def status_packet(motor_id: int, error: int, data: bytes = b"") -> bytes:
    body = (bytes([0x55, error]) + data).replace(_MARKER, _STUFFED_MARKER)  # 0x55 marks a status packet
    packet = HEADER + bytes([motor_id]) + (len(body) + 2).to_bytes(2, "little") + body
    return packet + crc(packet)


class Receiver:
    """A receiver finds the instruction packets in a stream, among any noise or unfinished packets."""

    _pending = b""

    def feed(self, data: bytes) -> Iterator[Request]:
        self._pending += data
        while (start := self._pending.find(HEADER)) >= 0:
            pending = self._pending = self._pending[start:]
            if len(pending) < _PREFIX_BYTES:
                return
            end = _PREFIX_BYTES + int.from_bytes(pending[5:7], "little")
            # Stuffing keeps the header out of a packet's body, so one in there starts a new packet.
            if end < _PREFIX_BYTES + 3 or HEADER in pending[1 : end - 2]:
                self._pending = pending[1:]
                continue
            if len(pending) < end:
                return
            intact = crc(pending[: end - 2]) == pending[end - 2 : end]
            self._pending = pending[end if intact else 1 :]
            body = pending[_PREFIX_BYTES : end - 2].replace(_STUFFED_MARKER, _MARKER)
            yield Request(pending[4], body[0], body[1:], intact, end)
        self._pending = self._pending[1 - len(HEADER) :]


class Bus:
    def __init__(self, motors: list[Motor]) -> None:
        self.motors = motors
        self.corrupted = 0
        self.corrupt(0.0)

    def corrupt(self, share: float, seed: int = 0) -> None:
        """From now on, flip one bit in this share of the status packets."""
        self._corrupt_share, self._random = share, random.Random(seed)

    def exchange(self, request: Request, baud: int, now: float) -> tuple[bytes, float]:
        """Return the motors' replies, and the seconds for which the request and they keep the wire busy."""
        awake = [motor for motor in self.motors if not motor.silent and now >= motor.awake_at]
        listeners = [motor for motor in awake if BAUD_RATES[motor.table["baud_rate"]] == baud]
        for motor in listeners:
            if request.intact and not motor.harsh:  # only packets that address it feed a harsh one's watchdog
                motor.last_packet = now
        sync = request.instruction in (Instruction.SYNC_READ, Instruction.SYNC_WRITE)
        execute = _grouped if sync and request.motor_id == BROADCAST else _single
        reply, delay = b"", 0.0
        for motor, error, data in execute(request, listeners, now):
            sender = motor.table["id"] if request.motor_id == BROADCAST else request.motor_id
            alert = ALERT if motor.table["hardware_error"] else 0
            reply += self._over_the_wire(status_packet(sender, error | alert, data))
            delay += motor.table["return_delay_time"] * RETURN_DELAY_UNIT
        return reply, (request.wire_bytes + len(reply)) * BITS_PER_BYTE / baud + delay

    def _over_the_wire(self, packet: bytes) -> bytes:
        if self._random.random() >= self._corrupt_share:
            return packet
        self.corrupted += 1
        damaged = bytearray(packet)
        damaged[self._random.randrange(len(packet))] ^= 1 << self._random.randrange(8)
        return bytes(damaged)


def _single(request: Request, listeners: list[Motor], now: float) -> Iterator[tuple[Motor, int, bytes]]:
    """Execute an instruction for one ID or for all. Yield each motor that answers, its error and its data."""
    for motor in listeners:
        if request.motor_id == motor.table["id"]:
            yield motor, *_execute(motor, request, now)
        elif request.motor_id == BROADCAST:
            error, data = _execute(motor, request, now)
            # An instruction that is not emulated, such as a fast sync read, must not pass in silence.
            if error == Error.INSTRUCTION or (request.instruction == Instruction.PING and not error):
                yield motor, error, data
        elif request.motor_id == motor.table["secondary_id"] < _NO_SECONDARY_ID and (
            motor.harsh or request.instruction != Instruction.REBOOT  # a harsh shadow reboots too
        ):
            _execute(motor, request, now, by_secondary_id=True)


def _execute(motor: Motor, request: Request, now: float, by_secondary_id: bool = False) -> tuple[int, bytes]:
    if not request.intact:
        return Error.CRC, b""
    motor.last_packet, parameters = now, request.parameters
    match request.instruction:
        case Instruction.PING:
            return Error.NONE, struct.pack("<HB", motor.model.number, motor.table["firmware"])
        case Instruction.READ if len(parameters) == 4:
            return motor.read(*struct.unpack("<HH", parameters))
        case Instruction.WRITE if len(parameters) > 2:
            return motor.write(int.from_bytes(parameters[:2], "little"), parameters[2:], by_secondary_id), b""
        case Instruction.READ | Instruction.WRITE:
            return Error.DATA_LENGTH, b""
        case Instruction.REBOOT:
            motor.boot(now)
            return Error.NONE, b""
    return Error.INSTRUCTION, b""


def _grouped(request: Request, listeners: list[Motor], now: float) -> Iterator[tuple[Motor, int, bytes]]:
    """Execute a sync read or a sync write. Yield each motor that answers, its error and its data."""
    if not request.intact or len(request.parameters) < 4:
        return
    (address, size), entries = struct.unpack_from("<HH", request.parameters), request.parameters[4:]
    if request.instruction == Instruction.SYNC_READ:
        by_id, gap = {motor.table["id"]: motor for motor in listeners}, False
        for motor in map(by_id.get, entries):
            if motor is None:
                gap = True
                continue
            motor.last_packet = now
            if not (gap and motor.harsh):  # a harsh motor waits for a silent one that is listed before it
                yield motor, *motor.read(address, size)
    elif len(entries) % (size + 1) == 0:
        data = {entries[i]: entries[i + 1 : i + 1 + size] for i in range(0, len(entries), size + 1)}
        for motor in listeners:
            own, secondary = motor.table["id"], motor.table["secondary_id"]
            if own in data or (secondary in data and secondary < _NO_SECONDARY_ID):
                motor.last_packet = now
                motor.write(address, data[own if own in data else secondary], own not in data)


class Port:
    """`link` names the terminal while it is plugged in, as a udev rule's link does."""

    def __init__(self, link: Path, bus: Bus, clock: SystemClock) -> None:
        self.link, self.bus, self._clock = link, bus, clock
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
        self.replies: deque[tuple[float, bytes]] = deque()
        self._wire_free = 0.0
        self.plugged = True

    def unplug(self) -> None:
        """Pull the USB cable. The motors have their own supply, and carry on."""
        if self.plugged:
            self.plugged = False
            self.link.unlink(missing_ok=True)
            os.close(self._near)
            os.close(self._far)

    def end_abandoned_exclusion(self) -> None:
        """A real adapter forgets TIOCEXCL when its user dies, but a pseudo-terminal keeps it."""
        with suppress(OSError):  # its user still has the lock
            if self.plugged and any(fcntl.ioctl(self._far, _TIOCGEXCL, bytes(4))):
                fcntl.flock(self._far, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.ioctl(self._far, termios.TIOCNXCL)
                fcntl.flock(self._far, fcntl.LOCK_UN)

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
        reply, seconds = self.bus.exchange(request, baud, self._clock.now())
        # The vendor's SDK times out by the wall clock, so a slow rig keeps a real-time wire.
        haste = max(self._clock.speed, 1.0)
        self._wire_free = max(self._wire_free, arrival) + seconds / haste
        if reply:
            self.replies.append((self._wire_free + ADAPTER_LATENCY / haste, reply))

    def deliver(self) -> float:
        """Hand over the replies that have crossed the wire. Returns when the next one will have."""
        while self.replies and self.replies[0][0] <= time.monotonic():
            with suppress(BlockingIOError):  # nobody reads, and the adapter's buffer overflows
                os.write(self._near, self.replies.popleft()[1])
        return self.replies[0][0] if self.replies else float("inf")
