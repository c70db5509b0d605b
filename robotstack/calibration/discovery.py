"""This module is `rig init`: it finds arms and cameras, and describes them as one of the ALOHA kits."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError, require_extra, warn
from robotstack.core.robot import Calibration, GripperRange
from robotstack.core.terminal import Terminal
from robotstack.hardware import realsense, webcam
from robotstack.hardware.config import SIDES, ArmConfig, CameraConfig, Limits, RigConfig, Side, write_rig
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.dynamixel.settings import role_of, tables_or_diagnosis
from robotstack.hardware.models import MODELS, Pose, Role
from robotstack.hardware.registers import PRESENT_POSITION, RADIANS_PER_TICK, Table
from robotstack.hardware.virtual.client import read_live_rig

Kit = Literal["aloha1", "aloha2", "mobile", "trossen"]
"""`trossen`, after its maker, is another name for `aloha2`."""

_HALF_TURN = round(math.pi, 4)

_MOVED_BY_HAND = 0.2  # radians
_NAME_SIDES = "Name the ports of each side's arms with --left and --right"


@dataclass(frozen=True)
class KitLayout:
    models: dict[Role, str]
    grippers: dict[Role, GripperRange]
    """Starting values, until `rig calibrate` measures a rig's own."""
    bases: dict[Side, tuple[tuple[float, float, float], float]]
    """Each follower's place and yaw."""
    leader_rest: Pose | None = None
    leader_rest_via: dict[Side, Pose] = field(default_factory=dict)
    exposure_ms: float | None = None
    white_balance: int | None = None

    def arm(self, role: Role, side: Side, port: str) -> ArmConfig:
        arm = ArmConfig(role, side, self.models[role], port)
        if role == "leader":
            return replace(arm, rest=self.leader_rest, rest_via=self.leader_rest_via.get(side))
        base, yaw = self.bases[side]
        return replace(arm, base=base, yaw=yaw)

    def camera(self, found: CameraConfig) -> CameraConfig:
        """Every kit runs its cameras at 60 fps, so that each step at 50 Hz has a new frame."""
        return replace(found, fps=60, exposure_ms=self.exposure_ms, white_balance=self.white_balance)


_ALOHA_1 = KitLayout(
    models={"follower": "vx300s", "leader": "wx250s"},
    grippers={"follower": GripperRange(-0.6213, 1.491), "leader": GripperRange(-0.6842, 0.3083)},
    bases={"left": ((-0.469, 0.0, 0.0), 0.0), "right": ((0.469, 0.0, 0.0), _HALF_TURN)},
)
_ALOHA_2 = KitLayout(
    models={"follower": "aloha_vx300s", "leader": "aloha_wx250s"},
    grippers={"follower": GripperRange(0.6197, 1.6214), "leader": GripperRange(-0.0552, 0.8298)},
    bases={"left": ((-0.469, 0.0, 0.02), 0.0), "right": ((0.469, 0.0, 0.02), _HALF_TURN)},
    exposure_ms=16.0,  # a whole frame
    white_balance=4600,
)
_MOBILE = replace(
    _ALOHA_1,
    grippers={"follower": _ALOHA_1.grippers["follower"], "leader": GripperRange(-1.65, -0.8)},
    bases={"left": ((0.0, 0.3, 0.0), 0.0), "right": ((0.0, -0.3, 0.0), 0.0)},
    leader_rest=(0.0, 0.66, -0.27, 0.0, 1.1, 0.0),
    leader_rest_via={
        "left": (-0.61, 0.0, 0.43, 0.0, 1.04, -0.65),
        "right": (0.61, 0.0, 0.43, 0.0, 1.04, 0.65),
    },
)

KITS: dict[Kit, KitLayout] = {"aloha1": _ALOHA_1, "aloha2": _ALOHA_2, "mobile": _MOBILE, "trossen": _ALOHA_2}


