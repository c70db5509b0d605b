"""`rig calibrate`: motors, gripper ranges and camera views. Nothing moves by itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import tomlkit

from robotstack.calibration.views import (
    read_pose,
    read_views,
    swapped_pairs,
    view_warnings,
    views_folder,
    write_pose,
    write_views,
)
from robotstack.core.calibration import Calibration, GripperRange
from robotstack.core.clock import SystemClock
from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.core.files import write_text
from robotstack.core.progress import notify
from robotstack.hardware.arm import GRIPPER, Arm, at_rest, open_arm
from robotstack.hardware.cameras.capture import Cameras
from robotstack.hardware.checkup import follower_angles
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import MIN_GRIPPER_TRAVEL, RigConfig, check_gripper_range
from robotstack.hardware.opening import have_gripper_pushed, read_live_rig

Wait = Callable[[str], object]
"""Shows an instruction, and returns once it has been carried out."""

_SAME_POSE = 0.01  # radians, which shift a wrist camera's image by less than counts as a move
_SOURCE = "when the rig was calibrated"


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
        write_pose(views_folder(path), follower_angles(config))
        write_views(views_folder(path), views)
    write_text(path, tomlkit.dumps(document))
    return calibration


@dataclass(frozen=True)
class ViewComparison:
    faults: list[str] = field(default_factory=list)
    """Each with its fix."""
    undecided: list[str] = field(default_factory=list)
    """Cameras whose views differ, perhaps only because the arms stand elsewhere."""
    parked: bool = True


def compare_views(path: Path, config: RigConfig) -> ViewComparison:
    """Today's views against the calibration's, in which the arms were at rest."""
    folder = views_folder(path)
    stored = read_views(folder, {name: camera.size for name, camera in config.cameras.items()})
    if not stored:
        return ViewComparison()
    with closing(Cameras({name: config.cameras[name] for name in stored}, rig_clock(config))) as on:
        views = {name: frame.image for name, frame in on.latest(stored).items()}
    angles, then = follower_angles(config), read_pose(folder)
    unmoved = then is not None and then.shape == angles.shape and np.abs(angles - then).max() < _SAME_POSE
    parked = unmoved or all(map(at_rest, config.named("follower").values(), angles))
    pairs = list(swapped_pairs(views, stored))
    faults = [
        f"Cameras {one} and {other} are swapped: each shows what the other did {_SOURCE}. "
        "Exchange their serials or devices in the rig file."
        for one, other in pairs
    ]
    undecided = []
    for name in (name for name in views if not any(name in pair for pair in pairs)):
        on_arm = "wrist" in name.lower() if (said := config.cameras[name].on_arm) is None else said
        for change in view_warnings({name: views[name]}, stored, _SOURCE):
            if unmoved or (parked and not on_arm):
                hint = "" if unmoved else " If it moves with an arm, give it on_arm = true in the rig file."
                faults.append(
                    f"{change} Put it right, or keep its view with `robotstack rig calibrate`.{hint}"
                )
            else:
                undecided.append(name)
    return ViewComparison(faults, undecided, bool(parked))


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


def _travel(
    name: str, horns: Mapping[str, Callable[[], float]], config: RigConfig, wait: Wait
) -> GripperRange:
    """Every gripper is watched, since the one that the person pushes also confirms this arm's side."""
    ends = []
    for end in ("closed", "open"):
        have_gripper_pushed(config, name, end, wait)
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
