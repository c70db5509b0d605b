"""This module registers simulated tasks and visual shifts, and makes a robot of a task's name."""

import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from robotstack.core.messages import RobotstackError, require_extra, unknown_name
from robotstack.core.registry import ROBOTS, SHIFTS, TASKS
from robotstack.sim.field_shifts import FIELD, MISHAPS
from robotstack.sim.opengl import load_mujoco
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import (
    ALL_SHIFTS,
    FIELD_SHIFTS,
    UNSHIFTED,
    VARIED,
    Shift,
    absolute_name,
    find_shift,
)
from robotstack.sim.task import Task
from robotstack.sim.taskfile.loading import is_stored_name, is_task_file, load_task, stored_task

if TYPE_CHECKING:
    from robotstack.sim.robot import SimRobot

# Each has a module sim/<suite>/tasks.py, whose TASKS is a list of Task and which imports no simulator.
SUITES = ("aloha", "metaworld", "kitchen", "robosuite", "dmc")
_ANY_SUITE = "*"


def register_task(task: Task) -> None:
    """Make a simulated task known to every command, under `task.name`."""
    if not isinstance(task, Task):
        raise RobotstackError(f"register_task takes a robotstack.sim.task.Task, not {task!r:.80}.")
    if isinstance(task.protocols, str) or not task.protocols:
        raise RobotstackError(f"{task.name} needs a tuple of protocols, such as ('default',).")
    if not isinstance(task.shifts, Mapping):
        raise RobotstackError(f"{task.name} needs its shifts as a dict, from each one's name to a Shift.")
    for name, shift in task.shifts.items():
        _check_shift(name, shift)
    if not isinstance(task.robot, str):
        _robot_class(task)
    if task.name in ROBOTS:
        raise RobotstackError(f"The task name {task.name!r} is taken by a robot. Choose another.")
    TASKS.add(task.name, task)


def register_shift(name: str, shift: Shift | Mapping[str, Shift]) -> None:
    """Make a visual shift known to every command. It is played when it is named, and is no part of `all`.

    One Shift serves every task whose scene can be edited. A dict gives a Shift for each suite or task that
    has it, such as `{"aloha": ..., "kitchen/micro_open": ...}`.
    """
    by_scope = dict(shift) if isinstance(shift, Mapping) and shift else {_ANY_SUITE: shift}
    for variant in by_scope.values():
        _check_shift(name, variant)
    SHIFTS.add(name, by_scope)


def register_built_in_tasks() -> None:
    for task in _built_in_tasks():
        TASKS.add(task.name, task)


def register_built_in_shifts() -> None:
    for name in dict.fromkeys(name for task in _built_in_tasks() for name in task.shifts):
        SHIFTS.add(name, {})  # each task holds its own, so this only keeps a plug-in from taking the name
    for name, shift in FIELD.items():
        # dm-control's scenes cannot be edited, and have no table and no object.
        scopes = [_ANY_SUITE] if shift.kind in ("colour", "clutter") else [_ANY_SUITE, "dmc"]
        register_shift(name, dict.fromkeys(scopes, shift))
    for name, by_suite in MISHAPS.items():
        register_shift(name, by_suite)


def all_tasks() -> dict[str, Task]:
    return dict(TASKS)


def is_task(robot: str | Path) -> bool:
    """Tell whether it names a simulated task: a registered one, a task file, or one that a file once gave."""
    return str(robot) in TASKS or is_stored_name(robot) or (str(robot) not in ROBOTS and is_task_file(robot))


def find_task(robot: str | Path) -> Task:
    if (name := str(robot)) not in TASKS:
        if is_task(name) or name.lower().endswith(".toml"):
            return stored_task(name) if is_stored_name(name) else load_task(name)
        suite = [known for known in TASKS if known.split("/")[0] == name.split("/")[0]]
        raise unknown_name("task", name, suite or TASKS)
    return TASKS[name]


def available_shifts(name: str) -> dict[str, Shift]:
    """Return a task's own shifts, and then those registered for it. A robot that is no task has none."""
    if not is_task(name):
        return {}
    task = find_task(name)
    scopes = [task.name, task.suite, _ANY_SUITE] if task.editable_scene else [task.name, task.suite]
    found = dict(task.shifts)
    for shift, by_scope in SHIFTS.items():
        for scope in scopes:
            if scope in by_scope:
                found.setdefault(shift, by_scope[scope])
    return found


