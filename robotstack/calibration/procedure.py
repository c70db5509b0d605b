"""`rig calibrate`: motors, gripper ranges and camera views. Nothing moves by itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import tomlkit

from robotstack.calibration.views import read_views, view_warnings, views_folder, write_views
from robotstack.core.calibration import Calibration, GripperRange
from robotstack.core.clock import SystemClock
from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.core.files import write_text
from robotstack.core.progress import notify
from robotstack.hardware.arm import GRIPPER, Arm, at_rest, open_arm
from robotstack.hardware.cameras.capture import Cameras
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import RigConfig, check_gripper_range, read_rig
from robotstack.hardware.opening import have_gripper_pushed

Wait = Callable[[str], object]
"""Shows an instruction, and returns once it has been carried out."""


def calibrate(path: Path, wait: Wait) -> Calibration:
    """The rig file changes only once everything has been measured."""
    path = Path(path).expanduser()
    config = read_rig(path)
    clock = rig_clock(config)
    with ExitStack() as stack:
        cameras = stack.enter_context(closing(Cameras(config.cameras, clock)))
        horns = dict((_on_buses if config.driver == "dynamixel" else _behind_nodes)(config, clock, stack))
        calibration = Calibration({name: _travel(name, horn, config, wait) for name, horn in horns.items()})
        cameras.wait_for_frames_after(clock.now())
        views = {name: frame.image for name, frame in cameras.latest(config.cameras).items()}
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    del document["calibration"]  # it may name a file that other rigs share
    document["calibration"] = to_plain(calibration)
    write_views(views_folder(path), views)
    write_text(path, tomlkit.dumps(document))
    return calibration


def changed_views(path: Path, config: RigConfig) -> list[str]:
    """How today's views differ from those of the calibration, in which the arms were at rest."""
    stored = read_views(views_folder(path), {name: camera.size for name, camera in config.cameras.items()})
    if not stored:
        return []
    with closing(Cameras({name: config.cameras[name] for name in stored}, rig_clock(config))) as on:
        views = {name: frame.image for name, frame in on.latest(stored).items()}
    return list(view_warnings(views, stored, "when the parked rig was calibrated"))


def _on_buses(
    config: RigConfig, clock: SystemClock, stack: ExitStack
) -> Iterator[tuple[str, Callable[[], float]]]:
    require_extra("dynamixel_sdk", "hardware")
    from robotstack.calibration import motors
    from robotstack.hardware.dynamixel.bus import Bus

    buses = {}
    for name, arm in config.arms.items():
        buses[name] = stack.enter_context(closing(Bus(name, arm.port, arm.hardware.motors, clock)))
        motors.require_limp(buses[name], arm)
    for name, bus in buses.items():
        for change in motors.set_up(bus, config.arms[name], config.limits):
            notify(change)
        yield name, partial(motors.gripper_angle, bus)


def _behind_nodes(
    config: RigConfig, clock: SystemClock, stack: ExitStack
) -> Iterator[tuple[str, Callable[[], float]]]:
    def horn(arm: Arm) -> float:
        return float(arm.collect().position[GRIPPER])

    for name in config.arms:
        arm = stack.enter_context(closing(open_arm(name, config, clock)))
        if not at_rest(arm.config, arm.collect().position):
            raise RobotstackError(f"{name} is not at rest. Run `robotstack rig park`.")
        arm.release("gripper")
        yield name, partial(horn, arm)


def _travel(name: str, horn: Callable[[], float], config: RigConfig, wait: Wait) -> GripperRange:
    ends = {}
    for end in ("closed", "open"):
        have_gripper_pushed(config, name, end, wait)
        ends[end] = round(float(np.median([horn() for _ in range(5)])), 4)
    check_gripper_range(name, config.arms[name], GripperRange(**ends))
    return GripperRange(**ends)
