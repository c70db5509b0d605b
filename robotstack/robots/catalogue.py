"""This module opens robots through factories: a lab's own, and the drivers that a rig file can name."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.capabilities import Guarded, offered
from robotstack.core.config import from_plain, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.registry import ROBOTS, TASKS
from robotstack.core.robot import Robot, RobotSpec
from robotstack.robots.guarded import GuardedRobot
from robotstack.sim.options import SimOptions

Factory = Callable[..., Robot]
DEFAULT_DRIVER = "dynamixel"
ALOHA_DRIVERS = (DEFAULT_DRIVER, "interbotix")
_BUILT_IN = {
    **dict.fromkeys(ALOHA_DRIVERS, "robotstack.robots.catalogue:open_rig"),
    "lerobot": "robotstack.robots.lerobot:open_lerobot",
}
_FILE = "path"
_OPTIONS = tuple(field.name for field in dataclasses.fields(SimOptions))


def register_robot(name: str, factory: Factory | str) -> None:
    """Make a robot known to every command.

    `factory` is any callable that returns a `Robot`, such as its class, or `module:callable`. It is passed
    those of `make_robot`'s options that it accepts. One that takes a `path` is opened through a TOML file
    whose `driver` is `name`, and is given that file's path.
    """
    if not isinstance(factory, str) and not callable(factory):
        raise RobotstackError(
            f"The factory of {name} must be a Robot's class or a function that returns one."
        )
    if missing := sorted(getattr(factory, "__abstractmethods__", ())):
        raise RobotstackError(f"The robot {name} lacks {', '.join(missing)}. Add each as a method.")
    if name not in _BUILT_IN and name in TASKS:
        raise RobotstackError(f"The robot name {name!r} is taken by a task. Choose another.")
    ROBOTS.add(name, factory)


def register_built_in_robots() -> None:
    for name, factory in _BUILT_IN.items():
        register_robot(name, factory)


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


def declared_real_time(name: str) -> bool | None:
    """Return whether a registered robot's class says that it is real, or None if only opening it tells."""
    spec = getattr(_factory(name), "spec", None)
    return spec.real_time if isinstance(spec, RobotSpec) else None


def open_registered(name: str, options: SimOptions, path: Path | None = None) -> Robot:
    """Open a registered robot and check it. One that runs in real time is put behind the guard."""
    factory, arguments = _factory(name), factory_options(name, options)
    file = _parameters(factory).get(_FILE)
    if path and not file:
        raise RobotstackError(f"{path} names the driver {name}, which reads no file. Use --robot {name}.")
    if file and not path and file.default is file.empty:
        raise RobotstackError(f'{name} is a driver. Give --robot a TOML file that has driver = "{name}".')
    robot = _call(name, factory, arguments | ({_FILE: path} if path else {}))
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


def _call(name: str, factory: Factory, arguments: Mapping[str, Any]) -> object:
    try:
        return factory(**arguments)
    except RobotstackError:
        raise
    except Exception as error:  # a vendor's SDK raises what it likes when a device is absent
        raise RobotstackError(f"{_described(name)} did not open: {type(error).__name__}: {error}") from error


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
