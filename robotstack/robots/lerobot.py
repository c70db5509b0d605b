"""This module adapts LeRobot's robots and teleoperators, given the units and limits that it lacks.

It uses only what a lab's own plug-in can. docs/rig.md explains the TOML file.
"""

import dataclasses
import math
import pkgutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, get_type_hints

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.config import Between, Bounded, Count, from_plain, read_toml
from robotstack.core.features import DEGREES, UNCHANGED, Readings
from robotstack.core.files import check_version
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError, require_between, unknown_name, warn
from robotstack.core.robot import Observation, Robot, RobotSpec, Step
from robotstack.data.formats.units import NORMALISED, POSITION, zero_and_scale

FORMAT_VERSION = 1
_GOES_LIMP = "disable_torque_on_disconnect"
_DEFAULT_SPEED = {"radians": 3.0, "degrees": 3.0, "metres": 0.25, "range": 1.0}  # in our units, a second


@dataclass(frozen=True)
class Joint(Bounded):
    """Every number is in the device's own unit."""

    unit: Literal["radians", "degrees", "metres", "range"]
    """`range` runs from 0 to 1. It suits a gripper, and a joint that LeRobot has normalised."""
    limits: tuple[float, float]
    start: float
    """Where a reset takes it."""
    speed: Annotated[float | None, Between(1e-6)] = None
    """The furthest that it moves in a second. By default 3 radians, 0.25 metres, or the whole range."""
    ends: tuple[float, float] | None = None
    """With `range`, the readings that become 0 and 1. By default, the limits."""

    def __post_init__(self) -> None:
        low, high = self.limits
        if not -math.inf < low < high < math.inf:
            raise RobotstackError(f"The limits {list(self.limits)} are not a lower and then a higher number.")
        if self.unit == "radians" and max(-low, high) > 4 * math.pi:
            raise RobotstackError(f'The limits {list(self.limits)} are not radians. Is the unit "degrees"?')
        require_between(low, high, start=self.start)
        super().__post_init__()
        if self.ends and not (
            self.unit == "range" and -math.inf < self.ends[0] <= low and high <= self.ends[1] < math.inf
        ):
            raise RobotstackError('`ends` is for the unit "range", and must enclose the limits.')

    @property
    def readings(self) -> Readings:
        if self.unit == "range":
            return self.ends or self.limits
        return DEGREES if self.unit == "degrees" else UNCHANGED


@dataclass(frozen=True)
class LeRobotConfig(Bounded):
    robot: dict[str, Any]
    """LeRobot's own settings, as in its `--robot.` flags, with `type` among them."""
    joints: dict[str, Joint]
    """The joints, by LeRobot's names without `.pos`, in the order of `qpos`."""
    teleoperator: dict[str, Any] | None = None
    """LeRobot's `--teleop.` settings. The device must give the same joints in the same units."""
    rate_hz: Annotated[float, Between(1, 1000)] = 30.0
    episode_steps: Count = 600
    driver: str = "lerobot"


class LeRobotArm(Robot):
    """`make_robot` puts it behind the guard, which also keeps its rate and moves it to `start_action`."""

    def __init__(self, config: LeRobotConfig, device: Any) -> None:
        """`device` is a LeRobot robot that is not connected yet."""
        self._config, self._device, self._stack = config, device, ExitStack()
        joints = list(config.joints.values())
        readings = {name: joint.readings for name, joint in config.joints.items()}
        self._zero, self._scale = zero_and_scale(tuple(readings), readings)
        self._keys = [name + POSITION for name in config.joints]
        self._frames: dict[str, tuple[np.ndarray, float]] = {}
        """Each camera's last frame, and when it was first seen."""
        self._require_same_joints(device)
        low, high = (self._converted([joint.limits[end] for joint in joints]) for end in (0, 1))
        shapes = {name: kind for name, kind in device.observation_features.items() if isinstance(kind, tuple)}
        cameras = {name: shape[:2] for name, shape in shapes.items() if shape[2:] == (3,)}
        if unused := [name for name in device.observation_features if name not in (*self._keys, *cameras)]:
            warn(f"Of {device.name}'s observations, these are left out: {', '.join(unused)}.")
        self.start_action = self._converted([joint.start for joint in joints])
        scaled = zip(joints, self._scale.tolist(), strict=True)
        speeds = [j.speed * scale if j.speed else _DEFAULT_SPEED[j.unit] for j, scale in scaled]
        self.spec = RobotSpec(
            name=f"lerobot/{config.robot['type']}",
            rate_hz=config.rate_hz,
            joint_names=tuple(config.joints),
            action_names=tuple(config.joints),
            action_low=tuple(low.tolist()),
            action_high=tuple(high.tolist()),
            absolute_actions=True,
            cameras=cameras,
            default_cameras=tuple(cameras),
            episode_steps=config.episode_steps,
            max_speed=tuple(speeds),
            device_units=tuple(readings.values()),
        )
        if not list(_settings(getattr(device, "config", None), _GOES_LIMP)):
            warn(
                f"{device.name} has no setting that keeps its torque on, so it may fall when this command "
                "ends. Before then, bring it to rest or support it."
            )
        self._connect(device)
        if settings := config.teleoperator:
            self.teleoperator = lambda: self._open_teleoperator(settings)

    def reset(self, seed: int | None = None) -> None:
        """A person sets the scene."""

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        values, now = _call(self._device, "get_observation"), time.monotonic()
        for name in cameras:
            # LeRobot gives a camera's latest frame with no time, even if it has given that frame before.
            if name not in self._frames or not np.array_equal(values[name], self._frames[name][0]):
                self._frames[name] = np.array(values[name]), now  # a copy, since a camera may reuse its own
        images = {name: self._frames[name][0].copy() for name in cameras}
        times = {name: self._frames[name][1] for name in cameras}
        return Observation(self.positions(values), images, now, times)

    def act(self, action: ArrayLike) -> Step:
        requested = self.spec.checked_action(action)
        goals = dict(zip(self._keys, (requested / self._scale + self._zero).tolist(), strict=True))
        sent = goals | _call(self._device, "send_action", dict(goals))
        # What passed unchanged is returned exactly, rather than through the units and back.
        unchanged = [sent[key] == goals[key] for key in self._keys]
        return Step(np.where(unchanged, requested, self.positions(sent)))

    def close(self) -> None:
        self._stack.close()

    def positions(self, values: Mapping[str, Any]) -> np.ndarray:
        return self._converted([values[key] for key in self._keys])

    def _converted(self, values: list[float]) -> np.ndarray:
        return (np.array(values, np.float64) - self._zero) * self._scale

    def _require_same_joints(self, device: Any) -> None:
        if set(device.action_features) != set(self._keys):
            raise RobotstackError(
                f"{device.name} has the actions {', '.join(device.action_features)}, and the file has "
                f"{', '.join(self._keys)}. Give a [joints.NAME] table for each NAME.pos; no other kind of "
                "action is supported."
            )
        in_degrees = set(_settings(getattr(device, "config", None), "use_degrees"))
        units = {joint.unit for joint in self._config.joints.values()}
        normalised = any(joint.readings == NORMALISED for joint in self._config.joints.values())
        if (in_degrees == {False} and "degrees" in units) or (
            in_degrees == {True} and "degrees" not in units and ("radians" in units or normalised)
        ):
            raise RobotstackError(
                f"{device.name} has use_degrees = {str(in_degrees.pop()).lower()}, and [joints] gives other "
                "units. Change the one that is wrong."
            )

    def _connect(self, device: Any) -> None:
        with ExitStack() as stack:
            _call(device, "connect", False)  # without calibrating, which would ask questions and move the arm
            stack.callback(_call, device, "disconnect")
            if not device.is_calibrated:
                raise RobotstackError(f"{device.name} is not calibrated. Run `lerobot-calibrate` on it.")
            self._stack.push(stack.pop_all())

    def _open_teleoperator(self, settings: dict[str, Any]) -> Controller:
        device = _make_device("teleoperator", settings)
        self._require_same_joints(device)
        self._connect(device)
        return _Teleoperator(self, device)