def init_rig(
    out: Path,
    kit: Kit,
    ports: tuple[Path, ...] = (),
    left: tuple[Path, ...] = (),
    right: tuple[Path, ...] = (),
    cameras: bool = True,
    like: Path | None = None,
) -> RigConfig:
    """Find the arms and the cameras that are plugged in, and write a cautious rig file. Nothing moves.

    Args:
        out: The rig file to write.
        kit: Whose models, gripper ranges and layout to start from. trossen is the same as aloha2.
        ports: The arms' serial ports. By default, every U2D2 adapter's.
        left: The ports of the arms on the operator's left. By default their names say so, or you are asked.
        right: The ports of the arms on the operator's right.
        cameras: Look for cameras too.
        like: A rig file, such as a virtual rig's, whose ports, cameras and settings to take without a search.
    """
    out = out.expanduser()
    if out.exists():
        raise RobotstackError(f"{out} exists already. Choose another name, or delete it.")
    if like and (ports or left or right or not cameras):
        raise RobotstackError(
            "--like gives the ports, the sides and the cameras. Leave out --ports, --left, --right and "
            "--no-cameras."
        )
    if both := {*map(_device, left)} & {*map(_device, right)}:
        raise RobotstackError(f"{both.pop()} is under both --left and --right. Name it once.")
    if like:
        earlier = read_live_rig(like)
        if earlier.driver != "dynamixel":
            raise RobotstackError("--like needs serial ports. For ROS, copy hardware/interbotix.toml.")
        sides = {Path(arm.port): arm.side for arm in earlier.arms.values()}
        found, limits = describe_rig(kit, list(sides), {}, sides), earlier.limits.cautious()
        rig = replace(earlier, arms=found.arms, calibration=found.calibration, limits=limits)
    else:
        sides = {**dict.fromkeys(left, "left"), **dict.fromkeys(right, "right")}
        # Of two names for one device the search's is kept, since it outlasts a reboot.
        named = {_device(port): port for port in [*sides, *(ports or _adapters())]}
        with Terminal() as terminal:
            rig = describe_rig(kit, [*named.values()], _cameras() if cameras else {}, sides, terminal)
    write_rig(out, rig)
    return rig


def _adapters() -> list[Path]:
    """List U2D2 adapters by names that outlast a reboot: ALOHA's udev links, or else the system's own."""
    devices = Path("/dev")
    found: dict[Path, Path] = {}
    for link in [*sorted(devices.glob("ttyDXL_*")), *sorted(devices.glob("serial/by-id/usb-FTDI*"))]:
        found.setdefault(link.resolve(), link)
    return list(found.values())


def _cameras() -> dict[str, CameraConfig]:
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
        raise RobotstackError("No arm's USB adapter was found. Plug the arms in, or name them with --ports.")
    require_extra("dynamixel_sdk", "hardware")  # here, or its absence would only leave each port out
    told = {_device(port): side for port, side in (sides or {}).items()}
    found: dict[Role, dict[Path, Side | None]] = {"follower": {}, "leader": {}}
    for port in ports:
        try:
            if (role := role_of(_tables(port))) is None:
                raise RobotstackError("its motors are neither a ViperX's nor a WidowX's.")
            found[role][port] = told.get(_device(port)) or _side_in_name(port)
        except RobotstackError as error:
            warn(f"{port} is left out: {error}")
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


def _device(port: Path) -> Path:
    return port.expanduser().resolve()


def _side_in_name(port: Path) -> Side | None:
    named = [side for side in SIDES if side in re.split("[^a-z]+", port.name.lower())]
    return named[0] if len(named) == 1 else None


def _with_sides(
    role: Role, sides: dict[Path, Side | None], terminal: Terminal | None
) -> Iterator[tuple[Side, Path]]:
    """Give each arm of one role its side. Once one's is known, the other's is the one that is left over."""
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


def _tables(port: Path) -> dict[int, Table]:
    with closing(Bus("the arm", str(port), MODELS["vx300s"].motors, SystemClock())) as bus:
        return tables_or_diagnosis(bus)
