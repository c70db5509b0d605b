"""`robotstack rig check`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.errors import RobotstackError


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

    rig, failures = read_rig(robot), []
    for finding in check_rig(rig):
        print(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.message}", flush=True)
        if not finding.ok:
            failures.append(finding.message)
    if len(failures) > 1:
        raise RobotstackError(f"{failures[0]} ({len(failures) - 1} more failures are above.)")
    if failures:
        raise RobotstackError(failures[0])
    for warning in changed_views(robot, rig):
        warn(warning)
    print("The rig is ready.")
