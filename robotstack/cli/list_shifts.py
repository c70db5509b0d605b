"""`robotstack list shifts`."""

from typing import Any

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_listing


@command
def main(robot: str | None = None, json: bool = False) -> None:
    """List the visual shifts, and the suites that have each.

    Args:
        robot: List only this task's.
        json: Print a list of objects.
    """
    from robotstack.sim.catalogue import all_tasks, available_shifts, find_task

    shifts: dict[str, dict[str, Any]] = {}
    for task in [find_task(robot)] if robot else all_tasks().values():
        for name, shift in available_shifts(task.name).items():
            suites = shifts.setdefault(name, {"name": name, "kind": shift.kind, "suites": []})["suites"]
            if task.suite not in suites:
                suites.append(task.suite)
    print_listing(list(shifts.values()), ["name", "kind", "suites"], json)
