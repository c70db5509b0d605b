"""`rig init`: finds arms and cameras, and describes them as a rig. It only reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from robotstack.core.calibration import Calibration
from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.core.progress import warn
from robotstack.core.terminal import Terminal
from robotstack.hardware.cameras import realsense, webcam
from robotstack.hardware.config import SIDES, CameraConfig, Limits, RigConfig, Side
from robotstack.hardware.kits import KITS, Kit
from robotstack.hardware.models import MODELS, Role

if TYPE_CHECKING:
    from robotstack.hardware.dynamixel.registers import Table

_MOVED_BY_HAND = 0.2  # radians
_NAME_SIDES = "Name the ports of each side's arms with --left and --right"


def adapters(devices: Path = Path("/dev")) -> list[Path]:
    """U2D2 adapters by names that outlast a reboot: ALOHA's udev links, or else the system's own."""
    found: dict[Path, Path] = {}
    for link in [*sorted(devices.glob("ttyDXL_*")), *sorted(devices.glob("serial/by-id/usb-FTDI*"))]:
        found.setdefault(link.resolve(), link)
    return list(found.values())


def find_cameras() -> dict[str, CameraConfig]:
    cameras = {f"realsense_{serial}": CameraConfig("realsense", serial) for serial in realsense.connected()}
    for number, link in enumerate(webcam.connected()):
        name = link.name.lower() if link.name.startswith("CAM_") else f"webcam_{number}"
        cameras[name] = CameraConfig("webcam", device=str(link))
    return cameras


def describe_rig(
    kit: Kit,
    ports: Sequence[Path],
    cameras: dict[str, CameraConfig],
    sides: Mapping[Path, Side] | None = None,
    terminal: Terminal | None = None,
) -> RigConfig:
    """An arm's side comes from `sides`, or else its port's name, or else the person at the `terminal`."""
    if not ports:
        raise RobotstackError(
            "No arm's USB adapter was found. Plug the arms in, or name their ports with --ports."
        )
    told = {port.expanduser().resolve(): side for port, side in (sides or {}).items()}
    found: dict[Role, dict[Path, Side | None]] = {"follower": {}, "leader": {}}
    for port in ports:
        if role := _role_on(port):
            found[role][port] = told.get(port.expanduser().resolve()) or _side_in_name(port)
    arms = {
        f"{role}_{side}": KITS[kit].arm(role, side, str(port))
        for role, known in found.items()
        for side, port in _with_sides(role, known, terminal)
    }
    return RigConfig(
        arms,
        Calibration({name: KITS[kit].grippers[arm.role] for name, arm in arms.items()}),
        {name: KITS[kit].camera(each) for name, each in cameras.items()},
        limits=Limits().cautious(),
    )


def describe_like(kit: Kit, earlier: RigConfig) -> RigConfig:
    """The arms on an earlier rig file's ports and sides, as this kit. Its cameras and other settings stay."""
    if earlier.driver != "dynamixel":
        raise RobotstackError(
            "--like needs a rig file with serial ports. Copy hardware/interbotix.toml instead."
        )
    sides = {Path(arm.port): arm.side for arm in earlier.arms.values()}
    found = describe_rig(kit, list(sides), {}, sides)
    return replace(earlier, arms=found.arms, calibration=found.calibration, limits=earlier.limits.cautious())


def _side_in_name(port: Path) -> Side | None:
    named = [side for side in SIDES if side in re.split("[^a-z]+", port.name.lower())]
    return named[0] if len(named) == 1 else None


def _with_sides(
    role: Role, sides: dict[Path, Side | None], terminal: Terminal | None
) -> Iterator[tuple[Side, Path]]:
    """The arms of one role. Once the side of one is known, the other's is the one that is left over."""
    ports, listed = list(sides), " and ".join(map(str, sides))
    if len(ports) > len(SIDES):
        raise RobotstackError(f"{ports[2]} is a third {role}. Name this rig's own ports with --ports.")
    if ports and not any(sides.values()):
        if not (terminal and terminal.interactive):
            raise RobotstackError(
                f"Nothing says on which side the {role} on {ports[0]} stands. {_NAME_SIDES}, or run this in "
                "a terminal, which asks you. The names from hardware/99-aloha.rules say it too."
            )
        if len(ports) == 1:
            question = f"Is the {role} on {listed} the left or the right one? l or r."
            sides = {ports[0]: terminal.choose(question, {side[0]: side for side in SIDES})}
        else:
            sides = sides | {_moved_by_hand(f"the left {role}", ports, terminal): "left"}
    taken = {side: port for port, side in sides.items() if side}
    if len(taken) < sum(map(bool, sides.values())):
        raise RobotstackError(f"{listed} are both said to be the {sides[ports[0]]} {role}. {_NAME_SIDES}.")
    rest = [port for port in ports if not sides[port]]
    for side in SIDES:
        if side in taken or rest:
            yield side, taken.get(side) or rest.pop()


def _moved_by_hand(arm: str, ports: Sequence[Path], terminal: Terminal) -> Path:
    from robotstack.hardware.dynamixel.registers import PRESENT_POSITION, RADIANS_PER_TICK

    def angles() -> np.ndarray:
        ticks = [[table[PRESENT_POSITION] for table in _tables(port).values()] for port in ports]
        return np.array(ticks) * RADIANS_PER_TICK

    before = angles()
    terminal.wait(f"Open or close the gripper of {arm} by hand, leave it so, and press Enter.")
    moved = np.abs(angles() - before).max(axis=1) > _MOVED_BY_HAND
    if moved.sum() != 1:
        raise RobotstackError(
            f"{'Both arms' if moved.any() else 'Neither arm'} moved, so {arm} is still unknown. {_NAME_SIDES}"
            ", or repeat this, and move only that gripper, from one end of its travel to the other."
        )
    return ports[moved.argmax()]


def _tables(port: Path) -> "dict[int, Table]":
    from robotstack.hardware.dynamixel.bus import Bus
    from robotstack.hardware.dynamixel.scan import tables_or_diagnosis

    with closing(Bus("the arm", str(port), MODELS["vx300s"].motors, SystemClock())) as bus:
        return tables_or_diagnosis(bus)


def _role_on(port: Path) -> Role | None:
    require_extra("dynamixel_sdk", "hardware")
    from robotstack.hardware.dynamixel.settings import role_of

    try:
        role = role_of(_tables(port))
    except RobotstackError as error:
        warn(f"{port} is left out: {error}")
        return None
    if role is None:
        warn(f"{port} is left out: its motors are neither a ViperX's nor a WidowX's.")
    return role
