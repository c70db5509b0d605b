"""The emulated motors against the protocol's published packets and the vendor's SDK, with time held still."""

import math

import numpy as np
import pytest
from dynamixel_sdk import GroupSyncRead, GroupSyncWrite, PacketHandler, PortHandler
from hypothesis import given
from hypothesis import strategies as st

from robotstack.hardware.virtual.arm import Arm
from robotstack.hardware.virtual.bus import HEADER, Receiver, crc, status_packet

TIMEOUT, CORRUPT = -3001, -3002
DRIVE_MODE, MODE, HOMING, TORQUE, WATCHDOG, GOAL, POSITION = 10, 11, 20, 64, 98, 116, 132
PING = bytes.fromhex("FFFFFD00 01 0300 01 194E")

sdk = PacketHandler(2.0)


class Wire(PortHandler):
    """The SDK's port, joined straight to a follower's bus."""

    def __init__(self, quirks="harsh", follower=True):
        super().__init__("wire")
        self.arm = Arm("left", follower, quirks == "harsh")
        self.now, self.baudrate, self.received = 0.0, 1_000_000, b""
        self._receiver = Receiver()

    def writePort(self, packet):
        for request in self._receiver.feed(bytes(packet)):
            self.reply, self.seconds = self.arm.bus.exchange(request, self.baudrate, self.now)
            self.received += self.reply
        return len(packet)

    def readPort(self, length):
        data, self.received = self.received[:length], self.received[length:]
        return data

    def clearPort(self):
        self.received = b""

    def isPacketTimeout(self):
        return not self.received

    def ask(self, text):
        self.clearPort()
        self.writePort(bytes.fromhex(text))
        return self.received

    def get(self, motor, address, size):
        data, result, _ = sdk.readTxRx(self, motor, address, size)
        assert result == 0
        return int.from_bytes(data, "little", signed=True)

    def put(self, motor, address, size, value):
        result, error = sdk.writeTxRx(
            self, motor, address, size, list(value.to_bytes(size, "little", signed=True))
        )
        assert result == 0
        return error

    def sync_read(self, ids, address=POSITION, size=4):
        group = GroupSyncRead(self, sdk, address, size)
        for motor in ids:
            group.addParam(motor)
        return group

    def sync_write(self, address, size, values):
        group = GroupSyncWrite(self, sdk, address, size)
        for motor, value in values.items():
            group.addParam(motor, list(value.to_bytes(size, "little")))
        group.txPacket()

    def place(self, joint, tick):
        self.arm.shafts[joint].angle = (tick - 2048) * math.pi / 2048


@pytest.fixture
def wire():
    return Wire()


def test_published_packets(wire):
    assert crc(b"123456789") == (0xFEE8).to_bytes(2, "little")
    assert status_packet(1, 0, bytes([6, 4, 38])) == bytes.fromhex("FFFFFD00 01 0700 55 00 060426 655D")
    wire.place(0, 166)
    assert wire.ask("FFFFFD00 01 0700 02 8400 0400 1D15") == bytes.fromhex(
        "FFFFFD00 01 0800 55 00 A6000000 8CC0"
    )
    wire.ask("FFFFFD00 01 0900 03 7400 00020000 CA89")
    assert wire.get(1, GOAL, 4) == 512
    wire.ask("FFFFFD00 FE 1100 83 7400 0400 01 96000000 02 AA000000 8287")
    assert wire.get(1, GOAL, 4) == 150
    (stuffed,) = Receiver().feed(bytes.fromhex("FFFFFD00 01 0A00 03 7400 FFFFFDFD00 21E7"))
    assert stuffed.intact and stuffed.parameters == bytes.fromhex("7400 FFFFFD00")


@given(st.binary(max_size=20), st.integers(0, len(PING) - 1), st.integers(1, 12))
def test_a_packet_is_found_after_noise_and_half_a_packet(noise, cut, piece):
    stream, receiver = noise + PING[:cut] + PING, Receiver()
    found = [
        request for i in range(0, len(stream), piece) for request in receiver.feed(stream[i : i + piece])
    ]
    assert [(request.motor_id, request.instruction) for request in found if request.intact] == [(1, 1)]


