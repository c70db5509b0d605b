"""This module declares, checks, reads and writes the settings of a rig file."""

import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit

from robotstack.core.aloha import ARM_JOINTS
from robotstack.core.config import Between, Bounded, from_plain, read_toml, to_plain
from robotstack.core.files import check_version, write_text
from robotstack.core.messages import RobotstackError, require_between, unknown_name, warn
from robotstack.core.robot import Calibration, GripperRange, ImageSize
from robotstack.hardware.models import MODELS, START_POSE, ArmModel, Pose, Role

FORMAT_VERSION = 1
Side = Literal["left", "right"]
SIDES: tuple[Side, ...] = ("left", "right")
MIN_GRIPPER_TRAVEL = 0.3
"""Radians of the horn. The stock grippers travel 0.8 to 2.1."""
MAX_GRIPPER_CURRENT = 900.0
"""Milliamperes. Interbotix gives this as the most with which a gripper can hold on without an overload."""
_SHORT_OF_REST = (0.0, 0.06, 0.06, 0.0, 0.3, 0.0)
"""Radians by which a narrowed joint may stop short of its rest pose, and still be released there."""


@dataclass(frozen=True)
class ArmConfig(Bounded):
    role: Role
    side: Side
    model: str
    """vx300s or aloha_vx300s for a follower; wx250s or aloha_wx250s for a leader."""
    port: str
    """The serial port; with the Interbotix driver, the arm's name in ROS."""
    base: Annotated[tuple[float, float, float] | None, Between(-5, 5)] = None
    """Where a follower's waist axis meets its mounting plate: x, y and height, in metres."""
    yaw: Annotated[float, Between(-6.3, 6.3)] = 0.0
    """Where a follower points with its waist at zero: radians from x towards y."""
    rest: Pose | None = None
    """Where `rig park` releases the arm, if not in the model's own rest pose."""
    rest_via: Pose | None = None
    """A pose that `rig park` passes through on its way there."""
    gravity_compensation: Annotated[float, Between(0, 1)] = 0.0
    """How much a released aloha_wx250s leader carries its own weight: from 0 to 1, which is Trossen's."""

    @property
    def hardware(self) -> ArmModel:
        return MODELS[self.model]

    @property
    def rest_pose(self) -> Pose:
        return self.rest or self.hardware.rest


@dataclass(frozen=True)
class CameraConfig(Bounded):
    kind: Literal["realsense", "webcam", "virtual"]
    serial: str | None = None
    """A RealSense's serial number. A virtual camera uses it as it likes."""
    device: str | None = None
    """A webcam's device, or a RealSense recording to play. A virtual camera uses it as it likes."""
    size: Annotated[ImageSize, Between(8, 2048)] = (480, 640)
    fps: Annotated[int, Between(1, 120)] = 30
    exposure_ms: float | None = None
    """Locks the exposure. By default the camera keeps its own setting, which is automatic at first."""
    white_balance: Annotated[int | None, Between(2000, 10_000)] = None
    """Locks the white balance, in kelvin."""
    focus: int | None = None
    """A webcam's focus, in its own units. Its autofocus is off in any case."""
    on_arm: bool | None = None
    """Whether it moves with a follower. By default it does if its name has `wrist` in it."""


@dataclass(frozen=True)
class Limits(Bounded):
    """These limits are what the guard allows."""

    speed: Annotated[float, Between(0.05, 2 * math.pi)] = 3.0
    """The top speed of every joint and gripper's horn, in rad/s. The motors' own profiles enforce it too."""
    slow_speed: Annotated[float, Between(0.05, math.pi)] = 1.0
    """The peak speed of resets and parking, in rad/s."""
    lead: Annotated[float, Between(0.15, 1.5)] = 0.5
    """How far a goal may run ahead of the measured joint, in radians."""
    table_clearance: Annotated[float, Between(0, 0.2)] = 0.002  # metres
    arm_clearance: Annotated[float, Between(0, 0.2)] = 0.01  # metres
    gripper_current: Annotated[float, Between(50, 1500)] = 538.0
    """The current limit of a follower's gripper, in mA."""
    joints: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Narrower ranges than the model's, in radians, by names such as `left_waist`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gripper_current > MAX_GRIPPER_CURRENT:  # not refused, since older rig files may have it
            warn(
                f"limits.gripper_current is {self.gripper_current:g} mA, which would overload a gripper, so "
                f"{MAX_GRIPPER_CURRENT:g} is used. Lower it in the rig file."
            )
            object.__setattr__(self, "gripper_current", MAX_GRIPPER_CURRENT)

    def cautious(self) -> "Limits":
        """Return limits for a first run, when the bases and the table may be wrong. Tighter ones stay."""
        return replace(
            self,
            speed=min(self.speed, 0.5),
            slow_speed=min(self.slow_speed, 0.3),
            table_clearance=max(self.table_clearance, 0.05),
        )


