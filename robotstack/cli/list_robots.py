"""`robotstack list robots`."""

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_listing
from robotstack.core.registry import ROBOTS


@command
def main(json: bool = False) -> None:
    """List the registered robots and drivers, those of plug-ins included.

    Args:
        json: Print a list of objects.
    """
    robots = [{"name": name, "plugin": ROBOTS.plugin_of(name)} for name in ROBOTS]
    shown = [robot | {"plugin": robot["plugin"] or "-"} for robot in robots]
    print_listing(robots if json else shown, ["name", "plugin"], json)
    if not json:
        print("\n--robot also takes a rig file, or a simulated task from `robotstack list tasks`.")