@pytest.mark.parametrize(
    ("follower", "models"), [(True, [1120] * 7 + [1020] * 2), (False, [1020] * 7 + [1060] * 2)]
)
def test_models(follower, models):
    wire = Wire(follower=follower)
    assert [sdk.ping(wire, motor)[0] for motor in range(1, 10)] == models
    assert sdk.ping(wire, 10)[1] == TIMEOUT
    wire.baudrate = 57_600
    assert sdk.ping(wire, 1)[1] == TIMEOUT


def test_a_state_that_needs_stuffing_survives_a_sync_read(wire):
    wire.arm.shafts[0].velocity = -0.048
    wire.place(0, 0x07FD)
    group = wire.sync_read([1, 2], 128, 8)
    assert group.txRxPacket() == 0
    assert (group.getData(1, 128, 4), group.getData(1, POSITION, 4)) == (2**32 - 2, 0x07FD)
    assert b"\xff\xff\xfd\xfd" in wire.reply


def test_wire_time(wire):
    group = wire.sync_read([1, 2, 4, 6, 7, 8, 9], 126, 10)
    group.txRxPacket()
    assert wire.seconds == pytest.approx(1.68e-3)
    wire.put(1, 9, 1, 250 - 256)  # the factory's return delay
    group.txRxPacket()
    assert wire.seconds == pytest.approx(2.18e-3)


def test_refusals(wire):
    assert wire.put(1, POSITION, 4, 0) == 7
    assert wire.put(1, GOAL, 2, 100) == 5
    assert wire.put(1, MODE, 1, 2) == 4
    assert wire.put(9, 102, 2, 300) == 6  # over the gripper's Current Limit
    assert wire.ask(PING[:-1].hex() + "00")[8] == 3
    assert Wire(follower=False).put(9, MODE, 1, 5) == 4  # an XL430 senses no current


def test_torque_locks_the_eeprom(wire):
    wire.put(1, TORQUE, 1, 1)
    assert wire.put(1, MODE, 1, 4) == 7
    wire.sync_write(MODE, 1, {1: 4, 6: 4})
    assert (wire.get(1, MODE, 1), wire.get(6, MODE, 1)) == (3, 4)


def test_a_mode_change_resets_gains_and_profile(wire):
    wire.put(1, 84, 2, 1500), wire.put(1, 112, 4, 50), wire.put(1, MODE, 1, 5)
    assert (wire.get(1, 84, 2), wire.get(1, 112, 4), wire.get(1, 102, 2)) == (800, 0, 2047)


def test_a_shadow_obeys_ram_writes_only_and_in_silence(wire):
    wire.sync_write(GOAL, 4, {2: 1500})
    wire.put(2, TORQUE, 1, 1)
    assert len(wire.reply) == 11
    wire.put(4, MODE, 1, 4)
    assert (wire.get(3, GOAL, 4), wire.get(3, TORQUE, 1), wire.get(5, MODE, 1)) == (1500, 1, 3)


def test_drive_mode_mirrors_the_reading(wire):
    wire.place(1, 1500)
    assert wire.get(2, POSITION, 4) == wire.get(3, POSITION, 4) == 1500
    wire.put(2, DRIVE_MODE, 1, 0)
    assert wire.get(2, POSITION, 4) == 4096 - 1500


def test_position_counts_on_while_limp_and_folds_at_torque_on(wire):
    wire.place(0, -100)
    assert wire.get(1, POSITION, 4) == -100
    wire.put(1, TORQUE, 1, 1)
    assert wire.get(1, POSITION, 4) == 3996


def test_a_shutdown_cuts_torque_until_a_reboot(wire):
    wire.put(1, TORQUE, 1, 1)
    wire.arm.motors[0].fail(0x20)
    assert wire.put(1, TORQUE, 1, 1) == 0x80
    assert (wire.get(1, TORQUE, 1), wire.get(1, 70, 1)) == (0, 0x20)
    sdk.reboot(wire, 1)
    assert sdk.ping(wire, 1)[1] == TIMEOUT
    wire.now += 1
    assert wire.put(1, TORQUE, 1, 1) == 0 and wire.get(1, TORQUE, 1) == 1


def test_what_is_not_emulated_is_refused_aloud(wire):
    for address in (65, 168, 224):  # the LED, an indirect address, and its data
        assert wire.put(1, address, 1, 1) == 7
        wire.sync_read([1], address, 1).txRxPacket()
        assert wire.reply == status_packet(1, 7)
    assert wire.put(1, 108, 8, 0) == 5  # two registers at once
    sdk.syncReadTx(wire, POSITION, 4, [1, 2], 2, True)  # a fast sync read
    assert wire.reply.startswith(status_packet(1, 2))


