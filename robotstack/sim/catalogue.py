"""Every simulated task, and how a name becomes a robot."""

import dataclasses
import pkgutil
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from robotstack.core.errors import require_extra, unknown_name
from robotstack.sim.opengl import load_mujoco
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import UNSHIFTED, find_shift
from robotstack.sim.task import Task

if TYPE_CHECKING:
    from robotstack.sim.robot import SimRobot

# Each has a module sim/<suite>/tasks.py, whose TASKS is a list of Task and which imports no simulator.
SUITES = ("aloha", "metaworld", "kitchen", "robosuite", "dmc")


@cache
def all_tasks() -> dict[str, Task]:
    suites = (import_module(f"robotstack.sim.{suite}.tasks") for suite in SUITES)
    return {task.name: task for suite in suites for task in suite.TASKS}


def find_task(name: str) -> Task:
    tasks = all_tasks()
    if name not in tasks:
        suite = [known for known in tasks if known.split("/")[0] == name.split("/")[0]]
        raise unknown_name("task", name, suite or tasks)
    return tasks[name]


def resolve_options(task: Task, options: SimOptions) -> SimOptions:
    """The options with the task's default protocol filled in, once their names are checked."""
    protocol = options.protocol or task.protocols[0]
    if protocol not in task.protocols:
        raise unknown_name(f"{task.name} protocol", protocol, task.protocols)
    shifts = tuple(dict.fromkeys(name for name in options.shifts if name != UNSHIFTED))
    for name in shifts:
        find_shift(task.shifts, name, task.name)
    return dataclasses.replace(options, protocol=protocol, shifts=shifts)


def make_simulated(name: str, options: SimOptions) -> "SimRobot":
    task = find_task(name)
    options = resolve_options(task, options)
    require_extra(task.package, "sim")
    load_mujoco()
    return pkgutil.resolve_name(task.robot)(task, options)
