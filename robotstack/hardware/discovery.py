"""`rig init`: finds arms and cameras, and describes them as a rig. It only reads."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from robotstack.core.calibration import Calibration
from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.core.progress import warn
from robotstack.hardware.cameras import realsense, webcam
from robotstack.hardware.config import SIDES, CameraConfig, RigConfig
from robotstack.hardware.kits import KITS, Kit
from robotstack.hardware.models import MODELS, Role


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
        arms[f"{role}_{side}"] = KITS[kit].arm(role, side, str(port))
    grippers = {name: KITS[kit].grippers[arm.role] for name, arm in arms.items()}
    return RigConfig(
        arms, Calibration(grippers), {name: KITS[kit].camera(each) for name, each in cameras.items()}
    )


def describe_like(kit: Kit, earlier: RigConfig) -> RigConfig:
    """The arms on an earlier rig file's ports, as this kit. Its cameras and other settings stay."""
    if earlier.driver != "dynamixel":
        raise RobotstackError(
            "--like needs a rig file with serial ports. Copy hardware/interbotix.toml instead."
        )
    found = describe_rig(kit, [Path(arm.port) for arm in earlier.arms.values()], {})
    return replace(earlier, arms=found.arms, calibration=found.calibration)


def _role_on(port: Path) -> Role | None:
    require_extra("dynamixel_sdk", "hardware")
    from robotstack.hardware.dynamixel.bus import Bus
    from robotstack.hardware.dynamixel.scan import tables_or_diagnosis
    from robotstack.hardware.dynamixel.settings import role_of

    try:
        with closing(Bus("the arm", str(port), MODELS["vx300s"].motors, SystemClock())) as bus:
            role = role_of(tables_or_diagnosis(bus))
    except RobotstackError as error:
        warn(f"{port} is left out: {error}")
        return None
    if role is None:
        warn(f"{port} is left out: its motors are neither a ViperX's nor a WidowX's.")
    return role
