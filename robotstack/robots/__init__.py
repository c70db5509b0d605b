"""This package opens a Robot from a task's name, a registered robot's name, a task file or a rig file."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from robotstack.core.capabilities import Guarded, offered
from robotstack.core.config import from_plain, read_toml, to_plain
from robotstack.core.messages import RobotstackError, require_extra, unknown_name
from robotstack.core.registry import ROBOTS, TASKS
from robotstack.core.robot import ImageSize, Quality, Robot, RobotSpec
from robotstack.robots.guarded import GuardedRobot
from robotstack.sim.catalogue import find_task, is_task, make_simulated
from robotstack.sim.options import SimOptions

if TYPE_CHECKING:
    from robotstack.sim.gymnasium_view import GymnasiumView
    from robotstack.sim.robot import SimRobot

Factory = Callable[..., Robot]
DEFAULT_DRIVER = "dynamixel"
ALOHA_DRIVERS = (DEFAULT_DRIVER, "interbotix")
_OPTIONS = tuple(field.name for field in dataclasses.fields(SimOptions))


def is_rig_file(robot: str | Path) -> bool:
    if is_task(robot) or str(robot) in ROBOTS:
        return False
    return Path(robot).suffix.lower() == ".toml" or Path(robot).expanduser().is_file()


def make_robot(
    robot: str | Path,
    *,
    protocol: str | None = None,
    image_size: ImageSize | None = None,
    quality: Quality | None = None,
    shifts: str | Sequence[str] = (),
    distractors: str | Path | None = None,
    state: bool = False,
) -> Robot:
    """Open a simulated task such as `aloha/transfer_cube`, a registered robot, a task file or a rig file.

    The options are those of `SimOptions`. A robot that would ignore one refuses it.
    """
    options = {
        "protocol": protocol,
        "image_size": image_size,
        "quality": quality,
        "shifts": (shifts,) if isinstance(shifts, str) else shifts,
        "distractors": distractors and str(distractors),
        "state": state,
    }
    given = {name: value for name, value in options.items() if value}
    if is_rig_file(robot):
        if given:
            names = ", ".join(given)
            raise RobotstackError(f"{robot} is a rig, and only a simulator takes {names}. Leave that out.")
        path = Path(robot).expanduser()
        return _open_registered(_driver(path), SimOptions(), path)
    load_triton_first()
    return open_named(str(robot), from_plain(SimOptions, given, robot))


def open_named(name: str, options: SimOptions) -> Robot:
    check_name(name)
    return _open_registered(name, options) if name in ROBOTS else make_simulated(name, options)


def opening_may_move(robot: str | Path, presumed_real: bool = False) -> bool:
    """Return whether it is a real robot whose driver, unlike ALOHA's, may move or release it as it connects.

    A robot that has no spec until it is open is taken to be real if a file names it, or if `presumed_real`.
    """
    from_file = is_rig_file(robot)
    name = _driver(Path(robot).expanduser()) if from_file else str(robot)
    if name in ALOHA_DRIVERS or name not in ROBOTS:
        return False
    spec = getattr(_factory(name), "spec", None)
    return spec.real_time if isinstance(spec, RobotSpec) else from_file or presumed_real


def load_triton_first() -> None:
    """Call this before rendering in a process that may import torch later.

    Mesa exports its LLVM to the whole process. Triton, which torchvision imports, has one of its own, and
    crashes if it is loaded after the first frame.
    """
    if find_spec("triton"):
        import_module("triton")


def check_name(name: str) -> None:
    if name not in ROBOTS and not is_task(name):
        names = [*TASKS, *ROBOTS]
        suite = [known for known in names if known.split("/")[0] == name.split("/")[0]]
        raise unknown_name("task or robot", name, suite or names)


def make_gym_env(task: str, *, cameras: Sequence[str] | None = None, **options: Any) -> "GymnasiumView":
    """Open a simulated task as a Gymnasium environment. The options are those of `make_robot`."""
    find_task(task)
    require_extra("gymnasium", "sim")
    robot = make_robot(task, **options)
    from robotstack.sim.gymnasium_view import GymnasiumView

    return GymnasiumView(cast("SimRobot", robot), cameras)


def _driver(path: Path) -> str:
    driver = DEFAULT_DRIVER
    with suppress(RobotstackError):  # the default driver's reader explains a broken file best
        driver = str(read_toml(path).get("driver", DEFAULT_DRIVER))
    if driver not in ROBOTS:
        raise RobotstackError(f"{path}: {unknown_name('driver', driver, ROBOTS)}")
    return driver


def register_robot(name: str, factory: Factory | str) -> None:
    """Make a robot known to every command.

    `factory` is any callable that returns a `Robot`, such as its class, or `module:callable`. It is passed
    those of `make_robot`'s options that it accepts. One that takes a `path` is opened through a TOML file
    whose `driver` is `name`, and is given that file's path.
    """
    if not isinstance(factory, str) and not callable(factory):
        raise RobotstackError(f"The factory of {name} must be a Robot's class or a function returning one.")
    if missing := sorted(getattr(factory, "__abstractmethods__", ())):
        raise RobotstackError(f"The robot {name} lacks {', '.join(missing)}. Add each as a method.")
    if name in TASKS:
        raise RobotstackError(f"The robot name {name!r} is taken by a task. Choose another.")
    ROBOTS.add(name, factory)


def register_built_in_robots() -> None:
    for name in ALOHA_DRIVERS:
        ROBOTS.add(name, open_rig)
    ROBOTS.add("lerobot", "robotstack.robots.lerobot:open_lerobot")


def open_rig(path: Path) -> Robot:
    """Check and connect an ALOHA's followers and cameras. Nothing moves."""
    from robotstack.hardware.rig import Rig
    from robotstack.hardware.virtual.client import read_live_rig
    from robotstack.hardware.virtual.rig import EmulatedRig

    config = read_live_rig(path)
    return EmulatedRig(config) if config.scene else Rig(config)


