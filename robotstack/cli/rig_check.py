"""`robotstack rig check`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_findings


@command
def main(robot: Path) -> None:
    """Check the motors, the buses and the cameras, and print the fix for each failure. Nothing moves.

    Args:
        robot: The rig file.
    """
    from robotstack.calibration.procedure import changed_views
    from robotstack.core.progress import warn
    from robotstack.hardware.checkup import check_rig
    from robotstack.hardware.config import read_rig

    rig = read_rig(robot)
    print_findings(check_rig(rig))
    for warning in changed_views(robot, rig):
        warn(warning)
    print("The rig is ready.")
