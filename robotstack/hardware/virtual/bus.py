"""This module emulates an arm's shared wire, behind a pseudo-terminal that stands for its USB adapter.

It decides which motors execute a packet, which answer, and how long that takes.
"""

import fcntl
import os
import random
import struct
import termios
import time
import tty
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from robotstack.core.clock import SystemClock
from robotstack.hardware.virtual.control_table import BAUD_RATES, Quirks
from robotstack.hardware.virtual.motor import Motor
from robotstack.hardware.virtual.protocol import (
    BROADCAST,
    Error,
    Instruction,
    Receiver,
    Request,
    fast_status_packet,
    status_packet,
)

BITS_PER_BYTE = 10  # 8N1
RETURN_DELAY_UNIT = 2e-6  # s
FAST_READ_FIRMWARE = 45
_NO_SECONDARY_ID = 253
_ANSWERS_READS, _ANSWERS_ALL = 1, 2  # Status Return Level

_BAUDS = {getattr(termios, f"B{baud}", None): baud for baud in BAUD_RATES}
_TIOCGEXCL = 0x80045440  # asks whether a terminal is in exclusive mode


@dataclass(frozen=True)
class Exchange:
    reply: bytes
    seconds: float
    """How long the request and its replies keep the wire busy."""


class Bus:
    def __init__(self, motors: list[Motor], quirks: Quirks) -> None:
        self.motors, self._quirks = motors, quirks
        self.corrupted = 0
        self.corrupt(0.0)

    def corrupt(self, share: float, seed: int = 0) -> None:
        """From now on, flip one bit in this share of the status packets."""
        self._corrupt_share, self._random = share, random.Random(seed)

    def exchange(self, request: Request, baud: int, now: float) -> Exchange:
        listeners = [
            motor
            for motor in self.motors
            if not motor.silent and now >= motor.awake_at and BAUD_RATES[motor.table["baud_rate"]] == baud
        ]
        if request.intact and not self._quirks.watchdog_needs_own_id:
            for motor in listeners:
                motor.last_packet = now
        handle = self._broadcast if request.motor_id == BROADCAST else self._addressed
        replies = handle(request, listeners, now)
        reply = b"".join(self._over_the_wire(packet) for _, packet in replies)
        delay = sum(motor.table["return_delay_time"] for motor, _ in replies) * RETURN_DELAY_UNIT
        return Exchange(reply, (request.wire_bytes + len(reply)) * BITS_PER_BYTE / baud + delay)

    def _over_the_wire(self, packet: bytes) -> bytes:
        if self._random.random() >= self._corrupt_share:
            return packet
        self.corrupted += 1
        damaged = bytearray(packet)
        damaged[self._random.randrange(len(packet))] ^= 1 << self._random.randrange(8)
        return bytes(damaged)

    def _addressed(self, request: Request, listeners: list[Motor], now: float) -> list[tuple[Motor, bytes]]:
        owners = [motor for motor in listeners if motor.table["id"] == request.motor_id]
        replies = []
        for motor in owners:
            level, error, data = self._execute(motor, request, now)
            if motor.table["status_return_level"] >= level:
                replies.append((motor, status_packet(request.motor_id, error | motor.alert, data)))
        if request.intact:
            for shadow in _shadows(listeners).get(request.motor_id, ()):
                if request.instruction != Instruction.REBOOT or self._quirks.reboot_follows_secondary_id:
                    self._execute(shadow, request, now, by_secondary_id=True)
        return _collide(replies)

    def _execute(
        self, motor: Motor, request: Request, now: float, by_secondary_id: bool = False
    ) -> tuple[int, int, bytes]:
        """Return the Status Return Level that a reply needs, its error code and its data."""
        if not request.intact:
            return _ANSWERS_ALL, Error.CRC, b""
        motor.last_packet = now
        parameters = request.parameters
        match request.instruction:
            case Instruction.PING:
                return 0, Error.NONE, struct.pack("<HB", motor.model.number, motor.table["firmware"])
            case Instruction.READ if len(parameters) == 4:
                address, size = struct.unpack("<HH", parameters)
                return _ANSWERS_READS, *motor.read(address, size, now)
            case Instruction.WRITE if len(parameters) > 2:
                address = int.from_bytes(parameters[:2], "little")
                return _ANSWERS_ALL, motor.write(address, parameters[2:], now, by_secondary_id), b""
            case Instruction.READ | Instruction.WRITE:
                return _ANSWERS_ALL, Error.DATA_LENGTH, b""
            case Instruction.REBOOT:
                motor.boot(now)
                return _ANSWERS_ALL, Error.NONE, b""
        return _ANSWERS_ALL, Error.INSTRUCTION, b""

    def _broadcast(self, request: Request, listeners: list[Motor], now: float) -> list[tuple[Motor, bytes]]:
        if not request.intact:
            return []
        if request.instruction < Instruction.SYNC_READ:
            outcomes = [(motor, self._execute(motor, request, now)) for motor in listeners]
            return [
                (motor, status_packet(motor.table["id"], error | motor.alert, data))
                for motor, (_, error, data) in outcomes
                if request.instruction == Instruction.PING
            ]
        if len(request.parameters) < 4:
            return []
        (address, size), rest = struct.unpack_from("<HH", request.parameters), request.parameters[4:]
        if request.instruction == Instruction.SYNC_WRITE:
            _sync_write(address, size, rest, listeners, now)
        elif request.instruction == Instruction.SYNC_READ:
            answers = _sync_read(address, size, rest, listeners, now, self._quirks.silence_ends_sync_read)
            return [(motor, status_packet(*answer)) for motor, answer in answers]
        elif request.instruction == Instruction.FAST_SYNC_READ:
            able = [motor for motor in listeners if motor.table["firmware"] >= FAST_READ_FIRMWARE]
            if size <= 0xFF and (answers := _sync_read(address, size, rest, able, now, True)):
                return [(answers[0][0], fast_status_packet([part for _, part in answers], len(rest), size))]
        return []


