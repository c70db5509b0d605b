"""This module holds the commands that begin with `robotstack rig`."""

from contextlib import suppress
from pathlib import Path

import tyro

from robotstack.calibration import checkup
from robotstack.calibration.discovery import init_rig
from robotstack.calibration.procedure import calibrate
from robotstack.calibration.views import compare_views
from robotstack.cli.parsing import CommandLine, command
from robotstack.cli.printing import print_findings
from robotstack.core.terminal import Terminal
from robotstack.hardware.arm import driver_of
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.rig import park, park_leaders
from robotstack.hardware.virtual.client import read_live_rig
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions


def rig_init_command(line: CommandLine) -> None:
    arguments = line.parse(init_rig)
    out, rig = arguments["out"].expanduser(), init_rig(**arguments)
    limits = rig.limits
    print(f"{out}: {', '.join([*rig.arms, *rig.cameras])}.")
    print(
        f"Its [limits] are for a first run: {limits.speed:g} rad/s, and {100 * limits.table_clearance:g} cm "
        "above the table. The checklist in docs/safety.md says when to raise them."
    )
    print("Measure the followers' bases and the table's height, which the guard relies on, and enter them.")
    print(f"Then run: robotstack rig calibrate --robot {out}")


@command
def rig_virtual_command(out: Path, options: tyro.conf.OmitArgPrefixes[VirtualOptions]) -> None:
    """Start an emulated rig, write its rig file once it is ready, and run until stopped.

    Args:
        out: The rig file, which other commands take as --robot. It is removed at the end.
        options: What kind of rig.
    """
    with suppress(KeyboardInterrupt), virtual_rig(out, options) as rig:
        print(f"{out} is ready. Its clock runs at {rig.config.clock_speed:g} of real time.", flush=True)
        rig.process.receive()


@command
def rig_check_command(robot: Path) -> None:
    """Check the motors, the buses and the cameras, and print the fix for each failure. Nothing moves.

    Args:
        robot: The rig file.
    """
    rig = read_live_rig(robot)
    print_findings(checkup.check_rig(rig))
    views = compare_views(robot, rig)
    print_findings(checkup.Finding(False, fault) for fault in views.faults)
    if not views.undecided:
        print("The rig is ready.")
        return
    advice = "Run `robotstack rig park`, and check again."
    if views.parked:
        advice = "`robotstack deploy` compares them with a policy's own, at the start pose."
    print(
        f"No fault was found, but the views of {', '.join(views.undecided)} could not be compared with the "
        f"calibration's, since the arms stand elsewhere. {advice}"
    )


@command
def rig_calibrate_command(robot: Path) -> None:
    """Set a parked rig's motors up, align the shadows, measure the grippers, and store the views.

    Args:
        robot: The rig file, which receives the calibration.
    """
    with Terminal() as terminal:
        calibration = calibrate(robot, terminal.wait)
    for name, travel in calibration.grippers.items():
        print(f"{name}'s gripper: closed at {travel.closed:.3f} rad, open at {travel.open:.3f}")
    print(f"Saved in {robot}.")


@command
def rig_park_command(
    robot: Path, release: bool = False, leaders_only: bool = False, yes: bool = False
) -> None:
    """Move the arms slowly to rest, and turn their torque off. q stops them.

    Args:
        robot: The rig file.
        release: Move nothing, but ask for each arm whether to let it go where it is. It falls unless held.
        leaders_only: Leave the followers alone, as after the leaders have driven a simulated task.
        yes: Go ahead though there is no terminal to ask in. --release then reads its answers from the input.
    """
    from robotstack.runtime.supervisor import Quit, Supervisor

    rig = read_live_rig(robot)
    try:
        with Terminal() as terminal:
            supervisor = Supervisor(terminal, yes)
            if release:
                supervisor.require_terminal_or_yes()
                for name in rig.named("leader") if leaders_only else rig.arms:
                    if supervisor.choose(f"Release {name}? Hold it first. y or n.", {"y": True, "n": False}):
                        driver_of(rig).force_release(name, rig, rig_clock(rig))
                        print(f"{name} has no torque.")
                return
            supervisor.ask_to_move("Stand clear, and press Enter to park the arms; q quits.")
            (park_leaders if leaders_only else park)(rig, supervisor.check)
    except Quit:
        print("Stopped. Arms that had not been released hold their pose.")
    else:
        print(f"The {'leaders' if leaders_only else 'arms'} are at rest, without torque.")
