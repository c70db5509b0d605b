"""This module is `rig calibrate`: it sets motors up, and measures grippers and views. Nothing moves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import tomlkit

from robotstack.calibration import motors
from robotstack.calibration.checkup import follower_angles
from robotstack.calibration.views import store_views
from robotstack.core.calibration import Calibration, GripperRange
from robotstack.core.clock import SystemClock
from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import write_text
from robotstack.core.progress import notify
from robotstack.hardware.arm import GRIPPER, Arm, at_rest, open_arm
from robotstack.hardware.capture import Cameras
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import MIN_GRIPPER_TRAVEL, RigConfig, check_gripper_range
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.virtual.client import ask_scene, read_live_rig

Wait = Callable[[str], object]
"""It shows an instruction, and returns once that has been carried out."""
Horn = Callable[[], float]
"""It reads the angle of a gripper's horn."""


def calibrate(path: Path, wait: Wait) -> Calibration:
    """The rig file changes only once everything has been measured."""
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
    buses = {}
    for name, arm in config.arms.items():
        buses[name] = stack.enter_context(closing(Bus.of_arm(name, config, clock)))
        motors.require_limp(buses[name], arm)
    for name, bus in buses.items():
        for change in motors.set_up(bus, config.arms[name], config.limits):
            notify(change)
        yield name, partial(motors.gripper_angle, bus)


def _behind_nodes(config: RigConfig, clock: SystemClock, stack: ExitStack) -> Iterator[tuple[str, Horn]]:
    def horn(arm: Arm) -> float:
        return float(arm.collect().position[GRIPPER])

    for name in config.arms:
        arm = stack.enter_context(closing(open_arm(name, config, clock)))
        if not at_rest(arm.config, arm.collect().position):
            raise RobotstackError(f"{name} is not at rest. Run `robotstack rig park`.")
        arm.release("gripper")
        yield name, partial(horn, arm)


def _travel(name: str, horns: Mapping[str, Horn], config: RigConfig, wait: Wait) -> GripperRange:
    """Every gripper is watched, since the one that the person pushes also confirms this arm's side."""
    ends, which = [], f"{config.arms[name].side} {config.arms[name].role}"
    for end in ("closed", "open"):
        if config.scene:
            ask_scene(config.scene, command="push_gripper", arm=name, to=end)
        else:
            wait(f"Push the {which}'s gripper fully {end} by hand, and press Enter.")
        ends.append(
            {arm: round(float(np.median([horn() for _ in range(5)])), 4) for arm, horn in horns.items()}
        )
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