def _shadows(listeners: list[Motor]) -> dict[int, list[Motor]]:
    """Return the motors that have each ID as their secondary one."""
    shadows: dict[int, list[Motor]] = {}
    for motor in listeners:
        if (secondary := motor.table["secondary_id"]) < _NO_SECONDARY_ID and secondary != motor.table["id"]:
            shadows.setdefault(secondary, []).append(motor)
    return shadows


def _collide(replies: list[tuple[Motor, bytes]]) -> list[tuple[Motor, bytes]]:
    """Two motors with one ID talk at once, and garble each other."""
    if len(replies) < 2:
        return replies
    motor, packet = replies[0]
    return [(motor, packet[:-1] + bytes([packet[-1] ^ 0xFF]))]


def _sync_write(address: int, size: int, entries: bytes, listeners: list[Motor], now: float) -> None:
    if len(entries) % (size + 1):
        return
    data = {entries[i]: entries[i + 1 : i + 1 + size] for i in range(0, len(entries), size + 1)}
    for motor in listeners:
        own, secondary = motor.table["id"], motor.table["secondary_id"]
        if own in data or (secondary in data and secondary < _NO_SECONDARY_ID):
            motor.last_packet = now
            motor.write(address, data[own if own in data else secondary], now, own not in data)


def _sync_read(
    address: int, size: int, ids: bytes, listeners: list[Motor], now: float, stop_at_silence: bool
) -> list[tuple[Motor, tuple[int, int, bytes]]]:
    """Return each motor that answers, with its ID, error byte and data."""
    by_id = {motor.table["id"]: motor for motor in listeners}
    answers = []
    blocked = False
    for motor_id in ids:
        motor = by_id.get(motor_id)
        if motor:
            motor.last_packet = now
        if not motor or motor.table["status_return_level"] < _ANSWERS_READS:
            blocked = stop_at_silence
        elif not blocked:
            error, data = motor.read(address, size, now)
            answers.append((motor, (motor_id, error | motor.alert, data)))
    return answers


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
