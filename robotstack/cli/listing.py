"""This module holds the commands that begin with `robotstack list`."""

from typing import Annotated, Any

import tyro

from robotstack.cli.parsing import CommandLine, command
from robotstack.cli.printing import print_listing
from robotstack.core.config import to_plain
from robotstack.core.registry import ENCODERS, METHODS, ROBOTS, TASKS
from robotstack.encoders.catalogue import catalogue
from robotstack.sim.catalogue import available_shifts, find_task

Json = Annotated[bool, tyro.conf.arg(help="Print a list of objects.")]


@command
def list_tasks_command(json: Json = False) -> None:
    """List the simulated tasks. A task's first protocol is its default."""
    tasks = [
        {"name": name, "protocols": task.protocols, "expert": task.has_expert, "shifts": list(task.shifts)}
        for name, task in TASKS.items()
    ]
    counted = [task | {"shifts": len(task["shifts"])} for task in tasks]
    print_listing(tasks if json else counted, ["name", "protocols", "expert", "shifts"], json)


@command
def list_shifts_command(robot: str | None = None, json: Json = False) -> None:
    """List the visual shifts, and the suites that have each.

    Args:
        robot: List only this task's.
    """
    shifts: dict[str, dict[str, Any]] = {}
    for task in [find_task(robot)] if robot else TASKS.values():
        for name, shift in available_shifts(task.name).items():
            suites = shifts.setdefault(name, {"name": name, "kind": shift.kind, "suites": []})["suites"]
            if task.suite not in suites:
                suites.append(task.suite)
    print_listing(list(shifts.values()), ["name", "kind", "suites"], json)


def list_starts_command(line: CommandLine) -> None:
    from robotstack.datatools.starts import draw_starts

    print(line.call(draw_starts))


@command
def list_encoders_command(json: bool = False) -> None:
    """List the named vision encoders. timm:NAME, hf:REPO and scratch:TIMM_NAME work too.

    Args:
        json: Print a list of objects, with each encoder's source, preprocessing and published scores.
    """
    rows = []
    for name, entry in ENCODERS.items():
        if name in catalogue():
            rows.append({"name": name, **to_plain(catalogue()[name])})
        else:
            plugin = ENCODERS.plugin_of(name)
            title = entry.title or f"From {plugin or 'this program'}"
            row = {"name": name, "title": title, "plugin": plugin, "checked": "plug-in"}
            rows.append({**row, "size": None if json else "-", "papers": [], "licence": "-"})
    print_listing(rows, ["name", "title", "size", "papers", "checked", "licence"], json)
    if not json:
        print()
        print("CHECKED: `weights` if the real file's features match a reference, `layout` if only a made-up")
        print("file of the same layout has been loaded. `robotstack encoder check NAME` checks the real one.")


@command
def list_methods_command(json: Json = False) -> None:
    """List the methods that `robotstack train` takes, those of plug-ins included."""
    methods = [
        {
            "name": name,
            "title": method.title,
            "summary": method.summary,
            "needs": sorted(method.needs),
            "feature": method.feature,
            "presets": list(method.presets),
            "plugin": METHODS.plugin_of(name),
        }
        for name, method in METHODS.items()
    ]
    print_listing(methods, ["name", "needs", "presets", "summary"], json)


@command
def list_robots_command(json: Json = False) -> None:
    """List the registered robots and drivers, those of plug-ins included."""
    robots = [{"name": name, "plugin": ROBOTS.plugin_of(name)} for name in ROBOTS]
    shown = [robot | {"plugin": robot["plugin"] or "-"} for robot in robots]
    print_listing(robots if json else shown, ["name", "plugin"], json)
    if not json:
        print(
            "\n--robot also takes a rig file, a task file, or a simulated task from `robotstack list tasks`."
        )
