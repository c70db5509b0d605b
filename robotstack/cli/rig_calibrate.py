"""`robotstack rig calibrate`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(robot: Path) -> None:
    """On a parked rig: set the motors up, align the shadows, measure the grippers, and store the views.

    Args:
        robot: The rig file, which receives the calibration.
    """
    from robotstack.calibration.procedure import calibrate
    from robotstack.core.terminal import Terminal

    with Terminal() as terminal:
        calibration = calibrate(robot, terminal.wait)
    for name, travel in calibration.grippers.items():
        print(f"{name}'s gripper: closed at {travel.closed:.3f} rad, open at {travel.open:.3f}")
    print(f"Saved in {robot}.")
