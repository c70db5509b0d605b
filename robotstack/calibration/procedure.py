"""This module is `rig calibrate`: it sets motors up, and measures grippers and views. Nothing moves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import tomlkit

from robotstack.calibration.checkup import follower_angles
from robotstack.calibration.views import store_views
from robotstack.core.clock import SystemClock
from robotstack.core.config import to_plain
from robotstack.core.files import write_text
from robotstack.core.messages import RobotstackError, notify
from robotstack.core.robot import Calibration, GripperRange
from robotstack.hardware import registers as reg
from robotstack.hardware.arm import GRIPPER, Arm, at_rest, open_arm
from robotstack.hardware.capture import Cameras
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import MIN_GRIPPER_TRAVEL, ArmConfig, Limits, RigConfig, check_gripper_range
from robotstack.hardware.dynamixel import settings
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.models import GRIPPER_ID
from robotstack.hardware.virtual.client import ask_scene, read_live_rig

Horn = Callable[[], float]
"""It reads the angle of a gripper's horn."""

_MAX_GAP = 200  # ticks; more than this is a horn on the wrong tooth, which an offset should not hide
_BACKLASH = 6  # ticks by which two motors that are in line can differ, at about 3 each


def calibrate(path: Path, wait: Callable[[str], object]) -> Calibration:
    """Measure everything, and only then change the rig file. `wait` has a person follow an instruction."""
    path = Path(path).expanduser()
    config = read_live_rig(path)
    clock = rig_clock(config)
    with ExitStack() as stack:
        cameras = stack.enter_context(closing(Cameras(config.cameras, clock)))
        horns = dict((_on_buses if config.driver == "dynamixel" else _behind_nodes)(config, clock, stack))
        calibration = Calibration({name: _travel(name, horns, config, wait) for name in horns})
        cameras.wait_for_frames_after(clock.now())
        views = {name: frame.image for name, frame in cameras.latest(config.cameras).items()}
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    del document["calibration"]  # it may name a file that other rigs share
    document["calibration"] = to_plain(calibration)
    if views:
        store_views(path, views, follower_angles(config))
    write_text(path, tomlkit.dumps(document))
    return calibration


def _on_buses(config: RigConfig, clock: SystemClock, stack: ExitStack) -> Iterator[tuple[str, Horn]]:
    def horn(bus: Bus) -> float:
        return reg.to_radians(bus.tables([GRIPPER_ID])[GRIPPER_ID][reg.PRESENT_POSITION])

    buses = {name: stack.enter_context(closing(Bus.of_arm(name, config, clock))) for name in config.arms}
    for name, bus in buses.items():
        tables = settings.tables_or_diagnosis(bus)
        settings.check_models(bus, config.arms[name], tables)
        if any(table[reg.TORQUE] for motor, table in tables.items() if motor != GRIPPER_ID):
            raise RobotstackError(f"{name} has torque, and would fall without it. Run `robotstack rig park`.")
    for name, bus in buses.items():
        for change in set_up(bus, config.arms[name], config.limits):
            notify(change)
        yield name, partial(horn, bus)


def _behind_nodes(config: RigConfig, clock: SystemClock, stack: ExitStack) -> Iterator[tuple[str, Horn]]:
    def horn(arm: Arm) -> float:
        return float(arm.collect().position[GRIPPER])

    for name in config.arms:
        arm = stack.enter_context(closing(open_arm(name, config, clock)))
        if not at_rest(arm.config, arm.collect().position):
            raise RobotstackError(f"{name} is not at rest. Run `robotstack rig park`.")
        arm.release("gripper")
        yield name, partial(horn, arm)


def _travel(
    name: str, horns: Mapping[str, Horn], config: RigConfig, wait: Callable[[str], object]
) -> GripperRange:
    """Every gripper is watched, since the one that the person pushes also confirms this arm's side."""
    ends, which = [], f"{config.arms[name].side} {config.arms[name].role}"
    for end in ("closed", "open"):
        if config.scene:
            ask_scene(config.scene, command="push_gripper", arm=name, to=end)
        else:
            wait(f"Push the {which}'s gripper fully {end} by hand, and press Enter.")
        medians = {arm: np.median([horn() for _ in range(5)]) for arm, horn in horns.items()}
        ends.append({arm: round(float(angle), 4) for arm, angle in medians.items()})
    closed, opened = ends
    pushed = [arm for arm in horns if abs(opened[arm] - closed[arm]) >= MIN_GRIPPER_TRAVEL]
    if pushed and name not in pushed:
        raise RobotstackError(
            f"The gripper that moved is on {pushed[0]}'s port, and not on {name}'s. If you did push "
            f"{name}'s, exchange the two ports in the rig file. Then calibrate again."
        )
    travel = GripperRange(closed[name], opened[name])
    check_gripper_range(name, config.arms[name], travel)
    return travel


def set_up(bus: Bus, arm: ArmConfig, limits: Limits) -> Iterator[str]:
    """Write a limp arm's wrong settings, align its shadows, and yield each change in words."""
    bus.store(reg.TORQUE, {GRIPPER_ID: 0})
    for motor in arm.hardware.motors:
        table = bus.tables([motor.id])[motor.id]
        for register, value in settings.differing(table, settings.everything(motor, arm, limits)).items():
            bus.store(register, {motor.id: value})
            yield f"{bus.describe(motor.id)}: {register.name} was {table[register]}, and is now {value}."
    for shadow, gap in settings.shadow_gaps(bus, bus.tables()).items():
        if abs(gap) > _BACKLASH:
            _align(bus, shadow)
            yield f"{bus.describe(shadow)}: aligned, by {gap} ticks."


def _align(bus: Bus, shadow: int) -> None:
    def gap_with(offset: int) -> int:
        bus.store(reg.HOMING_OFFSET, {shadow: offset})
        return settings.shadow_gaps(bus, bus.tables())[shadow]

    before, gap = bus.tables([shadow])[shadow][reg.HOMING_OFFSET], gap_with(0)
    if abs(gap) <= _BACKLASH:
        return
    if abs(gap) <= _MAX_GAP:
        # Which way an offset moves a reversed motor's reading is not documented, so both are tried.
        left_over, offset = min((abs(gap_with(offset)), offset) for offset in (gap, -gap))
        if left_over <= max(_BACKLASH, abs(gap) / 2):
            gap_with(offset)
            return
    gap_with(before)
    raise RobotstackError(
        f"{bus.describe(shadow)} is {abs(gap) * reg.RADIANS_PER_TICK:.2f} rad off its main motor, "
        "and cannot be aligned. Fit its horn again, on the mark."
    )