@dataclass(frozen=True)
class RigConfig(Bounded):
    arms: dict[str, ArmConfig]
    calibration: Calibration
    """In the file, a table or the path of a calibration file."""
    cameras: dict[str, CameraConfig] = field(default_factory=dict)
    name: str = "aloha"
    driver: Literal["dynamixel", "interbotix"] = "dynamixel"
    rate_hz: Annotated[float, Between(10, 200)] = 50.0
    episode_steps: Annotated[int, Between(1, 1_000_000)] = 1000
    table_height: Annotated[float, Between(-2, 2)] = 0.0
    """The height of the table's top, in the frame of the followers' bases."""
    start: Pose = START_POSE
    start_gripper: Annotated[float, Between(0, 1)] = 0.0
    """How far the followers' grippers are open when an episode begins, from 0 to 1."""
    gripper_action: Literal["opening", "horn", "trossen"] = "opening"
    """What a gripper's action is a fraction of: the fingers' opening, as in `qpos` and in simulation,
    or the horn's travel, as in data from the original ALOHA code. `trossen` is `horn`, with the `qpos`
    of Trossen's recorder too, which runs from -0.08 to 1.33."""
    limits: Limits = field(default_factory=Limits)
    clock_speed: Annotated[float, Between(0.01, 1)] = 1.0
    """Seconds on the rig's clock for each real second. Only a virtual rig's may be under 1."""
    scene: str | None = None
    """A virtual rig's Unix socket. `reset` sends it the line `{"command": "reset", "seed": 3}`, and
    waits for a line of JSON, which has the key `error` if the scene could not be set up."""
    clock_file: str | None = None
    """The file through which a virtual rig in lockstep stops the clock."""

    def __post_init__(self) -> None:
        super().__post_init__()
        real_cameras = any(camera.kind != "virtual" for camera in self.cameras.values())
        if (self.clock_speed != 1 or self.clock_file) and (self.scene is None or real_cameras):
            raise RobotstackError("Only a virtual rig may set clock_speed or clock_file. Remove that line.")
        for name, arm in self.arms.items():
            _check_arm(name, arm, self)
        for name, camera in self.cameras.items():
            _check_camera(name, camera)
        _check_layout(self)
        _check_joint_ranges(self)

    def named(self, role: Role) -> dict[str, ArmConfig]:
        """Return the arms with this role, left before right."""
        chosen = [(name, arm) for name, arm in self.arms.items() if arm.role == role]
        return dict(sorted(chosen, key=lambda item: item[1].side))

    @property
    def sides(self) -> tuple[str, ...]:
        return tuple(arm.side for arm in self.named("follower").values())


def read_rig(path: str | Path) -> RigConfig:
    """Read a rig file, in which paths are relative to its folder."""
    path = Path(path).expanduser()
    values = _read_versioned(path)
    if isinstance(values.get("calibration"), str):
        file = path.parent / Path(values["calibration"]).expanduser()
        values["calibration"] = to_plain(read_calibration(file))
    cameras = values.get("cameras")
    for camera in cameras.values() if isinstance(cameras, dict) else ():
        if isinstance(camera, dict):
            _tidy_camera(camera, path.parent)
    return from_plain(RigConfig, values, path)


def read_calibration(path: Path) -> Calibration:
    return from_plain(Calibration, _read_versioned(path), path)


