"""`robotstack rig park`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(robot: Path, release: bool = False) -> None:
    """Move the arms slowly to rest, and turn their torque off.

    Args:
        robot: The rig file.
        release: Move nothing, but ask for each arm whether to let it go where it is. It falls unless held.
    """
    from robotstack.core.terminal import Terminal
    from robotstack.hardware import parking
    from robotstack.hardware.config import read_rig

    rig = read_rig(robot)
    if not release:
        parking.park(rig)
        print("The arms are at rest, without torque.")
        return
    with Terminal() as terminal:
        for name in rig.arms:
            if terminal.choose(f"Release {name}? Hold it first. y or n.", {"y": True, "n": False}):
                parking.release(name, rig)
                print(f"{name} has no torque.")
