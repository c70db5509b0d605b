"""`robotstack list tasks`."""

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_listing


@command
def main(json: bool = False) -> None:
    """List the simulated tasks. A task's first protocol is its default.

    Args:
        json: Print a list of objects.
    """
    from robotstack.sim.catalogue import all_tasks

    tasks = [
        {"name": name, "protocols": task.protocols, "expert": task.has_expert, "shifts": list(task.shifts)}
        for name, task in all_tasks().items()
    ]
    counted = [task | {"shifts": len(task["shifts"])} for task in tasks]  # type: ignore[arg-type]
    print_listing(tasks if json else counted, ["name", "protocols", "expert", "shifts"], json)
