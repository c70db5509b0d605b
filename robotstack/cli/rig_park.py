"""`robotstack rig park`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(robot: Path, release: bool = False, yes: bool = False) -> None:
    """Move the arms slowly to rest, and turn their torque off. q stops them.

    Args:
        robot: The rig file.
        release: Move nothing, but ask for each arm whether to let it go where it is. It falls unless held.
        yes: Go ahead though there is no terminal to ask in. --release then reads its answers from the input.
    """
    from robotstack.core.terminal import Terminal
    from robotstack.hardware import parking
    from robotstack.hardware.opening import read_live_rig
    from robotstack.runtime.supervisor import Quit, Supervisor

    rig = read_live_rig(robot)
    try:
        with Terminal() as terminal:
            supervisor = Supervisor(terminal, yes)
            if release:
                supervisor.require_terminal_or_yes()
                for name in rig.arms:
                    if supervisor.choose(f"Release {name}? Hold it first. y or n.", {"y": True, "n": False}):
                        parking.release(name, rig)
                        print(f"{name} has no torque.")
                return
            supervisor.ask_to_move("Stand clear, and press Enter to park the arms; q quits.")
            parking.park(rig, supervisor.check)
    except Quit:
        print("Stopped. Arms that had not been released hold their pose.")
    else:
        print("The arms are at rest, without torque.")
