"""This module holds the commands that begin with `robotstack rig`."""

from contextlib import suppress
from pathlib import Path

import tyro

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_findings
from robotstack.core.errors import RobotstackError
from robotstack.hardware.discovery import adapters, describe_like, describe_rig, find_cameras
from robotstack.hardware.kits import Kit
from robotstack.hardware.virtual.options import VirtualOptions


@command
def rig_init_command(
    out: Path,
    kit: Kit,
    ports: tuple[Path, ...] = (),
    left: tuple[Path, ...] = (),
    right: tuple[Path, ...] = (),
    cameras: bool = True,
    like: Path | None = None,
) -> None:
    """Find the arms and the cameras that are plugged in, and write a cautious rig file. Nothing moves.

    Args:
        out: The rig file to write.
        kit: Whose models, gripper ranges and layout to start from. trossen is the same as aloha2.
        ports: The arms' serial ports. By default, every U2D2 adapter's.
        left: The ports of the arms on the operator's left. By default their names say so, or you are asked.
        right: The ports of the arms on the operator's right.
        cameras: Look for cameras too.
        like: A rig file, such as a virtual rig's, whose ports, cameras and settings to take without a search.
    """
    from robotstack.core.terminal import Terminal
    from robotstack.hardware.config import Side, write_rig
    from robotstack.hardware.opening import read_live_rig

    out = out.expanduser()
    if out.exists():
        raise RobotstackError(f"{out} exists already. Choose another name, or delete it.")
    if like and (ports or left or right or not cameras):
        raise RobotstackError(
            "--like gives the ports, the sides and the cameras. Leave out --ports, --left, --right and "
            "--no-cameras."
        )
    if both := {*map(_device, left)} & {*map(_device, right)}:
        raise RobotstackError(f"{both.pop()} is under both --left and --right. Name it once.")
    if like:
        rig = describe_like(kit, read_live_rig(like))
    else:
        sides: dict[Path, Side] = {**dict.fromkeys(left, "left"), **dict.fromkeys(right, "right")}
        # Of two names for one device the search's is kept, since it outlasts a reboot.
        named = {_device(port): port for port in [*sides, *(ports or adapters())]}
        with Terminal() as terminal:
            rig = describe_rig(kit, [*named.values()], find_cameras() if cameras else {}, sides, terminal)
    write_rig(out, rig)
    limits = rig.limits
    print(f"{out}: {', '.join([*rig.arms, *rig.cameras])}.")
    print(
        f"Its [limits] are for a first run: {limits.speed:g} rad/s, and {100 * limits.table_clearance:g} cm "
        "above the table. The checklist in docs/safety.md says when to raise them."
    )
    print("Measure the followers' bases and the table's height, which the guard relies on, and enter them.")
    print(f"Then run: robotstack rig calibrate --robot {out}")


def _device(port: Path) -> Path:
    return port.expanduser().resolve()


@command
def rig_virtual_command(out: Path, options: tyro.conf.OmitArgPrefixes[VirtualOptions]) -> None:
    """Start an emulated rig, write its rig file once it is ready, and run until stopped.

    Args:
        out: The rig file, which other commands take as --robot. It is removed at the end.
        options: What kind of rig.
    """
    from robotstack.hardware.virtual.launch import virtual_rig

    with suppress(KeyboardInterrupt), virtual_rig(out, options) as rig:
        print(f"{out} is ready. Its clock runs at {rig.config.clock_speed:g} of real time.", flush=True)
        rig.process.receive()


@command
def rig_check_command(robot: Path) -> None:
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


@command
def rig_calibrate_command(robot: Path) -> None:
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


@command
def rig_park_command(robot: Path, release: bool = False, yes: bool = False) -> None:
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
