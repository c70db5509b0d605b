"""`robotstack rig park`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(robot: Path, release: bool = False) -> None:
    """Move the arms slowly to rest, and turn their torque off. q stops them.

    Args:
        robot: The rig file.
        release: Move nothing, but ask for each arm whether to let it go where it is. It falls unless held.
    """
    from robotstack.core.terminal import Terminal
    from robotstack.hardware import parking
    from robotstack.hardware.config import read_rig
    from robotstack.runtime.supervisor import Quit, Supervisor

    rig = read_rig(robot)
    with Terminal() as terminal:
        if release:
            for name in rig.arms:
                if terminal.choose(f"Release {name}? Hold it first. y or n.", {"y": True, "n": False}):
                    parking.release(name, rig)
                    print(f"{name} has no torque.")
            return
        try:
            parking.park(rig, Supervisor(terminal).check)
        except Quit:
            print("Stopped. Arms that had not been released hold their pose.")
        else:
            print("The arms are at rest, without torque.")