class _Teleoperator(Controller):
    def __init__(self, arm: LeRobotArm, device: Any) -> None:
        self._arm, self._device = arm, device

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return self._arm.positions(_call(self._device, "get_action"))


def open_lerobot(path: Path) -> Robot:
    values = read_toml(path)
    check_version(path, values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    config = from_plain(LeRobotConfig, values, path)
    return LeRobotArm(config, _make_device("robot", config.robot))


def _make_device(kind: Literal["robot", "teleoperator"], settings: dict[str, Any]) -> Any:
    if find_spec("lerobot") is None:
        raise RobotstackError(
            "This robot needs LeRobot, which is not installed. Install robotstack into LeRobot's environment."
        )
    import draccus

    import_module("lerobot.utils.import_utils").register_third_party_plugins()
    package, name = import_module(f"lerobot.{kind}s"), str(settings.get("type"))
    base = getattr(package, f"{kind.title()}Config")
    if name not in base.get_known_choices():
        _import_devices(package)
    if any(table.get("cameras") for table in (settings, *settings.values()) if isinstance(table, dict)):
        _import_devices(import_module("lerobot.cameras"))
    if name not in base.get_known_choices():
        raise unknown_name(f"LeRobot {kind} type", name, base.get_known_choices())
    settings = _holding(base.get_choice_class(name), settings)
    if isinstance(folder := settings.get("calibration_dir"), str):
        settings = {**settings, "calibration_dir": str(Path(folder).expanduser())}
    try:
        return getattr(package, f"make_{kind}_from_config")(draccus.decode(base, settings))
    except Exception as error:
        raise RobotstackError(f"LeRobot refuses the [{kind}] table: {error}") from error


def _holding(config_type: type, settings: dict[str, Any]) -> dict[str, Any]:
    """LeRobot's arms go limp when they are disconnected. Ours hold, unless the file says otherwise."""
    fields = get_type_hints(config_type)
    # A robot of two arms has a config for each.
    arms = {
        name: _holding(kind, settings.get(name, {}))
        for name, kind in fields.items()
        if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(settings.get(name), dict)
    }
    return ({_GOES_LIMP: False} if _GOES_LIMP in fields else {}) | settings | arms


def _settings(config: Any, name: str) -> Iterator[Any]:
    """Yield a setting's value in a device's config, and in those of the device's arms."""
    if dataclasses.is_dataclass(config):
        for key, value in vars(config).items():
            yield from [value] if key == name else _settings(value, name)


def _import_devices(package: ModuleType) -> None:
    """LeRobot knows a type of device once its module has been imported."""
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        with suppress(ImportError):  # the SDK of another lab's device
            import_module(module.name)


def _call(device: Any, method: str, *arguments: Any) -> Any:
    """Call a device's method, and explain its failure. Each vendor's SDK has errors of its own."""
    try:
        return getattr(device, method)(*arguments)
    except Exception as error:
        raise RobotstackError(
            f"{device.name} failed in {method}: {type(error).__name__}: {error}. Check its power and cable."
        ) from error
