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
    from robotstack.calibration.procedure import compare_views
    from robotstack.hardware.checkup import Finding, check_rig
    from robotstack.hardware.opening import read_live_rig

    rig = read_live_rig(robot)
    print_findings(check_rig(rig))
    views = compare_views(robot, rig)
    print_findings(Finding(False, fault) for fault in views.faults)
    if not views.undecided:
        print("The rig is ready.")
        return
    advice = (
        "`robotstack deploy` compares them with a policy's own, at the start pose."
        if views.parked
        else "Run `robotstack rig park`, and check again."
    )
    print(
        f"No fault was found, but the views of {', '.join(views.undecided)} could not be compared with the "
        f"calibration's, since the arms stand elsewhere. {advice}"
    )
