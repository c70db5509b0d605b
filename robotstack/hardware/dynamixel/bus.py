"""This module reads and writes groups of motors on one bus, with retries, and errors that name them.

The SDK frames and checks the packets. Its group classes are left aside: they drop the error byte,
read a failure as zero, and fail a whole group for one bad reply.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.hardware.config import RigConfig
from robotstack.hardware.dynamixel.port import BAUD_RATE, Port
from robotstack.hardware.models import Motor
from robotstack.hardware.registers import TABLE_BYTES, Register, Table

PATIENCE = 0.4
"""Seconds of retries before a motor counts as silent. The arms hold meanwhile."""
MIN_ATTEMPTS = 3
BOOT_SECONDS = 1.0
_PING_SECONDS = 0.8  # motors answer a broadcast ping in the order of their IDs, 3 ms apart
_ALERT = 0x80
_ID, _LENGTH, _ERROR, _DATA = 4, 5, 8, 9  # offsets in a status packet
_FRAMING = 4  # the bytes that the length field counts besides the data: instruction, error and CRC


class Reply(NamedTuple):
    data: bytes
    alert: bool
    """The motor has a hardware error."""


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
                raise self._silence(missing)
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
        return {motor: Table(reply.data) for motor, reply in sorted(self.collect().items())}

    def send(self, register: Register, values: Mapping[int, int]) -> None:
        """Send one grouped write, which no motor answers."""
        content: list[int] = []
        for motor, value in values.items():
            content += [motor, *value.to_bytes(register.size, "little", signed=register.signed)]
        if bytes([0xFF, 0xFF, 0xFD]) in bytes(content):
            raise ValueError("The SDK would send this packet without the stuffing that it needs.")
        self._port.is_using = False  # an interrupted transfer leaves the SDK's flag set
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
            self._port.is_using = False
            self._packets.reboot(self._port, motor)
        self.clock.sleep(BOOT_SECONDS if motors else 0)

    def ping_all(self, baud: int) -> list[tuple[int, int]]:
        """Return the ID and model number of every motor that answers at this baud rate."""
        self._port.drain()
        self._port.set_baud_rate(baud)
        try:
            self._port.is_using = False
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
            self._port.set_baud_rate(BAUD_RATE)

    def close(self) -> None:
        self._port.close()

    def _ask(self, motors: Sequence[int]) -> None:
        address, size, _ = self._asked
        self._port.is_using = False
        self._packets.syncReadTx(self._port, address, size, list(motors), len(motors), False)

    def _listen(self, motors: Sequence[int]) -> dict[int, Reply]:
        size, replies = self._asked[1], {}
        for _ in motors:
            packet, result = self._packets.rxPacket(self._port, False)
            if result != self._sdk.COMM_SUCCESS or packet[_ID] not in motors:
                continue
            whole = packet[_LENGTH] | packet[_LENGTH + 1] << 8 == size + _FRAMING
            if whole and not packet[_ERROR] & ~_ALERT:
                replies[packet[_ID]] = Reply(bytes(packet[_DATA : _DATA + size]), bool(packet[_ERROR]))
        return replies

    def _silence(self, motors: Sequence[int]) -> SilentMotors:
        if len(motors) == len(self.motors):
            return SilentMotors(
                f"No motor of {self.name} answers on {self.path}. Switch the arm's 12 V supply on, and check "
                "that this is its port and that its motors are set to 1 Mbit/s.",
                motors,
            )
        return SilentMotors(
            f"No answer from {', '.join(map(self.describe, motors))}. Joints that have power hold their "
            "pose. Check the cable from the motor before it; `robotstack rig check` tries other settings.",
            motors,
        )