def resolve_options(task: Task, options: SimOptions) -> SimOptions:
    """Return the options with the task's default protocol filled in, once their names are checked."""
    protocol = options.protocol or task.protocols[0]
    if protocol not in task.protocols:
        raise unknown_name(f"{task.name} protocol", protocol, task.protocols)
    shifts = tuple(dict.fromkeys(name for name in map(absolute_name, options.shifts) if name != UNSHIFTED))
    for name in shifts:
        find_shift(available_shifts(task.name), name, task.name)
    return dataclasses.replace(options, protocol=protocol, shifts=shifts)


def make_simulated(name: str, options: SimOptions, front: type | None = None) -> "SimRobot":
    """`front` is a class that goes in front of the task's own, to change how it is built or drawn."""
    task = find_task(name)
    name, options = task.name, resolve_options(task, options)
    require_extra(task.package, "sim")
    load_mujoco()
    available, classes = available_shifts(name), [front] if front else []
    if task.definition:
        classes.append(pkgutil.resolve_name("robotstack.sim.taskfile.robot:FileTask"))
    own = _robot_class(task)
    kind = type(own.__name__, (*classes, own), {}) if classes else own
    robot = kind(dataclasses.replace(task, shifts=available), options)
    if getattr(getattr(robot, "spec", None), "name", None) != name:
        raise _bad_robot(task, "must call SimRobot.__init__ with a spec whose name is task.name.")
    if absent := set(task.objects) - {robot.model.body(index).name for index in range(robot.model.nbody)}:
        raise RobotstackError(f"The scene of {name} has no body {min(absent)!r}. Correct its Task's objects.")
    robot.objects = task.objects
    chosen = [find_shift(available, shift) for shift in options.shifts]
    robot.shifts = [part for shift in chosen for part in shift.parts(available)]
    return robot


def _built_in_tasks() -> list[Task]:
    return [task for suite in SUITES for task in import_module(f"robotstack.sim.{suite}.tasks").TASKS]


def _robot_class(task: Task) -> type:
    from robotstack.sim.robot import SimRobot

    try:
        robot = pkgutil.resolve_name(task.robot) if isinstance(task.robot, str) else task.robot
    except (ImportError, AttributeError, ValueError) as error:
        raise _bad_robot(task, f"cannot be imported: {error}.") from error
    if not (inspect.isclass(robot) and issubclass(robot, SimRobot)):
        raise _bad_robot(task, "must be a subclass of robotstack.sim.robot.SimRobot.")
    if missing := sorted(robot.__abstractmethods__):
        raise _bad_robot(task, f"lacks {', '.join(missing)}. Add each as a method.")
    try:
        inspect.signature(robot).bind(task, SimOptions())
    except TypeError as error:
        raise _bad_robot(task, "needs an __init__(self, task, options).") from error
    if task.has_expert and robot.expert is SimRobot.expert:
        raise _bad_robot(task, "has no expert(). Add one, or give has_expert=False.")
    return robot


def _bad_robot(task: Task, fault: str) -> RobotstackError:
    source = f", from {plugin}," if (plugin := TASKS.plugin_of(task.name)) else ""
    return RobotstackError(f"The robot of {task.name}{source} {fault}")


def _check_shift(name: str, shift: object) -> None:
    """Refuse a malformed shift. Its name also names files, and its kind a row of the report."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", str(name)):
        raise RobotstackError(f"{name!r} cannot name a shift. Use letters, digits, _ and -.")
    if name in (UNSHIFTED, ALL_SHIFTS, FIELD_SHIFTS) or re.fullmatch(VARIED + r"(_[0-9]+)?", name):
        raise RobotstackError(f"The shift name {name!r} is taken. Choose another.")
    if not isinstance(shift, Shift):
        raise RobotstackError(
            f"The shift {name} must be an instance of robotstack.sim.shifts.Shift, not {shift!r:.80}."
        )
    if not isinstance(getattr(shift, "kind", None), str):
        raise RobotstackError(f'The shift {name} has no kind. Give its class one, such as kind = "lighting".')
    try:
        inspect.signature(shift.apply).bind("scene", "options")
    except TypeError as error:
        raise RobotstackError(f"The shift {name} needs a method apply(self, scene, options).") from error
