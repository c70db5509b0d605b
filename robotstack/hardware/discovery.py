"""`rig init`: finds arms and cameras, and describes them as a rig. It only reads."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from robotstack.core.calibration import Calibration, GripperRange
from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.core.progress import warn
from robotstack.hardware.cameras import realsense, webcam
from robotstack.hardware.config import SIDES, ArmConfig, CameraConfig, RigConfig
from robotstack.hardware.models import MODELS, Role

Kit = Literal["aloha1", "mobile", "trossen"]

_ALOHA_1_FOLLOWER = GripperRange(-0.6213, 1.491)
KIT_GRIPPERS: dict[Kit, dict[Role, GripperRange]] = {
    "aloha1": {"follower": _ALOHA_1_FOLLOWER, "leader": GripperRange(-0.6842, 0.3083)},
    "mobile": {"follower": _ALOHA_1_FOLLOWER, "leader": GripperRange(-1.65, -0.8)},
    "trossen": {"follower": GripperRange(0.6197, 1.6214), "leader": GripperRange(-0.0552, 0.8298)},
}
"""Starting values, until `rig calibrate` measures a rig's own."""

_FACING = {"left": ((-0.469, 0.0, 0.0), 0.0), "right": ((0.469, 0.0, 0.0), round(math.pi, 4))}
_SIDE_BY_SIDE = {"left": ((0.0, 0.3, 0.0), 0.0), "right": ((0.0, -0.3, 0.0), 0.0)}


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


def describe_rig(kit: Kit, ports: Sequence[Path], cameras: dict[str, CameraConfig]) -> RigConfig:
    if not ports:
        raise RobotstackError(
            "No arm's USB adapter was found. Plug the arms in, or name their ports with --ports."
        )
    arms = {}
    # A port whose name says its side goes first, so that the others take the sides that are left.
    for port in sorted(ports, key=lambda port: not any(side in port.name for side in SIDES)):
        if (role := _role_on(port)) is None:
            continue
        free = [side for side in SIDES if f"{role}_{side}" not in arms]
        if not free:
            raise RobotstackError(f"{port} is a third {role}. Name this rig's own ports with --ports.")
        side = next((side for side in free if side in port.name), free[0])
        if side not in port.name:
            warn(f"{port} is taken for the {side} {role}. If it is the other, exchange them in the rig file.")
        model = "aloha_" * (kit == "trossen") + {"follower": "vx300s", "leader": "wx250s"}[role]
        place = (_SIDE_BY_SIDE if kit == "mobile" else _FACING)[side] if role == "follower" else ()
        arms[f"{role}_{side}"] = ArmConfig(role, side, model, str(port), *place)  # type: ignore[arg-type]
    grippers = {name: KIT_GRIPPERS[kit][arm.role] for name, arm in arms.items()}
    return RigConfig(arms, Calibration(grippers), cameras)


def _role_on(port: Path) -> Role | None:
    require_extra("dynamixel_sdk", "hardware")
    from robotstack.hardware.dynamixel.bus import Bus
    from robotstack.hardware.dynamixel.settings import role_of

    try:
        with closing(Bus("the arm", str(port), MODELS["vx300s"].motors, SystemClock())) as bus:
            role = role_of(bus.tables())
    except RobotstackError as error:
        warn(f"{port} is left out: {error}")
        return None
    if role is None:
        warn(f"{port} is left out: its motors are neither a ViperX's nor a WidowX's.")
    return role