@pytest.mark.parametrize(
    ("drive_mode", "velocity", "acceleration", "seconds", "top_speed"),
    [
        (0, 0, 0, 0.001, math.pi / 2 / 0.001),  # a step
        (0, 42, 0, math.pi / 2 / 1.0072, 1.0072),  # a rectangle
        (0, 42, 10, math.pi / 2 / 1.0072 + 64 * 42 / 10 / 1000, 1.0072),  # the manual's t1 = 64 v / a ms
        (4, 2000, 300, 2.0, math.pi / 2 / 1.7),  # Interbotix's default, in ms
    ],
)
def test_a_quarter_turn_under_each_profile(wire, drive_mode, velocity, acceleration, seconds, top_speed):
    wire.put(1, DRIVE_MODE, 1, drive_mode), wire.put(1, TORQUE, 1, 1)
    wire.put(1, 108, 4, acceleration), wire.put(1, 112, 4, velocity), wire.put(1, GOAL, 4, 3072)
    path = np.array([0, *wire.arm.motors[0].advance(0.001, 3000)])
    assert np.argmax(path > math.pi / 2 - 1e-6) / 1000 == pytest.approx(seconds, rel=0.015)
    assert np.diff(path).max() * 1000 == pytest.approx(top_speed, rel=0.001)
    assert wire.get(1, 140, 4) == 3072


def test_a_lie_lasts_for_its_reads(wire):
    wire.arm.motors[0].lie(math.pi / 2, reads=2)
    assert [wire.get(1, POSITION, 4) for _ in range(3)] == [3072, 3072, 2048]


def test_the_sdk_notices_every_corrupted_reply(wire):
    wire.arm.bus.corrupt(0.2)
    results = [sdk.read4ByteTxRx(wire, 1, POSITION) for _ in range(200)]
    assert 25 < wire.arm.bus.corrupted < 55
    assert results.count((2048, 0, 0)) == 200 - wire.arm.bus.corrupted


@pytest.mark.parametrize("quirks", ["harsh", "lenient"])
class TestUnverifiedBehaviour:
    def test_goal_at_torque_on(self, quirks):
        wire = Wire(quirks)
        wire.place(0, 1000)
        wire.put(1, TORQUE, 1, 1)
        assert wire.get(1, GOAL, 4) == {"harsh": 2048, "lenient": 1000}[quirks]

    def test_goal_outside_the_limits(self, quirks):
        wire = Wire(quirks)
        wire.put(2, GOAL, 4, 2867)
        assert wire.put(2, GOAL, 4, 2868) == {"harsh": 4, "lenient": 6}[quirks]
        assert wire.get(2, GOAL, 4) == 2867

    def test_sync_read_past_a_silent_motor(self, quirks):
        wire = Wire(quirks)
        wire.arm.motors[1].silent = True
        assert wire.sync_read([1, 2, 4]).txRxPacket() in (TIMEOUT, CORRUPT)
        assert wire.reply.count(HEADER) == {"harsh": 1, "lenient": 2}[quirks]

    def test_reboot_of_a_shadowed_motor(self, quirks):
        wire = Wire(quirks)
        wire.put(2, TORQUE, 1, 1), sdk.reboot(wire, 2)
        wire.now += 1
        assert wire.get(3, TORQUE, 1) == {"harsh": 0, "lenient": 1}[quirks]

    def test_homing_offset_when_reversed(self, quirks):
        wire = Wire(quirks)
        wire.place(1, 1500)
        wire.put(2, HOMING, 4, 10), wire.put(3, HOMING, 4, 10)
        assert wire.get(2, POSITION, 4) == {"harsh": 1490, "lenient": 1510}[quirks]
        assert wire.get(3, POSITION, 4) == 1510

    def test_watchdog_among_packets_for_others(self, quirks):
        wire = Wire(quirks)
        wire.put(1, TORQUE, 1, 1), wire.put(1, WATCHDOG, 1, 5)
        wire.now += 0.11
        sdk.ping(wire, 6)
        wire.arm.motors[0].supervise(wire.now)
        assert wire.put(1, GOAL, 4, 2000) == {"harsh": 4, "lenient": 0}[quirks]
        assert wire.get(1, TORQUE, 1) == 1
        assert wire.put(1, WATCHDOG, 1, 0) == wire.put(1, GOAL, 4, 2000) == 0