def accepted_options(name: str) -> tuple[str, ...]:
    """Return the fields of `SimOptions` that a task, or a registered robot's factory, takes."""
    if name not in ROBOTS:
        return _OPTIONS
    parameters = _parameters(_factory(name))
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return tuple(option for option in _OPTIONS if takes_any or option in parameters)


def factory_options(name: str, options: SimOptions) -> dict[str, Any]:
    """Return the options that differ from their defaults. One that the factory would ignore is refused."""
    given = {key: value for key, value in vars(options).items() if value != getattr(SimOptions, key)}
    if ignored := [key for key in given if key not in accepted_options(name)]:
        raise RobotstackError(f"The robot {name} does not take {', '.join(ignored)}. Leave that out.")
    return given


def _open_registered(name: str, options: SimOptions, path: Path | None = None) -> Robot:
    """Open a registered robot and check it. One that runs in real time is put behind the guard."""
    factory, arguments = _factory(name), factory_options(name, options)
    file = _parameters(factory).get("path")
    if path and not file:
        raise RobotstackError(f"{path} names the driver {name}, which reads no file. Use --robot {name}.")
    if file and not path and file.default is file.empty:
        raise RobotstackError(f'{name} is a driver. Give --robot a TOML file that has driver = "{name}".')
    try:
        robot = factory(**arguments, path=path) if path else factory(**arguments)
    except RobotstackError:
        raise
    except Exception as error:  # a vendor's SDK raises what it likes when a device is absent
        raise RobotstackError(f"{_described(name)} did not open: {type(error).__name__}: {error}") from error
    if not isinstance(robot, Robot):
        raise RobotstackError(f"{_described(name)} is a {type(robot).__name__}. Subclass robotstack.Robot.")
    try:
        _check_spec(name, getattr(robot, "spec", None))
    except RobotstackError:
        robot.close()
        raise
    return GuardedRobot(robot) if robot.spec.real_time and not offered(robot, Guarded) else robot


def _factory(name: str) -> Factory:
    factory = ROBOTS.find(name)
    try:
        return pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
    except (ImportError, AttributeError, ValueError) as error:
        raise RobotstackError(f"{_described(name)} cannot be imported: {error}.") from error


def _parameters(factory: Factory) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # one that is written in C
        return {}


def _check_spec(name: str, spec: object) -> None:
    if not isinstance(spec, RobotSpec):
        raise RobotstackError(f"{_described(name)} needs a `spec` that is a robotstack.RobotSpec.")
    from_plain(RobotSpec, to_plain(spec), f"{_described(name)} has a wrong spec")
    limits = [spec.action_low, spec.action_high, *([] if spec.max_speed is None else [spec.max_speed])]
    if not len(spec.action_names) or any(len(values) != len(spec.action_names) for values in limits):
        problem = "action_low, action_high and max_speed need one value for each of the action_names"
    elif not np.less(spec.action_low, spec.action_high).all():
        problem = "each action_low must lie below its action_high"
    elif not np.greater([spec.rate_hz, spec.episode_steps, *(spec.max_speed or ())], 0).all():
        problem = "rate_hz, episode_steps and max_speed must be above 0"
    elif not set(spec.default_cameras) <= set(spec.cameras):
        problem = "each of the default_cameras needs a size in cameras"
    elif spec.absolute_actions and len(spec.action_names) != len(spec.joint_names):
        problem = "with absolute_actions, an action is a target for qpos, so it needs a value for each joint"
    else:
        return
    raise RobotstackError(f"{_described(name)} has a wrong spec: {problem}.")


def _described(name: str) -> str:
    plugin = ROBOTS.plugin_of(name)
    return f"The robot {name}, from {plugin}," if plugin else f"The robot {name}"
