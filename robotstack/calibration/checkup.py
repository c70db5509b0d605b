"""This module is `rig check`: it reads all that can be read without moving or changing anything."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError
from robotstack.hardware import registers as reg
from robotstack.hardware.arm import GRIPPER, open_arm
from robotstack.hardware.capture import Camera
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import ArmConfig, RigConfig
from robotstack.hardware.dynamixel import settings
from robotstack.hardware.dynamixel.arm import STATE
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.gripper import Gripper
from robotstack.hardware.guard import Guard
from robotstack.hardware.models import GRIPPER_ID

USB_SERIAL = Path("/sys/bus/usb-serial/devices")
_READS = 30
_MAX_RETRIES = 3  # in so many reads. A sound bus needs none.
_BEYOND_LIMIT = 0.3  # radians, past which the driver gives a joint no torque
_HEADROOM = 10  # degrees Celsius below a motor's limit
_STREAM_SECONDS = 2.0
_DARKEST, _BRIGHTEST = 15, 230


@dataclass(frozen=True)
class Finding:
    ok: bool
    message: str
    """What was measured or, for a failure, the cause and the fix."""


def check_rig(rig: RigConfig) -> Iterator[Finding]:
    clock = rig_clock(rig)
    for name in rig.arms:
        try:
            yield from (_dynamixel if rig.driver == "dynamixel" else _behind_a_node)(name, rig, clock)
        except RobotstackError as error:
            yield Finding(False, str(error))
    guard = Guard(rig)
    start = np.array([[*rig.start, horn] for horn in guard.low[:, GRIPPER]])
    for name, pose in (("start", start), ("rest", guard.rest)):
        if not guard.allows(pose):
            yield Finding(
                False,
                f"The guard bars the {name} pose, as too near the table or the other arm. Correct "
                f"table_height, the bases, the clearances in [limits] or `{name}` in the rig file.",
            )
    yield from _cameras(rig, clock)


def follower_angles(rig: RigConfig) -> np.ndarray:
    """Return followers x 7 angles in radians. Unlike opening the rig, this writes nothing to a motor."""
    clock, angles = rig_clock(rig), []
    for name, arm in rig.named("follower").items():
        if rig.driver == "dynamixel":
            with closing(Bus.of_arm(name, rig, clock)) as bus:
                angles.append(_angles(arm, bus.tables()))
        else:
            with closing(open_arm(name, rig, clock)) as driver:
                angles.append(driver.read().position)
    return np.array(angles)


def is_blank(image: np.ndarray) -> bool:
    return bool(image.std((0, 1)).max() < 5)  # grey levels, which a sensor's noise alone can give


def _angles(arm: ArmConfig, tables: dict[int, reg.Table]) -> np.ndarray:
    """A limp motor counts whole turns, which it forgets as its torque comes on."""
    ticks = [tables[motor.id][reg.PRESENT_POSITION] for motor in arm.hardware.motors if not motor.shadows]
    return np.array([reg.to_radians(each % reg.TICKS_PER_TURN) for each in ticks])


def _behind_a_node(name: str, rig: RigConfig, clock: SystemClock) -> Iterator[Finding]:
    with closing(open_arm(name, rig, clock)) as arm:
        Gripper(name, rig).check(arm.read().position[GRIPPER])
    yield Finding(True, f"{name}: its node publishes a joint state. The node sets the motors up itself.")


def _dynamixel(name: str, rig: RigConfig, clock: SystemClock) -> Iterator[Finding]:
    arm = rig.arms[name]
    with closing(Bus.of_arm(name, rig, clock)) as bus:
        tables = settings.tables_or_diagnosis(bus)
        settings.check_models(bus, arm, tables)
        problems = list(settings.misaligned_shadows(bus, tables))
        for motor in arm.hardware.motors:
            table, wanted = tables[motor.id], settings.everything(motor, arm, rig.limits)
            problems += settings.wrong_settings(bus, motor.id, table, wanted)
            if table[reg.HARDWARE_ERROR]:
                problems.append(settings.hardware_error(bus, motor.id, table))
            if table[reg.TEMPERATURE] > table[reg.TEMPERATURE_LIMIT] - _HEADROOM:
                problems.append(f"{bus.describe(motor.id)} is at {table[reg.TEMPERATURE]} C. Let it cool.")
        ranges = zip(ARM_JOINTS, _angles(arm, tables), arm.hardware.low, arm.hardware.high, strict=False)
        problems += [
            f"{name}'s {joint} reads {angle:.2f} rad, well beyond its limit. Move it back by hand; if it is "
            "not there, its horn is fitted wrongly or its encoder is failing."
            for joint, angle, low, high in ranges
            if not low - _BEYOND_LIMIT <= angle <= high + _BEYOND_LIMIT
        ]
        yield from (Finding(False, problem) for problem in problems)
        if not problems:
            warmest = max(table[reg.TEMPERATURE] for table in tables.values())
            yield Finding(True, f"{name}: 9 motors, with the right modes and shadows, at most {warmest} C")
        timer = USB_SERIAL / Path(arm.port).resolve().name / "latency_timer"
        if timer.exists():  # only FTDI's adapters have one
            milliseconds = int(timer.read_text())
            fix = f"Install hardware/99-aloha.rules, or run: echo 1 | sudo tee {timer}"
            yield _finding(milliseconds <= 1, f"{name}: its USB adapter waits {milliseconds} ms.", fix)
        yield _bus_time(bus, rig, clock)
    Gripper(name, rig).check(reg.to_radians(tables[GRIPPER_ID][reg.PRESENT_POSITION]))


def _finding(ok: bool, measured: str, fix: str) -> Finding:
    return Finding(ok, measured if ok else f"{measured} {fix}")


def _bus_time(bus: Bus, rig: RigConfig, clock: SystemClock) -> Finding:
    times, retries = [], bus.retries
    for _ in range(_READS):
        started = clock.now()
        bus.request(reg.PRESENT_CURRENT.address, STATE.size, list(bus.motors))
        bus.collect()
        times.append(clock.now() - started)
    # The quicker reads show the bus itself, whatever else the machine is doing.
    typical, retries = float(np.quantile(times, 0.1)), bus.retries - retries
    measured = f"{bus.name}: a read takes {typical * 1e3:.1f} ms, with {retries} retries in {_READS}."
    if retries > _MAX_RETRIES:
        return Finding(False, f"{measured} Replies are lost or corrupt: check its cables and its supply.")
    fix = "That is over half a tick: connect the arm without a hub, and set its USB latency to 1 ms."
    return _finding(typical < 0.5 / rig.rate_hz, measured, fix)


def _cameras(rig: RigConfig, clock: SystemClock) -> Iterator[Finding]:
    """Check the cameras while all of them stream, since they share the USB's bandwidth."""
    with ExitStack() as stack:
        opened = [stack.enter_context(closing(Camera(*item, clock))) for item in rig.cameras.items()]
        for camera in list(opened):
            try:
                camera.wait_until_started()
            except RobotstackError as error:
                opened.remove(camera)
                yield Finding(False, str(error))
        if not opened:
            return
        counts, started = [camera.ring.count for camera in opened], clock.now()
        clock.sleep(_STREAM_SECONDS)
        rates = [(c.ring.count - n) / (clock.now() - started) for c, n in zip(opened, counts, strict=True)]
        images = [camera.ring.latest().image.copy() for camera in opened]
    for camera, rate, image in zip(opened, rates, images, strict=True):
        yield _finding(
            rate >= 0.9 * camera.config.fps,
            f"Camera {camera.name} ({camera.description}): {rate:.1f} of {camera.config.fps} fps.",
            "Plug it straight into a USB 3 port, or lower its size or fps.",
        )
        if camera.config.exposure_ms:
            yield _finding(
                _DARKEST <= image.mean() <= _BRIGHTEST,
                f"Camera {camera.name}: a mean brightness of {image.mean():.0f} of 255.",
                "Change its exposure_ms in the rig file, or the room's light.",
            )
        if is_blank(image):
            yield Finding(False, f"Camera {camera.name} shows nothing. Uncover it, or turn the light on.")
