"""`robotstack teleop`."""

from typing import Literal

from robotstack.cli.parsing import command


@command
def main(
    robot: str,
    operator: Literal["leader", "keyboard"] | None = None,
    steps: int | None = None,
    protocol: str | None = None,
    view: str | None = None,
    yes: bool = False,
) -> None:
    """Drive a robot, and record nothing.

    Args:
        robot: A rig file, a simulated task or a plug-in's robot.
        operator: By default a rig's leaders, and a simulator's keyboard.
        steps: Stop after this many. By default, q stops.
        protocol: A simulated task's.
        view: Show the cameras and the joints in Rerun: `window`, or an .rrd file to write.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
    from robotstack.runtime.commands import teleop

    print(teleop(robot, operator=operator, steps=steps, protocol=protocol, view=view, yes=yes) or "Stopped.")