def write_rig(path: str | Path, config: RigConfig) -> None:
    values = {"format_version": FORMAT_VERSION, **_without_unset(to_plain(config))}
    write_text(Path(path).expanduser(), tomlkit.dumps(values))


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        values = read_toml(path)
    except RobotstackError as error:
        if isinstance(error.__cause__, tomllib.TOMLDecodeError):
            unquoted = r"^\s*(serial|port|device)\s*=\s*(0\d\w*|\d+[A-Za-z]\w*|[A-Za-z/][^\s#]*)"
            if found := re.search(unquoted, path.read_text(encoding="utf-8-sig"), re.MULTILINE):
                key, value = found.groups()
                raise RobotstackError(f'{path}: {key} needs quotes. Write {key} = "{value}".') from error
        raise
    check_version(path, values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return values


def _tidy_camera(camera: dict[str, Any], folder: Path) -> None:
    if type(camera.get("serial")) is int:
        camera["serial"] = str(camera["serial"])
    if type(camera.get("device")) is int:
        camera["device"] = f"/dev/video{camera['device']}"
    if isinstance(camera.get("device"), str) and camera.get("kind") != "virtual":
        camera["device"] = str(folder.absolute() / Path(camera["device"]).expanduser())


def _without_unset(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: _without_unset(value) for key, value in values.items() if value not in (None, {})}


def _check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise RobotstackError(f"Rename the {kind} {name!r}: use up to 64 letters, digits, _ and -.")


def _check_arm(name: str, arm: ArmConfig, rig: RigConfig) -> None:
    _check_name("arm", name)
    fitting = [model for model, hardware in MODELS.items() if hardware.role == arm.role]
    if arm.model not in fitting:
        raise unknown_name(f"{arm.role} model for {name}:", arm.model, fitting)
    if arm.role == "follower" and arm.base is None:
        raise RobotstackError(f"arms.{name}.base is missing. The guard needs it: give [x, y, z] in metres.")
    if arm.gravity_compensation and (arm.model, rig.driver) != ("aloha_wx250s", "dynamixel"):
        raise RobotstackError(
            f"arms.{name}.gravity_compensation needs an aloha_wx250s leader and the dynamixel driver. "
            "Remove that line."
        )
    if rig.gripper_action == "trossen" and arm.model == "vx300s":
        raise RobotstackError(f'gripper_action = "trossen" is for aloha_vx300s followers; {name} is not one.')
    poses = {"start": rig.start, f"arms.{name}.rest": arm.rest_pose, f"arms.{name}.rest_via": arm.rest_via}
    low, high = arm.hardware.low, arm.hardware.high
    for key, pose in poses.items():
        for joint, angle, *bounds in zip(ARM_JOINTS, pose or (), low, high, strict=False):
            require_between(*bounds, **{f"The {joint} in {key}": angle})
    if name not in rig.calibration.grippers:
        raise RobotstackError(
            f"calibration.grippers.{name} is missing. Copy it from a file in calibration/, "
            "then run `robotstack rig calibrate`."
        )
    check_gripper_range(name, arm, rig.calibration.grippers[name])


def check_gripper_range(name: str, arm: ArmConfig, travel: GripperRange) -> None:
    # A follower's fingers turn back past a quarter turn of the horn; Trossen's open is just beyond it.
    reach = 1.8 if arm.role == "follower" else 3.1
    if not (travel.closed >= -reach and travel.closed + MIN_GRIPPER_TRAVEL <= travel.open <= reach):
        raise RobotstackError(
            f"The calibration of {name}'s gripper, closed {travel.closed:g} and open {travel.open:g}, is out "
            f"of range: both are radians from {-reach} to {reach}, with open at least {MIN_GRIPPER_TRAVEL} "
            "above closed. Start from a file in calibration/, and run `robotstack rig calibrate`."
        )


def _check_camera(name: str, camera: CameraConfig) -> None:
    _check_name("camera", name)
    if camera.kind == "realsense" and bool(camera.serial) == bool(camera.device):
        raise RobotstackError(f"Give cameras.{name} either a serial, or a recording as its device.")
    if camera.kind == "webcam" and (camera.serial or not camera.device):
        raise RobotstackError(f"Give cameras.{name} a device, such as /dev/CAM_HIGH, and no serial.")
    frame_ms = 1000 / camera.fps
    require_between(0.1, frame_ms, **{f"cameras.{name}.exposure_ms (at most a frame)": camera.exposure_ms})
    if camera.focus is not None and camera.kind != "webcam":
        raise RobotstackError(f"Remove cameras.{name}.focus: only a webcam's can be changed.")
    live = camera.kind == "webcam" or (camera.kind == "realsense" and camera.serial)
    if not live and (camera.exposure_ms or camera.white_balance):
        raise RobotstackError(f"Remove exposure_ms and white_balance: cameras.{name} has no sensor.")


def _check_layout(rig: RigConfig) -> None:
    _refuse_repeats("arms are the", (f"{arm.side} {arm.role}" for arm in rig.arms.values()))
    _refuse_repeats("arms have the port", (arm.port for arm in rig.arms.values()))
    live = [camera for camera in rig.cameras.values() if camera.kind != "virtual"]
    _refuse_repeats("cameras are", (camera.serial or os.path.realpath(str(camera.device)) for camera in live))
    if not rig.sides:
        raise RobotstackError("The rig has no follower. Add an arm whose role is follower.")
    if tuple(arm.side for arm in rig.named("leader").values()) not in ((), rig.sides):
        raise RobotstackError("Give each follower a leader on the same side, or list no leaders.")
    bases = [arm.base for arm in rig.named("follower").values() if arm.base]
    if len(bases) == 2 and math.dist(*bases) < 0.2:
        raise RobotstackError("The followers' bases are under 0.2 m apart. Measure them again, in metres.")


def _refuse_repeats(what: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise RobotstackError(f"{count} {what} {value}. Correct or remove one.")


def _check_joint_ranges(rig: RigConfig) -> None:
    needed = {
        f"{arm.side}_{joint}": sorted([start, rest + min(max(start - rest, -slack), slack)])
        for arm in rig.named("follower").values()
        for joint, start, rest, slack in zip(
            ARM_JOINTS, rig.start, arm.rest_pose, _SHORT_OF_REST, strict=False
        )
    }
    for joint, (low, high) in rig.limits.joints.items():
        if joint not in needed:
            raise unknown_name("joint in limits.joints:", joint, needed)
        if not low <= needed[joint][0] <= needed[joint][1] <= high:
            raise RobotstackError(
                f"limits.joints.{joint} must include the start and rest poses. "
                f"Give [low, high] around {[round(angle, 3) for angle in needed[joint]]}."
            )
