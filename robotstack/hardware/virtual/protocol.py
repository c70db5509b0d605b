"""This module speaks Dynamixel Protocol 2.0 as a motor does: instruction packets in, status packets out."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

HEADER = b"\xff\xff\xfd\x00"
BROADCAST = 0xFE
ALERT = 0x80
"""Set in a reply's error byte while the motor has a hardware error."""

_STATUS = 0x55
_PREFIX_BYTES = 7  # header, ID and length
_MARKER, _STUFFED_MARKER = b"\xff\xff\xfd", b"\xff\xff\xfd\xfd"


class Instruction(IntEnum):
    PING = 0x01
    READ = 0x02
    WRITE = 0x03
    REBOOT = 0x08
    SYNC_READ = 0x82
    SYNC_WRITE = 0x83


class Error(IntEnum):
    NONE = 0
    INSTRUCTION = 2
    CRC = 3
    DATA_RANGE = 4
    DATA_LENGTH = 5
    DATA_LIMIT = 6
    ACCESS = 7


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
    body = (bytes([_STATUS, error]) + data).replace(_MARKER, _STUFFED_MARKER)
    packet = HEADER + bytes([motor_id]) + (len(body) + 2).to_bytes(2, "little") + body
    return packet + crc(packet)


class Receiver:
    """A receiver finds the instruction packets in a stream, among any noise or unfinished packets."""

    def __init__(self) -> None:
        self._pending = b""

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
